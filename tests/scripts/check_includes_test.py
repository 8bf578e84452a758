"""Plants each kind of wrong include in a small tree."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "check_includes.py"
CLEAN = {
    "include/detddp/api.h": ["torch/nn/module.h"],
    "src/support/error.h": [],
    "src/engine/step.h": ["support/error.h"],
    "src/engine/executor.h": ["engine/step.h"],
    "src/frontend/ddp.cpp": ["detddp/api.h", "engine/executor.h"],
}


def check(planted):
    with tempfile.TemporaryDirectory() as root:
        for name, headers in (CLEAN | planted).items():
            file = Path(root, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(f'#include "{header}"\n' for header in headers))
        command = [sys.executable, SCRIPT, root]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class CheckIncludes(unittest.TestCase):
    def test_a_clean_tree_passes(self):
        self.assertEqual(check({}).returncode, 0)

    def test_each_planted_fault_is_named(self):
        for file, header, message in [
            ("src/support/error.cpp", "engine/step.h", "from a higher layer"),
            ("src/engine/step.cpp", "engine/executor.h", "include each other"),
            ("src/engine/step.cpp", "detddp/api.h", "torch/nn/module.h, through detddp/api.h"),
            ("src/kernels/sum.h", "ATen/ATen.h", "src/kernels reaches ATen"),
            ("include/detddp/job.h", "support/error.h", "not installed"),
            ("src/misc/helper.h", "vector", "in no layer"),
        ]:
            with self.subTest(file=file, header=header):
                result = check({file: [header]})
                self.assertEqual(result.returncode, 1)
                self.assertIn(message, result.stdout)


if __name__ == "__main__":
    unittest.main()
