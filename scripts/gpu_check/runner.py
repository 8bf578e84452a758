"""Runs one check's commands, into a log and under a time limit."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Command = Sequence[str | Path]
Status = Literal["passed", "FAILED", "skipped"]

# A scheduler's variables would make each program wait for peers, and detddp's would change a run.
FOREIGN_VARIABLES = ("SLURM_", "OMPI_", "PMI_", "TORCHELASTIC_", "DETDDP_", "MASTER_", "LOCAL_")


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float
    detail: str


def environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(FOREIGN_VARIABLES) and name not in ("RANK", "WORLD_SIZE")
    }
    return {"NCCL_DEBUG": "WARN"} | kept | {"NCCL_SOCKET_IFNAME": "lo", "DETDDP_TIMEOUT": "30"}


def end(process: subprocess.Popen[bytes]) -> None:
    """Gently first, so that a launcher can end its own children."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(5)


@dataclass(frozen=True)
class Runner:
    log: Path
    deadline: float

    def attempt(self, command: Command, kill_when: Callable[[], bool] = bool) -> tuple[int, str]:
        """The exit status and the output. Sends SIGKILL once `kill_when` holds."""
        with self.log.open("ab", buffering=0) as log:
            log.write(f"$ {shlex.join(map(str, command))}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment(),
                start_new_session=True,
            )
        try:
            while process.poll() is None:
                if time.monotonic() > self.deadline:
                    raise Failed(f"{Path(command[0]).name} ran past the check's time limit")
                if kill_when():
                    process.kill()
                time.sleep(0.01)
        finally:
            if process.poll() is None:
                end(process)
        return process.returncode, self.log.read_bytes()[start:].decode(errors="replace")

    def run(self, *command: str | Path) -> str:
        """The output of a command that must succeed."""
        status, output = self.attempt(command)
        if status != 0:
            raise Failed(f"status {status}: {telling_line(output)}")
        return output


def telling_line(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()] or ["no output"]
    marks = ("null GPU:", "error:", "CMake Error", "[  FAILED  ]", "***", "ERROR SUMMARY")
    return next((line for line in lines if any(mark in line for mark in marks)), lines[-1])[:160]


def run_check(name: str, check: Callable[[Runner], str], log: Path, seconds: float) -> Result:
    """Whatever goes wrong becomes the result, so that later checks still run."""
    with log.open("a") as text:
        text.write(f"\n== {name}\n")
    start = time.monotonic()
    status: Status
    try:
        status, detail = "passed", check(Runner(log, start + seconds))
    except Skipped as reason:
        status, detail = "skipped", str(reason)
    except Exception as error:
        status, detail = "FAILED", f"{error} (see {log.name})"
    return Result(name, status, time.monotonic() - start, detail)
