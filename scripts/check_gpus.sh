#!/usr/bin/env bash
# Compares the trainers' digests across GPUs, and measures throughput. `./dev gpu-check` calls it.
set -euo pipefail
bin=$1
export NCCL_SOCKET_IFNAME=lo

"$bin/detddp" env
gpus=$("$bin/bench_nccl" --count)

for recipe in "train_images --data generated --model resnet18" "train_text" "train_text --autocast"; do
  read -ra train <<<"$bin/$recipe --steps 20"
  expected=$("${train[@]}" --devices 0 --workers 0 | tail -n 1)
  in_one=$("${train[@]}" --workers 2 --bucket-kb 256 | tail -n 1)
  # NCCL lets two processes share a GPU only if they seem to be on different hosts.
  # shellcheck disable=SC2016
  in_two=$("$bin/detddp" run -n 2 -- sh -c 'NCCL_HOSTID=$RANK exec "$@"' sh "${train[@]}" | tail -n 1)
  if [[ $in_one != "$expected" || $in_two != "$expected" ]]; then
    echo "$recipe differs: $expected on one GPU, $in_one on all, $in_two in two processes" >&2
    exit 1
  fi
  echo "$recipe: $expected on one GPU, on all $gpus, and in two processes"
done

for workload in mlp cnn gpt; do
  measure=("$bin/bench_train" --gpu --workload "$workload")
  echo "$workload: plain LibTorch $("${measure[@]}" --plain)," \
    "detddp $("${measure[@]}" --replicas 1), on $gpus GPUs $("${measure[@]}" --replicas "$gpus")"
done
"$bin/bench_nccl"
