#!/usr/bin/env bash
# gpu_counts.sh BIN [--copies]: prints the counts of a steady step, with one replica for each GPU.
set -euo pipefail
bin=$1
shift

{
  "$bin/null-gpu" "$bin/gpu_counts" plain "$@"
  NULL_GPU_COUNT=1 "$bin/null-gpu" "$bin/gpu_counts" detddp "$@"
  NULL_GPU_COUNT=4 "$bin/null-gpu" "$bin/gpu_counts" detddp "$@"
  NULL_GPU_COUNT=4 "$bin/detddp" run -n 4 -- "$bin/null-gpu" "$bin/gpu_counts" detddp "$@"
} | sort --stable --key=1,1
