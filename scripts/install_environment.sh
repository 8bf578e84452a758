#!/usr/bin/env bash
# Installs environment.yml into .env/, or with a suffix such as "-cuda" environment-cuda.yml into
# .env-cuda/, unless it is already there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

file=environment${1:-}.yml
prefix=$PWD/.env${1:-}
stamp=$prefix/installed-environment.yml
if cmp -s "$file" "$stamp"; then
  exit 0
fi
if [[ $PWD == *[[:space:]]* ]]; then
  echo "The compilers of conda-forge cannot live under a path with spaces; move this folder." >&2
  exit 2
fi

echo "Installing $file into .env${1:-}/" >&2
# So that the CUDA packages install on a machine without a GPU.
export CONDA_OVERRIDE_CUDA=13.0
rm -rf "$prefix"
mapfile -t packages < <(sed -n '/^dependencies:/,$ s/^ *- *//p' "$file")
manager=$(command -v micromamba mamba conda | head -n 1 || true)
if [[ -n $manager ]]; then
  "$manager" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${packages[@]}"
elif command -v python3 >/dev/null; then
  python3 scripts/install_with_rattler.py "$prefix" "${packages[@]}"
else
  echo "Install one of micromamba, mamba, conda or python3, and run this again." >&2
  exit 2
fi
cp "$file" "$stamp"
