"""Selective Search against OpenCV's fast mode, on one core and the same images.

    python benchmarks/selective_search.py VOC2007

It needs opencv-contrib-python-headless in place of opencv-python-headless.
"""

import argparse
import json
import time

import cv2
import numpy as np

import wsod
from wsod.data.images import load_image
from wsod.data.layouts import read_dataset
from wsod.evaluation.voc import compute_proposal_recall


def propose_with_opencv(rgb: np.ndarray) -> np.ndarray:
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    search.switchToSelectiveSearchFast()
    boxes = search.process()[:2000]
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--images", type=int, default=200)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    dataset = read_dataset(args.data)
    indices = dataset.get_split_indices("test")
    step = max(len(indices) // args.images, 1)
    images = [dataset.images[index] for index in indices[::step][: args.images]]
    ground_truth = [dataset.ground_truth[image.name] for image in images]
    pixels = [load_image(image.url).rgb for image in images]

    results = {}
    for name, propose in {"wsod": wsod.propose, "opencv": propose_with_opencv}.items():
        propose(pixels[0])
        start = time.perf_counter()
        proposals = [propose(rgb) for rgb in pixels]
        results[name] = {
            "ms": round(1000 * (time.perf_counter() - start) / len(pixels), 1),
            "boxes": round(np.mean([len(boxes) for boxes in proposals])),
            "recall": round(compute_proposal_recall(proposals, ground_truth), 1),
        }
    ratio = round(results["opencv"]["ms"] / results["wsod"]["ms"], 1)
    print(json.dumps(results | {"ratio": ratio}))


if __name__ == "__main__":
    main()
