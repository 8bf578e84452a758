#!/usr/bin/env bash
# Runs a program, and those that it starts, on the null GPU. The build copies this to bin/null-gpu.
LD_PRELOAD=$(dirname "$(realpath "$0")")/libnull_gpu.so exec "$@"
