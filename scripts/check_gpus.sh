#!/usr/bin/env bash
# Compares the trainers' digests across GPUs, and measures throughput. `./dev gpu-check` calls it.
set -euo pipefail
bin=$1
export NCCL_SOCKET_IFNAME=lo

"$bin/detddp" env
gpus=$("$bin/bench_nccl" --count)
two_processes=("$bin/detddp" run -n 2 --)
if ((gpus == 1)); then
  # NCCL lets two processes share a GPU only if they seem to be on different hosts.
  # shellcheck disable=SC2016
  two_processes+=(sh -c 'NCCL_HOSTID=$RANK exec "$@"' sh)
fi

for recipe in "train_images --data generated --model resnet18" "train_text" "train_text --autocast"; do
  read -ra train <<<"$bin/$recipe --steps 20"
  expected=$("${train[@]}" --devices 0 --workers 0 | tail -n 1)
  in_one=$("${train[@]}" --workers 2 --bucket-kb 256 | tail -n 1)
  in_two=$("${two_processes[@]}" "${train[@]}" | tail -n 1)
  if [[ $in_one != "$expected" || $in_two != "$expected" ]]; then
    echo "$recipe differs: $expected on one GPU, $in_one on all, $in_two in two processes" >&2
    exit 1
  fi
  echo "$recipe: $expected on one GPU, on all $gpus, and in two processes"
done

for workload in mlp cnn gpt; do
  measure=("$bin/bench_train" --gpu --workload "$workload")
  plain=$("${measure[@]}" --plain)
  on_one=$("${measure[@]}" --replicas 1)
  on_all=$("${measure[@]}" --replicas "$gpus")
  echo "$workload: plain LibTorch $plain, detddp $on_one, and on $gpus GPUs $on_all"
done
"$bin/bench_nccl"
