"""Fetches the weights for `pretrained`, compares its logits with timm's, and its digests on three
layouts. `./dev pretrained` calls it."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

MODEL = "resnet18.a1_in1k"
TOLERANCE = 1e-4


def write_reference(file: Path) -> None:
    model = timm.create_model(MODEL, pretrained=True).eval()
    images = torch.randn(4, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        save_file({"images": images, "logits": model(images)}, file)


def output_of(layout: str, command: list[str], threads: int) -> str:
    print(f"{layout}:", flush=True)
    variables = os.environ | {"DETDDP_THREADS": str(threads)}
    output = subprocess.check_output(command, env=variables, text=True)
    print(output, flush=True)
    return output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder of the built programs")
    programs = parser.parse_args().bin
    train = [str(programs / "pretrained"), hf_hub_download(f"timm/{MODEL}", "model.safetensors")]
    launcher = [str(programs / "detddp"), "run", "-n", "2", "--"]
    with tempfile.TemporaryDirectory() as folder:
        reference = Path(folder) / "reference.safetensors"
        write_reference(reference)
        outputs = [
            output_of("1 thread", [*train, "--reference", str(reference)], threads=1),
            output_of("3 threads", train, threads=3),
            output_of("2 processes", launcher + train, threads=1),
        ]
    matches = float(re.findall(r"by at most (\S+)", outputs[0])[0]) <= TOLERANCE
    same = len({output.splitlines()[-1] for output in outputs}) == 1
    print(f"The logits {'match' if matches else 'DIFFER'}.")
    print(f"The digests {'are the same' if same else 'DIFFER'}.")
    return 0 if matches and same else 1


if __name__ == "__main__":
    sys.exit(main())
