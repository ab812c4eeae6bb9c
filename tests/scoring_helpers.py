"""Small images, data sets and detections for the tests of scanning, splits and scoring."""

import json
import subprocess
import sys

import numpy as np
from PIL import Image

from wsod.data.dataset import Dataset, GroundTruth, ImageRecord
from wsod.structures.detections import Detections


def independent_scores(shared, split, file):
    """Score a COCO file of detections on voc-mini with the reference scorer."""
    command = [shared / "tools" / "score_voc.py", shared / "data" / "voc-mini", split, file]
    return json.loads(subprocess.check_output([sys.executable, *command]))


def create_texture(seed, size=(160, 120)):
    """Return a smooth random image. Different seeds give unrelated images."""
    pixels = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize(size)


def save_image(directory, name, image, *tags, **options):
    image.save(directory / name, **options)
    return ImageRecord(name, str(directory / name), tags)


def save_textures(directory, tags):
    """Save one distinct image for each string in ``tags``, whose characters are its tags."""
    return [
        save_image(directory, f"{index:03}.jpg", create_texture(index), *image_tags)
        for index, image_tags in enumerate(tags)
    ]


def create_dataset(images, **splits):
    return Dataset("data", "VOC", images, {name: list(rows) for name, rows in splits.items()})


def create_ground_truth(*objects, size=(0, 0), difficult=()):
    """Each object is (box, label). ``difficult`` holds indices into ``objects``."""
    return GroundTruth(
        boxes=np.array([box for box, _ in objects], float).reshape(-1, 4),
        labels=tuple(label for _, label in objects),
        difficult=np.isin(np.arange(len(objects)), difficult),
        size=size,
    )


def create_detections(*rows, classes=("cat", "dog"), size=(100, 100)):
    """Each row is (box, score, class id)."""
    return Detections(
        boxes=np.array([box for box, _, _ in rows], float).reshape(-1, 4),
        scores=np.array([score for _, score, _ in rows], float),
        class_ids=np.array([class_id for _, _, class_id in rows], int),
        classes=classes,
        size=size,
    )
