"""Installs conda-forge packages on a machine that has Python and pip, but no conda.

Usage: install_with_rattler.py PREFIX PACKAGE...
"""

import asyncio
import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

CACHE = Path(__file__).resolve().parent.parent / ".cache"


def fetch_rattler() -> ModuleType:
    folder = CACHE / "rattler"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder)]
    if subprocess.run([*pip, "py-rattler>=0.15,<1"], check=False).returncode != 0:
        sys.exit("pip could not install py-rattler; install pip or micromamba, and try again.")
    sys.path.insert(0, str(folder))
    return importlib.import_module("rattler")


async def install(prefix: str, packages: list[str]) -> None:
    rattler = fetch_rattler()
    records = await rattler.solve(
        ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1], sys.argv[2:]))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
