"""Trains one model under three layouts, and shows that the results have the same bits."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


def layouts(programs: Path) -> dict[str, list[str]]:
    train = [str(programs / "train_images"), "--epochs", "1"]
    in_two = [str(programs / "detddp"), "run", "-n", "2", "--"]
    if "cuda" not in programs.parent.name:
        return {
            "1 thread, no loader workers": [*train, "--threads", "1", "--workers", "0"],
            "3 threads, 4 loader workers": [*train, "--threads", "3", "--workers", "4"],
            "2 processes, 64 KiB buckets": [*in_two, *train, "--bucket-kb", "64"],
        }
    # NCCL lets two processes share a GPU only if they seem to be on different hosts.
    apart = ["sh", "-c", 'NCCL_HOSTID=$RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo exec "$@"', "sh"]
    return {
        "1 GPU, no loader workers": [*train, "--devices", "0", "--workers", "0"],
        "all GPUs, 4 loader workers": [*train, "--workers", "4"],
        "2 processes, 64 KiB buckets": [*in_two, *apart, *train, "--bucket-kb", "64"],
    }


@dataclass(frozen=True)
class Result:
    speed: str
    accuracy: str
    digest: str


def train(command: list[str]) -> Result:
    output = ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", flush=True)
            output += line
    found = re.search(r"(\d+) samples/s\ntest accuracy (\S+)\ndigest (\S+)", output)
    if process.returncode != 0 or not found:
        sys.exit(f"This command failed: {' '.join(command)}")
    return Result(*found.groups())


def main() -> int:
    results = {}
    for name, command in layouts(Path(sys.argv[1]).resolve()).items():
        print(f"\n== {name}", flush=True)
        results[name] = train(command)

    print(f"\n{'layout':<30}{'samples/s':>10}{'accuracy':>10}  digest")
    for name, result in results.items():
        print(f"{name:<30}{result.speed:>10}{result.accuracy:>10}  {result.digest}")
    same = len({result.digest for result in results.values()}) == 1
    print("\nThe same bits on all three." if same else "\nThe digests differ, which is a bug.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
