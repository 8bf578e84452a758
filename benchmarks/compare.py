"""Runs detddp and its peers in turn on two cores, and prints their throughput and its ratios."""

import argparse
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

import matplotlib.pyplot as plt

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / "build" / "bin"
WORKLOADS = ["mlp", "cnn", "gpt", "resnet18", "gpt2"]
# The peers' best. Otherwise glibc hands large blocks back to the system, and every step faults
# them in again, in small pages.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(16 << 30),
    "MALLOC_TOP_PAD_": str(64 << 20),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# For LibTorch's kernels, oneDNN and MKL. bench_train holds detddp's own to the first.
ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

TWO_PROCESSES = [str(BIN / "detddp"), "run", "-n", "2", "--"]
OURS = [str(BIN / "bench_train")]
PYTHON = [sys.executable, str(ROOT / "benchmarks" / "peers.py")]

THREADS = "detddp, 2 threads"
PROCESSES = "detddp, 2 processes"
PORTABLE = "detddp Portable, 2 threads"
DDP = "Python DDP, 2 processes"
SINGLE = "Python, 2 intra-op threads"
APART = "Python, 2 processes that never communicate"
LIBTORCH = "LibTorch, 2 intra-op threads"
EIGHT = "detddp, 8 replicas on 2 threads"
ACCUMULATION = "LibTorch, 8 accumulated shards"
# In the order in which they run, so that most ratios are of neighbours.
COMMANDS = {
    PORTABLE: [*OURS, "--portable"],
    THREADS: OURS,
    DDP: [*TWO_PROCESSES, *PYTHON, "ddp"],
    PROCESSES: [*TWO_PROCESSES, *OURS],
    APART: [*TWO_PROCESSES, *PYTHON, "apart"],
    SINGLE: [*PYTHON, "single"],
    LIBTORCH: [*OURS, "--plain"],
    EIGHT: [*OURS, "--replicas", "8"],
    ACCUMULATION: [*OURS, "--plain", "--replicas", "8"],
}
# Each is set against the fastest of its peers, workload by workload.
RATIOS = {
    "2 threads / Python DDP": (THREADS, [DDP]),
    "2 threads / the fastest peer": (THREADS, [DDP, SINGLE, LIBTORCH]),
    "2 processes / Python DDP": (PROCESSES, [DDP]),
    "8 replicas / 8 accumulated shards": (EIGHT, [ACCUMULATION]),
    "Portable / Standard": (PORTABLE, [THREADS]),
    "Portable / Python DDP": (PORTABLE, [DDP]),
    "Never communicating / Python DDP": (APART, [DDP]),
}

# By trainer and workload: the samples/s of each round.
Rounds = dict[tuple[str, str], list[float]]


def measure(trainer: str, workload: str, seconds: float) -> float:
    command = [*COMMANDS[trainer], "--workload", workload, "--seconds", str(seconds)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    rate = re.search(r"^([0-9.]+) samples/s$", result.stdout, re.MULTILINE)
    if result.returncode != 0 or not rate:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return float(rate[1])


def ratio(results: Rounds, ours: str, peers: list[str], workload: str) -> float:
    """Round by round, since a shared machine's speed drifts from one minute to the next."""
    pairs = (zip(results[ours, workload], results[peer, workload], strict=True) for peer in peers)
    return min(median(own / other for own, other in rounds) for rounds in pairs)


def rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:#.3g}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def throughput_table(results: Rounds) -> str:
    def summary(rates: list[float]) -> str:
        return f"{rounded(median(rates))} ± {50 * (max(rates) - min(rates)) / median(rates):.0f}%"

    lines = [row("Samples/s", *WORKLOADS), row(*["---"] * (len(WORKLOADS) + 1))]
    for name in sorted(COMMANDS, key=lambda name: not name.startswith("detddp")):
        lines.append(row(name, *(summary(results[name, workload]) for workload in WORKLOADS)))
    return "\n".join(lines)


def ratio_table(results: Rounds) -> str:
    lines = [row("Ratio", *WORKLOADS, "Geometric mean"), row(*["---"] * (len(WORKLOADS) + 2))]
    for label, (ours, peers) in RATIOS.items():
        ratios = [ratio(results, ours, peers, workload) for workload in WORKLOADS]
        lines.append(row(label, *(f"{value:.2f}" for value in [*ratios, geometric_mean(ratios)])))
    return "\n".join(lines)


def draw(results: Rounds, file: Path) -> None:
    names = [LIBTORCH, SINGLE, DDP, PROCESSES, THREADS, PORTABLE]
    colours = ["#1f6fb2" if name.startswith("detddp") else "#a0a0a0" for name in names]
    figure, panels = plt.subplots(
        1, len(WORKLOADS), figsize=(11, 2.6), sharey=True, layout="constrained"
    )
    for workload, panel in zip(WORKLOADS, panels, strict=True):
        rates = [median(results[name, workload]) for name in names]
        panel.bar_label(panel.barh(names, rates, color=colours), fmt=rounded, padding=3)
        panel.set(title=f"{workload}, samples/s", xticks=[], xlim=(0, 1.35 * max(rates)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=100)


def replace_in_docs(text: str) -> None:
    marker = "<!-- measured -->"
    page = ROOT / "docs" / "performance.md"
    before, _, after = page.read_text().split(marker)
    page.write_text(marker.join([before, f"\n{text}\n", after]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each measurement")
    parser.add_argument("--default-malloc", action="store_true", help="leave the allocator alone")
    parser.add_argument("--avx2", action="store_true", help="keep both sides off AVX-512")
    parser.add_argument("--no-docs", action="store_true", help="leave docs/ alone")
    options = parser.parse_args()

    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2 or options.rounds < 1:
        sys.exit("The comparison needs two cores and at least one round.")
    os.sched_setaffinity(0, cores)
    os.environ.update({} if options.default_malloc else KEEP_MEMORY)
    os.environ.update(ONLY_AVX2 if options.avx2 else {})

    results: Rounds = defaultdict(list)
    for number in range(options.rounds):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
        for workload in WORKLOADS:
            for trainer in COMMANDS:
                results[trainer, workload].append(measure(trainer, workload, options.seconds))
    tables = f"{throughput_table(results)}\n\n{ratio_table(results)}"
    print(tables)
    if not options.no_docs:
        replace_in_docs(tables)
        draw(results, ROOT / "docs" / "throughput.png")


if __name__ == "__main__":
    main()
