"""How time and memory grow with the data, and how fast it is read. Each figure is a JSON line.

    python benchmarks/scale.py WORK run cores coco loader

run:    one epoch on generated COCO data sets of 80 classes, with a small backbone and no collages
cores:  the stages that actors share, on one core and on two
coco:   reading an annotation file as large as COCO 2017's, polygons included
loader: one process reading VOC2007-sized samples from shards, against bare JPEG decoding
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from harness import create_local_pipeline, print_figure
from PIL import Image
from upath import UPath

from wsod.config.recipes import resolve_settings
from wsod.data.layouts import read_dataset
from wsod.models.stage import detect_objects
from wsod.runtime.executor import RayExecutor
from wsod.workflows.training import plan_training

SMALL_SETTINGS = (
    "trunk.name=test_vit trunk.pretrained=false trunk.cells=16 precision=fp32 train.epochs=1"
)
COLORS = np.random.default_rng(0).integers(0, 256, (80, 3))
CATEGORIES = [{"id": 2 * index + 1, "name": f"class {index}"} for index in range(80)]


def generate_dataset(directory: Path, count: int) -> Path:
    rng, images, annotations = np.random.default_rng(0), [], []
    (directory / "images").mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = np.full((48, 64, 3), rng.integers(256), np.uint8)
        for label, x, y in rng.integers((80, 40, 24), size=(2, 3)).tolist():
            pixels[y : y + 24, x : x + 24] = COLORS[label]
            annotations.append(
                {"image_id": index, "category_id": 2 * label + 1, "bbox": [x, y, 24, 24]}
            )
        Image.fromarray(pixels).save(directory / "images" / f"{index}.jpg")
        images.append({"id": index, "file_name": f"{index}.jpg"})
    content = {"images": images, "annotations": annotations, "categories": CATEGORIES}
    (directory / "instances.json").write_text(json.dumps(content))
    return directory


def monitor_command(command: list, **variables: str) -> dict:
    """Return the wall time, and the peak RSS of the driver, an actor and a training worker."""
    start, peaks = time.perf_counter(), defaultdict(float)
    process = subprocess.Popen(command, env=os.environ | variables, stdout=sys.stderr)
    root, roles = (
        psutil.Process(process.pid),
        {"ray::BlockActor": "actor", "ray::RayTrainWorker": "trainer"},
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for descendant in (root, *root.children(recursive=True)):
                title = "".join(descendant.cmdline()[:1]).partition(".")[0]
                if role := "driver" if descendant is root else roles.get(title):
                    peaks[f"{role}_gb"] = max(
                        peaks[f"{role}_gb"], round(descendant.memory_info().rss / 1e9, 2)
                    )
        time.sleep(0.5)
    assert process.returncode == 0
    return {"seconds": round(time.perf_counter() - start, 1), **peaks}


def benchmark_run(args: argparse.Namespace) -> None:
    for count in args.counts:
        directory = args.work / str(count)
        command = [
            sys.executable,
            "-m",
            "wsod",
            "run",
            generate_dataset(directory / "data", count),
            *SMALL_SETTINGS.split(),
        ]
        result = monitor_command(
            [*command, "train.batch=128", "retrain.collages=0", "--out", directory / "run"],
            WSOD_HOME=str(directory / "cache"),
        )
        stages = json.loads((directory / "run" / "metrics.json").read_text())["seconds"]
        print(json.dumps({"images": count, **result, "stages": stages}), flush=True)


def benchmark_cores(args: argparse.Namespace) -> None:
    """Only each stage's last three quarters are timed, which leaves out the actors' start-up."""
    full, seconds = read_dataset(args.data), defaultdict(list)
    dataset = replace(full, images=full.images[:1024], splits={"train": list(range(1024))})
    settings = resolve_settings("wstdn", {"trunk.cells": 128, "train.steps": 0})

    class TimedExecutor(RayExecutor):
        def run_blocks(self, name: str, *arguments: Any) -> Iterator:
            end_times = []
            for result in super().run_blocks(name, *arguments):
                end_times.append(time.perf_counter())
                yield result
            seconds[name].append(end_times[-1] - end_times[len(end_times) // 4])

    for core_count in (1, 2):
        psutil.Process().cpu_affinity(list(range(core_count)))
        torch.set_num_threads(core_count)
        with ExitStack() as stack:
            pipeline = replace(
                create_local_pipeline(dataset),
                executor=TimedExecutor(stack, address=None, workers=None),
                cache_directory=UPath(args.work / f"cores-{core_count}"),
            )
            context, job = plan_training(pipeline.create_context("train", settings))
            state = job.build_network(torch.device("cpu")).state_dict()
            detect_objects(context, job.save_model(context, state, "model"))
    print_figure(**{name: one / two for name, (one, two) in seconds.items()})


def benchmark_coco(args: argparse.Namespace) -> None:
    (directory := args.work / "coco").mkdir(parents=True)
    images = [{"id": index, "file_name": f"{index:012}.jpg"} for index in range(118_287)]
    polygon = json.dumps([np.random.default_rng(0).uniform(0, 640, 54).round(2).tolist()])
    common = (
        f'"segmentation": {polygon}, "area": 702.1, "iscrowd": 0, "bbox": [47.3, 39.5, 38.6, 28.6]'
    )
    objects = (
        f'{{"id": {n}, "image_id": {n % len(images)}, "category_id": {2 * (n % 80) + 1}, {common}}}'
        for n in range(860_001)
    )
    header = json.dumps({"images": images, "categories": CATEGORIES})[:-1]
    size = (directory / "instances.json").write_text(
        f'{header}, "annotations": [{",".join(objects)}]}}'
    )
    for image in images:
        (directory / image["file_name"]).touch()
    script = f"from wsod.data.layouts import read_dataset; read_dataset({str(directory)!r})"
    print(
        json.dumps(
            {"file_gb": round(size / 1e9, 2)} | monitor_command([sys.executable, "-c", script])
        )
    )


def benchmark_loader(args: argparse.Namespace) -> None:
    shards = (
        create_local_pipeline(read_dataset(args.data))
        .create_context(None, resolve_settings())
        .images.shards
    )
    rows = np.random.default_rng(0).permutation(len(shards))[:1000]
    contents, rates = [shards.read_content(row) for row in rows], {}
    readers = {
        "raw": lambda i: (
            shards.read_record(rows[i]),
            shards.read_proposals(rows[i]),
            shards.read_content(rows[i]),
        ),
        "decoded": lambda i: (
            shards.read_record(rows[i]),
            shards.read_proposals(rows[i]),
            shards.load_image(rows[i]),
        ),
        "bare_jpeg": lambda i: np.asarray(Image.open(io.BytesIO(contents[i]))),
    }
    for name, read_sample in list(readers.items()) * 2:
        start = time.perf_counter()
        for i in range(len(rows)):
            read_sample(i)
        rates[name] = max(rates.get(name, 0), round(len(rows) / (time.perf_counter() - start)))
    print(json.dumps(rates | {"share_of_rate": round(rates["decoded"] / rates["bare_jpeg"], 2)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("figures", nargs="+", choices=["run", "cores", "coco", "loader"])
    parser.add_argument("--counts", type=int, nargs="+", default=[12_000, 120_000])
    parser.add_argument("--data", default="voc2007")
    args = parser.parse_args()
    for figure in args.figures:
        globals()[f"benchmark_{figure}"](args)


if __name__ == "__main__":
    main()
