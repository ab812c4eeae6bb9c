"""The paper recipe at a scale that a CPU can train: its CorLoc against an untrained head's.

python benchmarks/paper_learns.py ../shared/data/voc-mini WORK [KEY=VALUE ...]
"""

import json
import sys

import wsod
from wsod.config.recipes import parse_overrides

REDUCED_SETTINGS = {
    "trunk.frozen": True,
    "trunk.scales": [],
    "trunk.cells": 300,
    "head.width": 256,
    "head.encoder_width": 64,
    "proposals.limit": 100,
    "train.proposals": 50,
    "train.steps": 1200,
    "train.lr": 3e-3,
    "predict.proposals": 50,
    "predict.flip": False,
}


def main() -> None:
    data, directory, *assignments = sys.argv[1:]
    for name, overrides in {"trained": {}, "untrained": {"train.steps": 0}}.items():
        settings = REDUCED_SETTINGS | parse_overrides(assignments) | overrides
        run = wsod.run(data, f"{directory}/{name}", recipe="paper", settings=settings, workers=1)
        print(
            json.dumps({name: {key: run.metrics[key] for key in ("corloc", "map_50", "tag_map")}})
        )


if __name__ == "__main__":
    main()
