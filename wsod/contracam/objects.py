"""The store that ``wsod localize`` writes: each image's maps, object boxes and background."""

import cv2
import numpy as np

from wsod.backbones.grids import resize_image
from wsod.contracam.backgrounds import tile_background
from wsod.contracam.regions import MAX_OBJECTS, extract_object_boxes
from wsod.data.store import Store
from wsod.stages.base import ArraySpecs

MAP_SIZE = 64, 64
BACKGROUND_SIZE = 128, 128
OBJECT_ARRAYS: ArraySpecs = {
    "maps": (MAP_SIZE, "float16"),  # after the last iteration
    "masks": (MAP_SIZE, "float16"),  # after the first iteration, for background mixup
    "boxes": ((MAX_OBJECTS, 5), "float32"),  # normalized x1 y1 x2 y2 and score; padded with zeros
    "backgrounds": ((*BACKGROUND_SIZE, 3), "uint8"),
    "tiled": ((1,), "uint8"),  # 0 if the image has no background to tile
}


def build_object_row(rgb: np.ndarray, maps: np.ndarray, threshold: float) -> dict[str, np.ndarray]:
    """Return one image's row of each of ``OBJECT_ARRAYS``, from its ``maps`` [K,H,W]."""
    mask, heatmap = (cv2.resize(maps[i], MAP_SIZE, interpolation=cv2.INTER_AREA) for i in (0, -1))
    thumbnail = resize_image(rgb, BACKGROUND_SIZE)
    background = tile_background(thumbnail, mask)
    boxes = np.column_stack(extract_object_boxes(maps[-1], threshold))
    return {
        "maps": heatmap,
        "masks": mask,
        "boxes": np.pad(boxes, [(0, MAX_OBJECTS - len(boxes)), (0, 0)]),
        "backgrounds": np.zeros_like(thumbnail) if background is None else background,
        "tiled": np.array([background is not None]),
    }


def read_object_boxes(objects: Store, row: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an image's normalized boxes [K,4] and their scores [K], by descending score."""
    *corners, scores = objects.read_row("boxes", row).T
    return np.column_stack(corners)[scores > 0], scores[scores > 0]


def sample_background_row(objects: Store, rng: np.random.Generator) -> int | None:
    """Return a random row that has a tiled background, or None if 16 draws find none."""
    rows = rng.integers(objects.row_count, size=16).tolist()
    return next((row for row in rows if objects.read_row("tiled", row)[0]), None)
