#!/usr/bin/env bash
# bundle.sh FILE: packs what a machine with pip's PyTorch, a compiler and CMake lacks, as a .tar.xz.
set -euo pipefail
if [[ $# != 1 || -d $1 || ! -w $(dirname -- "$1") ]]; then
  echo "./dev bundle: name one file, in a folder that exists and can be written." >&2
  exit 2
fi
file=$(realpath -- "$1")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
max_bytes=$((40 << 20))

scripts/install_environment.sh .env-bundle bundle
packages=$PWD/.env-bundle
stage=$(mktemp -d)
trap 'rm -rf "$stage" "$file.part"' EXIT
(
  cd "$packages"
  # The libraries need a newer C++ runtime than the machine's compiler may have.
  cp -a --parents -t "$stage" include/{CLI,gmock,gtest,hwy,indicators,nlohmann,oneapi,tbb,utf8} \
    include/{utf8,xxhash,zconf,zlib}.h lib/cmake share/{cmake,licenses} \
    lib/lib{gmock,gtest,hwy,tbb}* lib/lib{gcc_s,stdc++,z}.so.* lib/lib{stdc++,z}.so
)
# oneTBB lists this machine's include folders after its own.
sed -i 's|\(_IMPORT_PREFIX}/include\);[^"]*|\1|' "$stage/lib/cmake/TBB/TBBTargets.cmake"
if grep -rlF "$packages" --include='*.cmake' "$stage" >&2; then
  echo "./dev bundle: those files name a path of this machine; rewrite them in scripts/bundle.sh." >&2
  exit 1
fi

scripts/fetch_fashion_mnist.sh || true
for images in /usr/share/datasets/fashion-mnist .cache/fashion-mnist; do
  [[ ! -d $images ]] || cp -aT "$images" "$stage/fashion-mnist"
done
if [[ ! -d $stage/fashion-mnist ]]; then
  echo "Fashion-MNIST could not be fetched, so the check will skip its epoch of images." >&2
fi

tar -C "$stage" --owner=0 --group=0 -cJf "$file.part" .
bytes=$(stat -c %s "$file.part")
if ((bytes >= max_bytes)); then
  echo "./dev bundle: it came to $bytes bytes, past 40 MiB; pack less in scripts/bundle.sh." >&2
  exit 1
fi
mv "$file.part" "$file"
echo "Wrote $file ($((bytes >> 20)) MiB). On the GPU machine: ./dev gpu-check --offline FILE"
