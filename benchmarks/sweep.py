"""Eight trials that vary only the WSTDN head, against eight separate runs, on warm caches.

python benchmarks/sweep.py DATA [KEY=VALUE ...]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from harness import measure_seconds, print_figure, run_wsod

WIDTHS = [32, 48, 64, 80, 96, 112, 128, 144]
SPLITS = ["data.train_split=trainval-fit", "data.test_split=trainval-held"]  # the sweep's own


def measure_command(*arguments: object) -> float:
    return measure_seconds(lambda: run_wsod(*arguments, "--recipe", "wstdn"))


def main() -> None:
    data, *settings = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WSOD_HOME"] = f"{directory}/cache"  # an existing one could hold the detections
        spec = Path(directory, "sweep.yaml")
        spec.write_text(json.dumps({"data": os.path.abspath(data), "grid": {"head.width": [16]}}))
        measure_command("tune", spec, *settings, "train.steps=1", "--out", f"{directory}/warmup")
        spec.write_text(json.dumps({"data": os.path.abspath(data), "grid": {"head.width": WIDTHS}}))
        sweep = measure_command("tune", spec, *settings, "--out", f"{directory}/sweep")
        runs = sum(
            measure_command(
                "run", data, *settings, *SPLITS, f"head.width={w}", f"--out={directory}/{w}"
            )
            for w in WIDTHS
        )
    print_figure(sweep=sweep, runs=runs, share=sweep / runs)


if __name__ == "__main__":
    main()
