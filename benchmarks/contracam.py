"""The published ContraCAM on VOC2007. Each figure is a JSON line.

    python benchmarks/contracam.py VOC2007 speed masks

speed: maps against the plain autograd reference, with the same encoder, bank and rounds
masks: mask IoU and label-free CorLoc by iteration, with and without the ReLU on the weights,
       on the images that have masks. A seed draws the bank, from the training split.
"""

import argparse
import sys
from collections.abc import Iterator
from copy import copy, replace
from pathlib import Path

import numpy as np
import torch
from harness import measure_best_seconds, print_figure

from wsod.backbones.encoder import group_by_shape
from wsod.backbones.fetch import fetch_backbone
from wsod.backbones.grids import resize_image
from wsod.config.settings import ContraCamSettings
from wsod.contracam.localizer import BANK_KEYS, Localizer
from wsod.contracam.maps import ContraCamBatch, NegativeBank
from wsod.contracam.regions import extract_object_boxes
from wsod.data.dataset import Dataset, ImageRecord
from wsod.data.images import load_image
from wsod.data.layouts import read_dataset
from wsod.data.splits import choose_train_split
from wsod.evaluation.masks import compute_label_free_corloc, compute_mask_iou
from wsod.storage import get_cache_directory, resolve_path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from reference_contracam import compute_reference_maps


def create_localizer(args: argparse.Namespace) -> Localizer:
    settings = ContraCamSettings(cells=args.cells, rounds=args.rounds, distil=0)
    backbone = fetch_backbone(settings.encoder, True, get_cache_directory())
    return Localizer(backbone, settings, "auto")


def encode_batch(localizer: Localizer, pixels: torch.Tensor, ids: torch.Tensor) -> ContraCamBatch:
    return ContraCamBatch(pixels, localizer.extract_features(pixels), ids, localizer.projector)


def load_batches(
    localizer: Localizer, records: list[ImageRecord], square: bool = False
) -> Iterator[tuple[np.ndarray, ContraCamBatch]]:
    images, device = [load_image(record.url) for record in records], localizer.device
    sizes = [(1, 1) if square else image.size for image in images]
    for grid_size, indices in group_by_shape(sizes, localizer.settings.cells, 384, device):
        pixels = np.stack([resize_image(images[i].rgb, 14 * grid_size) for i in indices])
        ids = torch.tensor([hash(records[i].url) for i in indices], device=device)
        yield indices, encode_batch(localizer, torch.from_numpy(pixels).to(device), ids)


def benchmark_speed(dataset: Dataset, args: argparse.Namespace) -> None:
    localizer = create_localizer(args)
    backbone = localizer.backbone_file.load_network().to(localizer.device)
    state = localizer.fit_state(
        [batch for _, batch in load_batches(localizer, dataset.images[-4:])]
    )
    bank = NegativeBank._make(map(state.get, BANK_KEYS))
    loaded = load_batches(localizer, dataset.images[: args.images], square=True)
    inputs = [(batch.pixels, batch.image_ids) for _, batch in loaded]
    reference_inputs = [torch.cat(column).split(32) for column in zip(*inputs, strict=True)]
    functions = {
        "wsod": lambda: [
            localizer.compute_maps(encode_batch(localizer, pixels, ids), state)[:, -1]
            for pixels, ids in inputs
        ],
        "autograd": lambda: [
            compute_reference_maps(backbone, localizer.projector, pixels, bank, ids)
            for pixels, ids in zip(*reference_inputs, strict=True)
        ],
    }
    seconds = measure_best_seconds(functions)
    difference = torch.cat(functions["wsod"]()) - torch.cat(functions["autograd"]())
    print_figure(
        rounds=args.rounds,
        cells=args.cells,
        **{f"{name}_ms": 1000 * value / args.images for name, value in seconds.items()},
        ratio=seconds["autograd"] / seconds["wsod"],
        mean_difference=difference.abs().mean().item(),
    )


def benchmark_masks(dataset: Dataset, args: argparse.Namespace) -> None:
    localizer, training = create_localizer(args), dataset.splits[choose_train_split(dataset)]
    records = [record for record in dataset.images if record.name in dataset.masks]
    batches = list(load_batches(localizer, records))
    records = [records[index] for indices, _ in batches for index in indices]
    truths = [dataset.ground_truth[record.name] for record in records]
    mask_paths = [resolve_path(dataset.masks[record.name]) for record in records]
    scales = [load_image(record.url).size * 2 for record in records]
    for seed in args.seeds:
        sample = np.random.default_rng(seed).choice(training, args.bank, replace=False)
        bank_batches = list(load_batches(localizer, [dataset.images[index] for index in sample]))
        for relu in (True, False):
            localizer.settings = replace(localizer.settings, relu=relu)
            state = localizer.fit_state([copy(batch) for _, batch in bank_batches])
            maps = [
                m for _, b in batches for m in localizer.compute_maps(copy(b), state).cpu().numpy()
            ]
            mask_ious, corlocs = [], []
            for heatmaps in zip(*maps, strict=True):  # one per iteration
                ious = [
                    compute_mask_iou(*pair, 0.5) for pair in zip(heatmaps, mask_paths, strict=True)
                ]
                boxes = [
                    extract_object_boxes(m, 0.5)[0] * s
                    for m, s in zip(heatmaps, scales, strict=True)
                ]
                mask_ious.append(round(100 * np.mean(ious), 1))
                corlocs.append(compute_label_free_corloc(boxes, truths))
            print_figure(seed=seed, relu=relu, mask_iou=mask_ious, corloc=corlocs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("figures", nargs="+", choices=["speed", "masks"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cells", type=int, default=256)
    parser.add_argument("--images", type=int, default=32, help="for speed")
    parser.add_argument("--bank", type=int, default=64)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    for figure in args.figures:
        globals()[f"benchmark_{figure}"](read_dataset(args.data), args)


if __name__ == "__main__":
    main()
