"""Checks that the includes in src/ point one way. `./dev lint` calls it."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

# A folder may include only those before it. docs/design.md says what each is for.
LAYERS = [
    "support",
    "kernels",
    "device",
    "ops",
    "distributed",
    "trace",
    "runtime",
    "optim",
    "data",
    "engine",
    "frontend",
    "checkpoint",
    "cli",
]
# What a layer must not reach, even through other headers.
FORBIDDEN = {
    "kernels": ("ATen/", "torch/", "c10/core/"),
    "engine": ("torch/nn", "torch/csrc/jit/", "torch/script.h", "torch/torch.h"),
}

Includes = dict[str, list[str]]


def read_includes(folder: Path) -> Includes:
    """By file, named as an include would name it."""
    return {
        file.relative_to(folder).as_posix(): re.findall(
            r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE
        )
        for file in sorted(folder.rglob("*"))
        if file.suffix in {".h", ".cpp", ".cu"}
    }


def layer_of(file: str) -> str:
    return file.split("/")[0]


def upward_includes(sources: Includes, public: Includes) -> list[str]:
    height = {layer: index for index, layer in enumerate(LAYERS)}
    problems = [
        f"src/{file} is in no layer; add its folder to LAYERS in {Path(__file__).name}"
        for file in sources
        if layer_of(file) not in height
    ]
    problems += [
        f"src/{file} includes {header}, from a higher layer"
        for file, headers in sources.items()
        for header in headers
        if height.get(layer_of(header), -1) > height.get(layer_of(file), len(LAYERS))
    ]
    problems += [
        f"include/{file} includes {header}, which is not installed"
        for file, headers in public.items()
        for header in headers
        if layer_of(header) in height
    ]
    return problems


def cycles(sources: Includes) -> list[str]:
    """A header and its source file count as one."""
    graph: TopologicalSorter[str] = TopologicalSorter()
    for file, headers in sources.items():
        unit = file.rsplit(".", 1)[0]
        graph.add(unit, *{name.rsplit(".", 1)[0] for name in headers if name in sources} - {unit})
    try:
        graph.prepare()
    except CycleError as error:
        return ["these include each other: " + " -> ".join(reversed(error.args[1]))]
    return []


def forbidden_includes(files: Includes) -> list[str]:
    problems = []
    for layer, prefixes in FORBIDDEN.items():
        reached = [file for file in files if layer_of(file) == layer]
        for file in reached:
            for header in files[file]:
                if header.startswith(prefixes):
                    problems.append(f"src/{layer} reaches {header}, through {file}")
                if header in files and header not in reached:
                    reached.append(header)
    return problems


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parent.parent
    sources = read_includes(root / "src")
    public = read_includes(root / "include")
    problems = (
        upward_includes(sources, public) + cycles(sources) + forbidden_includes(sources | public)
    )
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
