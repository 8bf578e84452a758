"""The one-page report, which is written anew after each check, so that a kill leaves one."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runner import Result

PASSED, FAILED, NO_GPU = 0, 1, 3


@dataclass
class Report:
    file: Path
    # The results so far, for a later run of other parts on the same build.
    record: Path
    parts: list[str]
    machine: str
    facts: dict[str, str]
    results: list[tuple[str, Result]] = field(default_factory=list)

    def keep_earlier_results(self, replaced: list[str]) -> None:
        earlier = json.loads(self.record.read_text()) if self.record.exists() else {}
        self.results = [
            (part, Result(**result))
            for part, result in earlier.get(self.machine, [])
            if part not in replaced and result["name"] != "start"
        ]

    def left_out(self) -> list[str]:
        return [part for part in self.parts if part not in dict(self.results)]

    def add(self, part: str, result: Result) -> None:
        self.results.append((part, result))
        print(
            f"{result.status:<8}{result.seconds:5.0f} s  {part}: {result.name}: {result.detail}",
            flush=True,
        )
        self.results.sort(key=lambda entry: self.parts.index(entry[0]))
        if self.record.parent.is_dir():
            kept = [(part, asdict(result)) for part, result in self.results]
            self.record.write_text(json.dumps({self.machine: kept}))
        self.write("Unfinished: the run was stopped, or is still going on.")

    def count(self, status: str) -> int:
        return sum(result.status == status for _, result in self.results)

    def finish(self, gpus: int) -> int:
        """Returns the exit status."""
        used_a_gpu = gpus > 0 and any(
            part not in ("build", "null") and result.status != "skipped"
            for part, result in self.results
        )
        verdict = (
            ", ".join(f"{self.count(s)} {s.lower()}" for s in ("passed", "FAILED", "skipped")) + "."
        )
        if not used_a_gpu:
            verdict += " No GPU was checked."
        if self.left_out():
            verdict += f" Not run: {', '.join(self.left_out())}."
        self.write(verdict)
        print(f"{verdict} The report is {self.file}")
        return FAILED if self.count("FAILED") else PASSED if used_a_gpu else NO_GPU

    def write(self, verdict: str) -> None:
        def row(*cells: str) -> str:
            return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

        lines = ["# detddp's GPU check", "", f"**{verdict}**", ""]
        lines += [f"- {name}: {value}" for name, value in self.facts.items()]
        lines += ["", row("Part", "Check", "Result", "Seconds", "Detail"), row(*["---"] * 5)]
        lines += [
            row(part, result.name, result.status, f"{result.seconds:.0f}", result.detail)
            for part, result in self.results
        ]
        self.file.write_text("\n".join(lines) + "\n")
