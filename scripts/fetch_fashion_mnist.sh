#!/usr/bin/env bash
# Unpacks Debian's dataset-fashion-mnist into .cache/, unless it is installed. Needs no root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

installed=usr/share/datasets/fashion-mnist
target=$PWD/.cache/fashion-mnist
if [[ -d /$installed || -d $target ]]; then
  exit 0
fi
command -v apt-get >/dev/null || exit 1

mkdir -p .cache
scratch=$(mktemp -d "$PWD/.cache/download-XXXXXX")
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The system's package lists may be missing or stale, and only root can refresh them.
mkdir -p lists/partial cache
apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache"
  -o "APT::Sandbox::User=$(id -un)" -o Acquire::Retries=1 -o Acquire::http::Timeout=20)
echo "Fetching Fashion-MNIST (30 MB)" >&2
"${apt[@]}" update >/dev/null 2>&1 || true
"${apt[@]}" download dataset-fashion-mnist
dpkg-deb --extract dataset-fashion-mnist_*.deb unpacked
mv "unpacked/$installed" "$target"
