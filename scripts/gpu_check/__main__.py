"""Builds detddp's CUDA path, and checks it on this machine's GPUs.

The exit status is 0 if no check failed, 1 if one did, 2 for a wrong command, and 3 if none failed
but none ran on a GPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from build import ROOT, compile_programs, configure_offline, tool
from checks import Checks, find
from report import Report
from runner import Failed, Result, Runner, run_check

PARTS = ["build", *Checks(Path(), 0).by_part()]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./dev gpu-check", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--offline",
        nargs="?",
        type=Path,
        const=ROOT / "bundle.tar.xz",
        metavar="FILE",
        help="build against pip's PyTorch, with what ./dev bundle wrote; by default bundle.tar.xz",
    )
    parser.add_argument(
        "--only",
        default=",".join(PARTS),
        metavar="PARTS",
        help=f"some of {', '.join(PARTS)}, with commas",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=ROOT / "gpu-report",
        metavar="FOLDER",
        help="for report.md and a log of each part; by default gpu-report",
    )
    parser.add_argument(
        "--build-folder",
        type=Path,
        metavar="FOLDER",
        help="by default build-offline, or else build-cuda",
    )
    parser.add_argument(
        "--time-scale",
        type=float,
        default=1,
        metavar="FACTOR",
        help="multiplies each check's time limit",
    )
    options = parser.parse_args()
    options.only = options.only.split(",")
    if unknown := [part for part in options.only if part not in PARTS]:
        parser.error(f"--only has {unknown[0]!r}; choose among {', '.join(PARTS)}")
    if not options.time_scale > 0:
        parser.error("--time-scale must be above 0")
    if options.offline and "build" in options.only and not options.offline.is_file():
        parser.error(
            f"{options.offline} is no file; run ./dev bundle FILE on a machine with a network, "
            "and bring that file here"
        )
    default_folder = ROOT / ("build-offline" if options.offline else "build-cuda")
    options.build_folder = (options.build_folder or default_folder).resolve()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "report.md").write_text("")
    except OSError as error:
        parser.error(f"--out cannot be written ({error}); name another folder")
    return options


def ask(program: str, *arguments: str) -> list[str]:
    """The lines that a program prints, or none if it is missing, fails or hangs."""
    try:
        command = [tool(program) or program, *arguments]
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=30
        ).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def describe_machine(cards: list[str]) -> dict[str, str]:
    return {
        "Date": time.strftime("%Y-%m-%d %H:%M %Z"),
        "Commit": "".join(ask("git", "describe", "--always", "--dirty")) or "unknown",
        "Cards (name, driver, memory, capability)": "; ".join(cards) or "none",
        "Cores": str(len(os.sched_getaffinity(0))),
        "Tools": "; ".join(ask("cmake", "--version")[:1] + ask("nvcc", "--version")[-2:-1]),
    }


def main() -> int:
    options = parse_options()
    folder: Path = options.build_folder
    cards = ask(
        "nvidia-smi",
        "--query-gpu=name,driver_version,memory.total,compute_cap",
        "--format=csv,noheader",
    )
    machine = " ".join([os.uname().nodename, *cards])
    report = Report(
        options.out / "report.md",
        folder / "gpu-check.json",
        PARTS,
        machine,
        describe_machine(cards),
    )
    if "build" not in options.only:
        report.keep_earlier_results(replaced=options.only)
    for part in report.left_out():
        (options.out / f"{part}.log").unlink(missing_ok=True)
    gpus = 0

    def probe(runner: Runner) -> str:
        nonlocal gpus
        if not (folder / "bin/detddp").exists():
            raise Failed(f"{folder} has no programs; run the part build")
        count, nccl = find(
            r"^(\d+ GPUs, NCCL \d+)", runner.run(folder / "bin/bench_nccl", "--count")
        ).split(", ")
        gpus = int(count.split()[0])
        record = json.loads(find(r"^(\{.*)", runner.run(folder / "bin/detddp", "env", "--json")))
        known = {name: value for name, value in record["environment"].items() if value != "unset"}
        report.facts |= {name: known[name] for name in known if name not in ("BLAS", "oneDNN")}
        if cards and gpus == 0:
            raise Failed(
                "nvidia-smi lists a card that LibTorch cannot use; check CUDA_VISIBLE_DEVICES, "
                "and that the driver is new enough"
            )
        return f"{count}, {nccl}"

    steps: list[tuple[str, int, Callable[[Runner], str]]] = []
    if "build" in options.only:
        if options.offline:
            architecture = " ".join(sorted({card.split(", ")[-1] for card in cards})) or "9.0"
            configure = partial(
                configure_offline,
                folder=folder,
                bundle=options.offline.resolve(),
                architecture=architecture,
            )
            steps.append(("configure", 300, configure))
        steps.append(("compile", 3600, partial(compile_programs, folder=folder)))
    for name, seconds, step in [*steps, ("start", 60, probe)]:
        result = run_check(name, step, options.out / "build.log", seconds * options.time_scale)
        report.add("build", result)
        # After a failed compile, whatever did build is still worth checking.
        if name != "compile" and result.status == "FAILED":
            return report.finish(gpus=0)

    for part, checks in Checks(folder, gpus).by_part().items():
        for check in checks if part in options.only else []:
            if check.needs_gpu and gpus == 0:
                result = Result(check.name, "skipped", 0, "needs a GPU")
            else:
                log = options.out / f"{part}.log"
                result = run_check(check.name, check.run, log, check.seconds * options.time_scale)
            report.add(part, result)
    return report.finish(gpus)


if __name__ == "__main__":
    # As an exception, so that the running command is ended too.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
