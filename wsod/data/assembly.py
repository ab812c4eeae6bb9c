"""The builder that every reader fills, and its normalization into a ``Dataset``."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from wsod.data.dataset import Dataset, GroundTruth, ImageRecord, Size, create_class_key
from wsod.data.holdout import create_holdout_split
from wsod.data.listing import format_note, replace_surrogates
from wsod.errors import WsodError, raise_input_errors

type ClassIds = dict[Any, str]


class Annotation(NamedTuple):
    """An object, or a tag if it has no box."""

    label: str
    box: Sequence[float] = ()  # x1 y1 x2 y2
    is_difficult: bool = False


def parse_number(value: Any, field_name: str) -> float:
    with suppress(ValueError, TypeError):
        if math.isfinite(number := float(value)):
            return number
    raise WsodError(f"{field_name} is {value!r}, not a number")


class DatasetBuilder:
    """The images that a reader has found so far. Every key and list entry is an image's name."""

    def __init__(self, urls: dict[str, str]) -> None:
        self.urls = urls
        self.annotations: dict[str, list[Annotation]] = defaultdict(list)
        # The recorded size of each image whose boxes are ground truth.
        self.sizes: dict[str, Size] = {}
        self.splits: dict[str, list[str]] = defaultdict(list)
        self.class_lists: list[ClassIds] = []  # the classes that each annotation file declares
        self.problems: list[str] = []

    @contextmanager
    def collect_problem(self, location: object) -> Iterator[None]:
        """Record a ``WsodError`` of the block as a problem at ``location``, and continue."""
        try:
            yield
        except WsodError as error:
            message = str(error)
            self.problems.append(message if str(location) in message else f"{location}: {message}")

    def add_objects(
        self, name: str, annotations: list[Annotation], size: Size, is_generated: bool
    ) -> None:
        """The boxes are ground truth, unless a model generated them or an object has none."""
        self.annotations[name] = annotations
        if not is_generated and all(annotation.box for annotation in annotations):
            self.sizes[name] = size

    def discard_single_split(self) -> None:
        """Inferred splits that all have the same images give way to a hold-out."""
        if len(set(map(frozenset, self.splits.values()))) == 1:
            self.splits.clear()

    def build_dataset(self, source: object, layout: str, notes: list[str]) -> Dataset:
        """Sort the images, give each class one spelling and id, and add a hold-out if needed."""
        if not self.annotations:
            raise_input_errors(self.problems)
            raise WsodError(f"{source} is empty: it lists no images")
        spellings = self._choose_spellings()
        images, ground_truth, degenerate = [], {}, set()
        for name, annotations in sorted(self.annotations.items()):
            tags, regular_tags, boxes, labels, difficult_flags = set(), set(), [], [], []
            for label, box, is_difficult in annotations:
                tags.add(tag := spellings[label])
                if not is_difficult:
                    regular_tags.add(tag)
                if box and name in self.sizes:
                    x1, y1, x2, y2 = box
                    if x1 >= x2 or y1 >= y2:
                        degenerate.add(name)
                        continue
                    boxes.append(box)
                    labels.append(tag)
                    difficult_flags.append(is_difficult)
            difficult = tuple(sorted(tags - regular_tags))
            images.append(ImageRecord(name, self.urls[name], tuple(sorted(tags)), difficult))
            if name in self.sizes:
                ground_truth[name] = GroundTruth(
                    boxes=np.reshape(boxes, (-1, 4)),
                    labels=tuple(labels),
                    difficult=np.array(difficult_flags, bool),
                    size=self.sizes[name],
                )
        notes = notes + format_note(degenerate, "images have a box of no area, used only as a tag")
        indices = {image.name: index for index, image in enumerate(images)}
        splits = {
            split: sorted({indices[name] for name in names})
            for split, names in self.splits.items()
            if names
        }
        return Dataset(
            source=replace_surrogates(str(source)),
            layout=layout,
            images=images,
            splits=splits or create_holdout_split(images),
            ground_truth=ground_truth,
            notes=list(map(replace_surrogates, notes)),
            problems=sorted(map(replace_surrogates, self.problems), key=_get_natural_sort_key),
            class_ids=_merge_class_ids(self.class_lists, spellings),
        )

    def _choose_spellings(self) -> dict[str, str]:
        """Map each label and declared name to the most frequent spelling of its class."""
        counts = Counter(
            annotation.label
            for _, annotations in sorted(self.annotations.items())
            for annotation in annotations
        )
        for class_ids in self.class_lists:
            counts.update(dict.fromkeys(class_ids.values(), 0))
        get_key = create_class_key(*map(dict.values, self.class_lists))
        most_frequent: dict[str, str] = {}
        return {
            name: most_frequent.setdefault(
                get_key(name), unicodedata.normalize("NFC", " ".join(name.split()))
            )
            for name, _ in counts.most_common()
        }


def _merge_class_ids(class_lists: Sequence[ClassIds], spellings: dict[str, str]) -> ClassIds:
    """Keep each class's id in the first list that has it, unless another class has that id."""
    merged: ClassIds = {}
    for class_ids in class_lists:
        known = set(merged.values())
        for class_id, name in class_ids.items():
            if spellings[name] not in known:
                if class_id in merged:
                    class_id = next(new for new in count(1) if new not in merged | class_ids)
                merged[class_id] = spellings[name]
    return merged


def _get_natural_sort_key(text: str) -> str:
    """Order "line 9" before "line 10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text)
