"""A cost model of a step on hosts of eight H100s, beside DDP's ring. No GPU has checked it.

Its rounds are those of `./dev gpu-counts`. Each takes a latency, and its bytes over a link.
"""

from collections.abc import Callable
from typing import NamedTuple

# Published for a DGX H100, in bytes or operations each second: for one GPU, and in one direction.
GPUS_PER_HOST = 8
NVLINK = 450e9
NETWORK = 50e9
MEMORY = 3350e9
FLOAT32 = 67e12
# From the tuning tables of NCCL's protocol LL128, in seconds.
LAUNCH = 14e-6
NVLINK_HOP = 1.9e-6
NETWORK_HOP = 4e-6
# Assumed: the share of the peak that a model reaches, and of a step's arithmetic in backward.
EFFICIENCY = 0.5
BACKWARD = 2 / 3

BUCKET = 25 << 20


class Workload(NamedTuple):
    parameters: int
    # Those whose gradients are ready only when backward ends, such as a tied embedding's.
    late_parameters: int
    # Of one GPU's forward and backward.
    operations: float


WORKLOADS = {
    "`resnet18`, 128 images": Workload(11_689_512, 9_408, 128 * 3 * 3.64e9),
    "`gpt2`, 8 x 1,024 tokens": Workload(124_439_808, 39_383_808, 8 * 1024 * 6 * 124.4e6),
}

# The seconds that a bucket of so many bytes takes on so many GPUs.
Sum = Callable[[float, int], float]


def ring(size: float, gpus: int) -> float:
    hosts = gpus // GPUS_PER_HOST
    hops = 2 * ((gpus - hosts) * NVLINK_HOP + (hosts - 1) * NETWORK_HOP)
    # NCCL runs one ring through each network card.
    speed = NVLINK if hosts == 1 else min(NVLINK, GPUS_PER_HOST * NETWORK)
    copy_into_bucket = 2 * size / MEMORY
    return copy_into_bucket + LAUNCH + hops + 2 * size * (gpus - 1) / gpus / speed


def exchange(piece: float, near: int, far: int) -> float:
    """Two NCCL groups that each send a piece to every peer, one peer after another, and the sum."""
    group = max(near * (NVLINK_HOP + piece / NVLINK), far * (NETWORK_HOP + piece / NETWORK))
    return 2 * (LAUNCH + group) + (near + far + 2) * piece / MEMORY


def pack_and_unpack(size: float) -> float:
    return 4 * size / MEMORY


def all_to_all(size: float, gpus: int) -> float:
    return pack_and_unpack(size) + exchange(size / gpus, GPUS_PER_HOST - 1, gpus - GPUS_PER_HOST)


def hosts_first(size: float, gpus: int) -> float:
    hosts = gpus // GPUS_PER_HOST
    between_hosts = exchange(size / gpus, 0, hosts - 1) if hosts > 1 else 0
    return all_to_all(size, GPUS_PER_HOST) + between_hosts


def step(workload: Workload, gpus: int, bucket_seconds: Sum) -> float:
    """Buckets travel in turn, each once it is full. Backward fills them at an even pace."""
    arithmetic = workload.operations / (EFFICIENCY * FLOAT32)
    total = 4 * workload.parameters
    early = total - 4 * workload.late_parameters
    now = 0.0
    for start in range(0, total, BUCKET):
        end = min(start + BUCKET, total)
        ready = arithmetic * (1 - BACKWARD * max(0, 1 - end / early))
        now = max(now, ready) + bucket_seconds(end - start, gpus)
    return now


def main() -> None:
    print("| Modelled ms | GPUs | DDP's ring | All to all | Hosts first | Over the ring |")
    print("| --- " * 6 + "|")
    for name, workload in {"One bucket": None, **WORKLOADS}.items():
        for gpus in (8, 64, 512):
            times = [
                step(workload, gpus, kind) if workload else kind(BUCKET, gpus)
                for kind in (ring, all_to_all, hosts_first)
            ]
            cells = " | ".join(f"{1e3 * seconds:.2f}" for seconds in times)
            print(f"| {name} | {gpus} | {cells} | {times[2] / times[0]:.2f} |")


if __name__ == "__main__":
    main()
