"""ContraCAM's two claims about bias, on generated scenes. Each run is a JSON line.

    python benchmarks/biases.py WORK background context

background: one shape per scene, on a pattern that reveals its class. Does mixup narrow the gap?
context:    two shapes per scene, always in the same pairs. Do object-aware crops improve the probe?

Each is run plainly, with the paper's cycle, and with objects found by DINOv2.
"""

import argparse
from pathlib import Path

import numpy as np
from harness import create_local_pipeline, print_figure
from PIL import Image, ImageDraw
from upath import UPath

from wsod.config.recipes import resolve_settings
from wsod.data.layouts import read_dataset, read_untagged_dataset
from wsod.storage.outputs import claim_outputs
from wsod.workflows.pretrain import pretrain_encoder
from wsod.workflows.probe import probe_encoder

SHAPES = ("disc", "triangle", "square", "star")
SETTINGS = {
    "contracam.cells": 64,
    "pretrain.trunk": "test_resnet",
    "pretrain.epochs": 25,
    "pretrain.batch": 32,
    "pretrain.lr": 0.24,
    "pretrain.momentum": 0.99,
    "pretrain.side": 48,
    "pretrain.least_area": 0.2,
}
CLAIMS = {"background": {"pretrain.object_crop": False}, "context": {"pretrain.mixup": 0}}


def draw_background(side: int, pattern: int | None, rng: np.random.Generator) -> Image.Image:
    y, x = np.mgrid[:side, :side] * rng.uniform(0.5, 0.8) + rng.uniform(0, 7)
    waves = [
        np.sin(x),
        np.sin(y),
        np.sin(x) * np.sin(y),
        np.cos((x + y) / 1.4) * np.cos((x - y) / 1.4),
    ]
    texture = 0 * x if pattern is None else 30 * waves[pattern]
    pixels = rng.uniform(50, 110, 3) + texture[..., None] + rng.normal(0, 4, (side, side, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_shape(
    scene: Image.Image, shape: int, x: float, y: float, rng: np.random.Generator
) -> None:
    corners, radius = (40, 3, 4, 10)[shape], rng.uniform(15, 21)
    angles = 2 * np.pi * np.arange(corners) / corners + rng.uniform(-0.3, 0.3)
    radii = radius * np.where((np.arange(corners) % 2 == 1) & (shape == 3), 0.45, 1)
    points = np.c_[x + radii * np.sin(angles), y - radii * np.cos(angles)] + rng.uniform(-8, 8, 2)
    ImageDraw.Draw(scene).polygon(points.ravel().tolist(), tuple(rng.integers(150, 256, 3)))


def generate_datasets(directory: Path, claim: str) -> tuple[Path, Path]:
    """Return the scenes to pretrain on, and the data set to probe with."""
    rng, rows = np.random.default_rng(0), ["image,tags,split"]
    for part in ("probe", "pairs"):
        (directory / part).mkdir(parents=True, exist_ok=True)
    tests = ["mixed_same", "mixed_rand"] if claim == "background" else ["test"]
    for index, split in enumerate(["train"] * 640 + sorted(tests * 400)):
        shape = index % 4
        pattern = None if claim == "context" else rng.integers(4) if "rand" in split else shape
        draw_shape(scene := draw_background(64, pattern, rng), shape, 32, 32, rng)
        scene.save(directory / "probe" / f"{index}.png")
        rows.append(f"{index}.png,{SHAPES[shape]},{split}")
    (directory / "probe" / "tags.csv").write_text("\n".join(rows))
    for index in range(640 if claim == "context" else 0):
        scene, quadrants = draw_background(128, None, rng), rng.permutation(4)
        for shape, quadrant in zip(((0, 2), (1, 3))[index % 2], quadrants, strict=False):
            draw_shape(scene, shape, 32 + 64 * (quadrant % 2), 32 + 64 * (quadrant // 2), rng)
        scene.save(directory / "pairs" / f"{index}.png")
    return directory / ("pairs" if claim == "context" else "probe"), directory / "probe"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("claims", nargs="+", choices=CLAIMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for claim in args.claims:
        scenes, probe_data = generate_datasets(args.work / claim, claim)
        for seed in args.seeds:
            out = UPath(args.work, claim, f"seed-{seed}").resolve()
            for debias in ("none", "cycle", "encoder"):
                overrides = SETTINGS | CLAIMS[claim] | {"seed": seed, "pretrain.debias": debias}
                settings = resolve_settings(None, overrides, ["contracam", "pretrain"])
                pipeline = create_local_pipeline(read_untagged_dataset(scenes))
                with claim_outputs(out, [], command="pretrain") as outputs:
                    encoder = pretrain_encoder(pipeline, settings, outputs)["encoder"]
                overrides |= {"contracam.encoder": encoder, "contracam.cells": 16}
                settings = resolve_settings(None, overrides, ["contracam", "pretrain"])
                scores = probe_encoder(create_local_pipeline(read_dataset(probe_data)), settings)
                print_figure(claim=claim, seed=seed, debias=debias, **scores)


if __name__ == "__main__":
    main()
