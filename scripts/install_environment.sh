#!/usr/bin/env bash
# Installs environment.yml into .env/, unless it is already there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

prefix=$PWD/.env
stamp=$prefix/installed-environment.yml
if cmp -s environment.yml "$stamp"; then
  exit 0
fi
if [[ $PWD == *[[:space:]]* ]]; then
  echo "The compilers of conda-forge cannot live under a path with spaces; move this folder." >&2
  exit 2
fi

echo "Installing LibTorch and the tools into .env/ (about 4 GB)" >&2
rm -rf "$prefix"
mapfile -t packages < <(sed -n '/^dependencies:/,$ s/^ *- *//p' environment.yml)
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
cp environment.yml "$stamp"
