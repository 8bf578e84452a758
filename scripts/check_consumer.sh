#!/usr/bin/env bash
# Builds a user's project outside the checkout, and compares its digest with the example's.
#
#   check_consumer.sh package BUILD   from BUILD's CPack archive, unpacked somewhere else
#   check_consumer.sh git BUILD       by FetchContent of the last commit
#
# It uses BUILD's compilers and LibTorch. Later arguments go to CMake.
set -euo pipefail
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
source=$1
build=$(realpath "$2")
shift 2

setting() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt"; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$root/tests/consumer/CMakeLists.txt" "$root/examples/minimal.cpp" .

options=()
for name in CMAKE_{C,CXX,CUDA,CUDA_HOST}_COMPILER CUDAToolkit_ROOT CMAKE_PREFIX_PATH TORCH_CUDA_ARCH_LIST; do
  value=$(setting "$name")
  options+=(${value:+"-D$name=$value"})
done
if [[ $source == package ]]; then
  cpack --config "$build/CPackConfig.cmake" -B archive
  tar -xf archive/detddp-*.tar.gz
  mv detddp-* moved
  moved/bin/detddp --version
  options+=("-Ddetddp_ROOT=$PWD/moved")
else
  options+=("-DDETDDP_GIT_URL=file://$root" "-DDETDDP_GIT_TAG=$(git -C "$root" rev-parse HEAD)")
fi
cmake -S . -B out -G Ninja --log-level=ERROR "${options[@]}" "$@"
cmake --build out --parallel 2

expected=$("$build/bin/minimal")
found=$("$build/bin/detddp" run -n 2 -- out/train)
echo "The example: $expected"
echo "The project: $found"
[[ $found == "$expected" ]]
