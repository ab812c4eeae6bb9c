"""Prediction against the bare backbone, and the commands' start-up. Each figure is a JSON line.

    python benchmarks/predict.py MODEL IMAGES

batch: files to detections, against the model's own backbone on pixels that are already decoded
one:   wsod predict on one image, against importing torch and timm and running the backbone once
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import torch
from harness import WSOD_COMMAND, measure_best_seconds, print_figure

import wsod
from wsod.backbones.encoder import choose_batch_size
from wsod.backbones.grids import compute_grid_size, resize_image
from wsod.data.images import load_image
from wsod.data.layouts import list_images

BARE_SCRIPT = """
import timm, torch
backbone = timm.create_model({name!r}, pretrained=True, dynamic_img_size=True).eval()
with torch.inference_mode():
    backbone.forward_features(torch.rand(1, 3, {height}, {width}))
"""


def get_input_size(detector: wsod.Detector) -> np.ndarray:
    grid_size = compute_grid_size((4, 3), detector.predictor.patch_count)
    return np.array(grid_size) * detector.model.backbone.stride


def benchmark_batch(detector: wsod.Detector, urls: list[str]) -> None:
    encoder, size = detector.predictor.encoder, get_input_size(detector)
    pixels = torch.from_numpy(np.stack([resize_image(load_image(url).rgb, size) for url in urls]))
    batch_size = choose_batch_size(encoder.patch_count * encoder.backbone.width, encoder.device)

    @torch.inference_mode()
    def run_backbone() -> None:
        for batch in pixels.split(batch_size):
            encoder.extract_features(batch.to(encoder.device))

    seconds = measure_best_seconds(
        {"backbone": run_backbone, "wsod": partial(detector.predict, urls)}
    )
    share = seconds["backbone"] / seconds["wsod"]
    print_figure(figure="batch", **seconds, images=len(urls), share_of_rate=share)


def benchmark_one_image(detector: wsod.Detector, urls: list[str]) -> None:
    model, (width, height) = detector.model, get_input_size(detector)
    script = BARE_SCRIPT.format(name=model.backbone.name, width=width, height=height)
    with tempfile.TemporaryDirectory() as directory:
        commands = {
            "bare": [sys.executable, "-c", script],
            "wsod": [
                *WSOD_COMMAND,
                "predict",
                model.directory,
                urls[0],
                f"--out={directory}/a.json",
            ],
            "help": [*WSOD_COMMAND, "--help"],
        }
        run = partial(subprocess.run, check=True, capture_output=True)
        seconds = measure_best_seconds({name: partial(run, c) for name, c in commands.items()})
    print_figure(figure="one", **seconds, ratio=seconds["wsod"] / seconds["bare"])


def main() -> None:
    benchmarks = {"batch": benchmark_batch, "one": benchmark_one_image}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("images")
    parser.add_argument("--count", type=int, default=1024 if torch.cuda.is_available() else 24)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    args = parser.parse_args()
    urls = [image.url for image in list_images(args.images)[: args.count]]
    for figure in args.only:
        benchmarks[figure](wsod.load(args.model), urls)


if __name__ == "__main__":
    main()
