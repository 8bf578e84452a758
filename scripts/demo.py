"""Trains one model under three layouts, and shows that the results have the same bits."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent.parent / "build" / "bin"
TRAIN = [str(PROGRAMS / "train_images"), "--epochs", "1"]
LAYOUTS = {
    "1 thread, no loader workers": [*TRAIN, "--threads", "1", "--workers", "0"],
    "3 threads, 4 loader workers": [*TRAIN, "--threads", "3", "--workers", "4"],
    "2 processes, 64 KiB buckets": [
        *[str(PROGRAMS / "detddp"), "run", "-n", "2", "--"],
        *[*TRAIN, "--bucket-kb", "64"],
    ],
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
    for name, command in LAYOUTS.items():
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
