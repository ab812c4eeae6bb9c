"""The ``Dataset`` record that every layout is read into, and the handling of its names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wsod.errors import WsodError

type Size = tuple[int, int]  # width and height

TRAINING_SPLITS = ("trainval", "train", "training")  # in order of preference
TEST_SPLITS = ("test", "val", "valid", "validation")
SPLIT_NAMES = TRAINING_SPLITS + TEST_SPLITS
UNKNOWN_SIZE = 0, 0
UNIT_SIZE = 1, 1  # of an annotation whose boxes are fractions of the image


class ImageRecord(NamedTuple):
    """An image and its tags: all the supervision that training receives."""

    name: str  # relative to the data set's directory
    url: str
    tags: tuple[str, ...]
    difficult: tuple[str, ...] = ()  # the tags whose objects are all marked difficult


class GroundTruth(NamedTuple):
    """One image's ground-truth boxes. Only evaluation reads them."""

    boxes: np.ndarray  # [M,4], in pixels
    labels: tuple[str, ...]
    difficult: np.ndarray  # [M] bool; includes COCO's crowds
    size: Size = UNKNOWN_SIZE  # the width and height that the annotation records


@dataclass(frozen=True)
class Dataset:
    source: str
    layout: str
    images: list[ImageRecord]  # sorted by name; an image's index is its row in every store
    splits: dict[str, list[int]]  # split name -> indices into images
    ground_truth: dict[str, GroundTruth] = field(default_factory=dict)  # by image name
    notes: list[str] = field(default_factory=list)  # warnings for the user
    masks: dict[str, str] = field(default_factory=dict)  # image name -> URL of its object mask
    problems: list[str] = field(default_factory=list)  # errors that make the data set unusable
    class_ids: dict[Any, str] = field(default_factory=dict)  # COCO or YOLO id -> class name
    coco_images: dict[str, tuple[Any, str]] = field(default_factory=dict)  # COCO's id and file_name
    class_aliases: dict[str, str] = field(default_factory=dict)  # source name -> name in a mix

    def validate_split(self, split: str) -> str:
        """Return ``split``, or raise if it does not exist."""
        if split not in self.splits:
            raise WsodError(f"{self.source} has no split '{split}', only {', '.join(self.splits)}")
        return split

    def get_split_indices(self, split: str) -> list[int]:
        return self.splits[self.validate_split(split)]

    def get_split_images(self, split: str) -> list[ImageRecord]:
        return [self.images[index] for index in self.get_split_indices(split)]

    def get_classes(self, split: str | None = None) -> list[str]:
        """Return the sorted tags of ``split``, or of all images."""
        return list(count_tags(self.get_split_images(split) if split else self.images))


def count_tags(images: Iterable[ImageRecord]) -> Counter[str]:
    """Return the number of images with each tag, in the order of the tags."""
    return Counter(sorted(tag for image in images for tag in image.tags))


def normalize_name(text: str) -> str:
    """Return ``text`` with whitespace collapsed, in Unicode form NFKC, and case-folded."""
    return unicodedata.normalize("NFKC", " ".join(text.split())).casefold()


def create_class_key(*name_lists: Iterable[str]) -> Callable[[str], str]:
    """Return a function that maps every spelling of a class to one key.

    Spellings that one of ``name_lists`` has side by side, such as ``K`` and ``k``, stay distinct.
    """
    ambiguous = {
        key
        for names in name_lists
        for key, count in Counter(map(normalize_name, set(names))).items()
        if count > 1
    }
    return lambda name: name if normalize_name(name) in ambiguous else normalize_name(name)


def match_class_names(
    names: Iterable[str], classes: Sequence[str], aliases: Mapping[str, str] = {}
) -> dict[str, int]:
    """Map each of ``names`` that has a match to its index in ``classes``.

    An exact match comes first, then the name's alias, then another spelling of the name.
    """
    names = dict.fromkeys(names)
    get_key = create_class_key(names, classes, aliases)
    indices = {get_key(name): index for index, name in enumerate(classes)}
    targets = {get_key(name): alias for name, alias in aliases.items()}
    matches = {}
    for name in names:
        target = name if name in classes else targets.get(get_key(name), name)
        if get_key(target) in indices:
            matches[name] = indices[get_key(target)]
    return matches


def infer_split(path: str) -> str | None:
    """Return the split named in a path such as ``instances_val2017.json`` or ``train/a.jpg``."""
    directory, _, file_name = normalize_name(path).rpartition("/")
    words = re.findall("[a-z]+", f"{directory} {file_name if file_name.endswith('.json') else ''}")
    return next((word for word in reversed(words) if word in SPLIT_NAMES), None)


def format_names(names: Iterable[str], limit: int = 3) -> str:
    """Join the first ``limit`` names in sorted order, with an ellipsis if there are more."""
    sorted_names = sorted(names)
    return ", ".join(sorted_names[:limit]) + (", ..." if len(sorted_names) > limit else "")


def build_tag_matrix(
    images: Sequence[ImageRecord],
    class_ids: Mapping[str, int],
    class_count: int,
    include_difficult: bool = True,
) -> np.ndarray:
    """Return bool [images,classes]. Tags that ``class_ids`` lacks are left out."""
    matrix = np.zeros((len(images), class_count), bool)
    for row, image in zip(matrix, images, strict=True):
        tags = set(image.tags).difference(() if include_difficult else image.difficult)
        row[[class_ids[tag] for tag in tags if tag in class_ids]] = True
    return matrix
