#!/usr/bin/env bash
# install_environment.sh FOLDER GROUP...: adds the packages of each environments/GROUP.yml to the
# conda environment in FOLDER, unless they are already there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

prefix=$PWD/$1
shift
stamps=$prefix/installed
missing=()
for group in "$@"; do
  cmp -s "environments/$group.yml" "$stamps/$group.yml" || missing+=("environments/$group.yml")
done
if ((${#missing[@]} == 0)); then
  exit 0
fi
if [[ $PWD == *[[:space:]]* ]]; then
  echo "The compilers of conda-forge cannot live under a path with spaces; move this folder." >&2
  exit 2
fi

echo "Installing ${missing[*]} into ${prefix##*/}/" >&2
# So that the CUDA packages install on a machine without a GPU.
export CONDA_OVERRIDE_CUDA=13.0
# The earlier groups are named again, so that their packages stay.
files=("${missing[@]}")
for file in environments/*.yml; do
  [[ ! -f $stamps/${file##*/} ]] || files+=("$file")
done
mapfile -t packages < <(sed -sn '/^dependencies:/,$ s/^ *- *//p' "${files[@]}" | sort -u)
verb=create
[[ ! -d $prefix/conda-meta ]] || verb=install
manager=$(command -v micromamba mamba conda | head -n 1 || true)
if [[ -n $manager ]]; then
  "$manager" "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "${packages[@]}"
elif command -v python3 >/dev/null; then
  python3 scripts/install_with_rattler.py "$prefix" "${packages[@]}"
else
  echo "Install one of micromamba, mamba, conda or python3, and run this again." >&2
  exit 2
fi
mkdir -p "$stamps"
for file in "${files[@]}"; do
  cp "$file" "$stamps/"
done
