"""A cold `wsod run` against the prototype of the fast recipe, stage by stage.

    python benchmarks/prototype.py ../shared/prototype ../shared/data/voc-mini

The prototype always asks for bfloat16. On a processor without it, it is run in float32 here,
which is its faster choice.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

from wsod.backbones.precision import resolve_precision

FLOAT32_PATCH = """
import functools, torch
torch.autocast = functools.partial(torch.autocast, enabled=False)
torch.Tensor.bfloat16 = torch.Tensor.float
"""
WARMUP_SCRIPT = "import numpy, proposals; proposals.propose(numpy.zeros((64, 64, 3), 'uint8'))"
STAGES = {
    "proposals and tokens": ("read", "prepare", "encode"),
    "CAMs": ("localize",),
    "training": ("collage", "train"),
    "detection": ("evaluate",),
}


def time_command(command: list, environment: dict[str, str]) -> tuple[str, float]:
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return output, round(time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prototype", type=Path)
    parser.add_argument("data")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "wsod", "run", args.data, "--out", f"{directory}/run"]
        _, total = time_command(command, {"WSOD_HOME": f"{directory}/cache"})
        seconds = json.loads(Path(directory, "run", "metrics.json").read_text())["seconds"]
        ours = {name: round(sum(seconds[part] for part in parts)) for name, parts in STAGES.items()}
        print(json.dumps({"wsod": ours | {"total": total}}), flush=True)

        script = "" if resolve_precision("auto", torch.device("cpu")) == "bf16" else FLOAT32_PATCH
        script += "import fast_recipe; fast_recipe.main()"
        paths = {"PYTHONPATH": str(args.prototype), "NUMBA_CACHE_DIR": f"{directory}/numba"}
        paths["PYTHONDONTWRITEBYTECODE"] = "1"
        time_command([sys.executable, "-c", WARMUP_SCRIPT], paths)
        output, total = time_command(
            [sys.executable, "-c", script, args.data, f"{directory}/theirs"], paths
        )
        timestamps = [0, *(int(line.split()[0]) for line in output.splitlines())]
        theirs = {name: b - a for name, (a, b) in zip(STAGES, pairwise(timestamps), strict=True)}
        print(json.dumps({"prototype": theirs | {"total": total}}))


if __name__ == "__main__":
    main()
