#!/usr/bin/env bash
# Fuzzes each reader of users' files for a million runs, or for SECONDS. `./dev fuzz` calls it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

length=-runs=1000000
[[ $# == 0 ]] || length=-max_total_time=$1
env=$PWD/.env
target=$(uname -m)-conda-linux-gnu
readers=(checkpoint trace idx index)
mkdir -p build-fuzz

# Only the readers are instrumented. What else they call comes from the ordinary build.
printf '#include "%s"\n' tests/fuzz/{target,readers}.cpp src/checkpoint/{safetensors_file,weight_index}.cpp \
  src/cli/trace_{reader,diff,report}.cpp examples/train_images/idx_file.cpp >build-fuzz/readers.cpp
clang++-22 -std=c++20 -O2 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  --target="$target" --gcc-toolchain="$env" --sysroot="$env/$target/sysroot" -DFMT_HEADER_ONLY \
  -DDETDDP_SOURCE_DIR="\"$PWD\"" -I. -Iinclude -Isrc -Itests -Iexamples -isystem "$env/include" \
  build-fuzz/readers.cpp build/src/libdetddp.a -L"$env/lib" -Wl,-rpath,"$env/lib" \
  -ltorch_cpu -lc10 -lhwy -lz -o build-fuzz/fuzz

# Short inputs reach every branch, and many times as fast as real files do.
status=0
printf '%s\n' "${readers[@]}" | xargs -P "$(nproc)" -I READER_NAME sh -c "mkdir -p build-fuzz/READER_NAME &&
  FUZZ_READER=READER_NAME build-fuzz/fuzz $length -max_len=1024 -timeout=10 -artifact_prefix=build-fuzz/ \
    build-fuzz/READER_NAME tests/fuzz/seeds/READER_NAME 2>build-fuzz/READER_NAME.log" || status=1
tail -n 2 build-fuzz/*.log
exit "$status"
