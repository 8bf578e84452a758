#!/usr/bin/env bash
# Fuzzes the checkpoint and trace readers side by side, for SECONDS each. `./dev fuzz` calls it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

seconds=${1:-600}
env=$PWD/.env
target=$(uname -m)-conda-linux-gnu
mkdir -p build-fuzz/{checkpoints,traces}
cp tests/fixtures/*.safetensors build-fuzz/checkpoints/
cp tests/fixtures/*.jsonl build-fuzz/traces/

# Only the readers are instrumented. What else they call comes from the ordinary build.
clang++-22 -std=c++20 -O1 -g1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  --target="$target" --gcc-toolchain="$env" --sysroot="$env/$target/sysroot" \
  -DDETDDP_SOURCE_DIR="\"$PWD\"" -Iinclude -Isrc -Itests -isystem "$env/include" \
  tests/fuzz/{target,readers}.cpp src/checkpoint/safetensors_file.cpp src/cli/trace_{reader,diff,report}.cpp \
  build/src/libdetddp.a -L"$env/lib" -Wl,-rpath,"$env/lib" -ltorch_cpu -lc10 -lhwy -o build-fuzz/fuzz

options=(-max_total_time="$seconds" -max_len=16384 -timeout=10 -artifact_prefix=build-fuzz/ -verbosity=0
  -print_final_stats=1)
build-fuzz/fuzz "${options[@]}" build-fuzz/checkpoints 2>build-fuzz/checkpoints.log &
checkpoints=$!
status=0
FUZZ_TRACES=1 build-fuzz/fuzz "${options[@]}" build-fuzz/traces 2>build-fuzz/traces.log || status=1
wait "$checkpoints" || status=1
tail -n 6 build-fuzz/*.log
exit "$status"
