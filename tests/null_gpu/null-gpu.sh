#!/usr/bin/env bash
# Runs a program, and those that it starts, on the null GPU. The build copies this to bin/null-gpu.
set -eu
if [[ $# == 0 || ! ${NULL_GPU_COUNT-4} =~ ^[0-8]$ || ! ${NULL_GPU_TIMEOUT-1} =~ ^[0-9]{1,6}$ ]]; then
  echo "Usage: [NULL_GPU_COUNT=0..8] [NULL_GPU_TIMEOUT=SECONDS] null-gpu PROGRAM [ARGS]" >&2
  exit 2
fi
bin=$(dirname "$(realpath "$0")")
# No kernel runs, so a copy's results cannot be compared with its module's.
export DETDDP_CHECK_COPIES=0
LD_PRELOAD=$bin/libnull_gpu.so:$bin/libnull_nvml.so exec "$@"
