"""The choice of splits for a run, a sweep and an evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from wsod.data.dataset import TEST_SPLITS, TRAINING_SPLITS, Dataset, format_names
from wsod.data.holdout import create_holdout_split
from wsod.data.image_files import ImageFile
from wsod.data.provenance import TrainingProvenance
from wsod.data.tag_checks import find_inseparable_classes
from wsod.errors import WsodError

MAX_SEEN_FRACTION = 1 / 3  # a split with more seen images is not scored by default


class SplitSelection(NamedTuple):
    dataset: Dataset  # with any derived splits, and with notes on the selection
    train_split: str
    test_split: str | None  # in a sweep, the validation split


def add_derived_splits(dataset: Dataset, *names: str | None) -> Dataset:
    """Add each of ``names`` that is ``SPLIT-fit`` or ``SPLIT-held``, for a SPLIT that exists."""
    splits = dict(dataset.splits)
    for name in filter(None, names):
        parent, _, suffix = name.rpartition("-")
        if name not in splits and suffix in ("fit", "held") and parent in dataset.splits:
            holdout = create_holdout_split(dataset.get_split_images(parent))
            if "test" not in holdout:
                raise WsodError(f"split '{parent}' has too few distinct images to hold some out")
            part = holdout["train" if suffix == "fit" else "test"]
            splits[name] = [splits[parent][index] for index in part]
    return replace(dataset, splits=splits)


def choose_train_split(dataset: Dataset, requested: str | None = None) -> str:
    """Return ``requested``, or else the first conventional training split, or the only split."""
    candidates = [name for name in TRAINING_SPLITS if name in dataset.splits]
    if not requested and not candidates and len(dataset.splits) > 1:
        raise WsodError(f"set data.train_split to one of: {', '.join(dataset.splits)}")
    return dataset.validate_split(requested or [*candidates, *dataset.splits][0])


def _find_test_split(dataset: Dataset, train_split: str, names: Sequence[str]) -> str | None:
    """Return the first of ``names`` that has tags and shares no image with ``train_split``."""
    train_indices = set(dataset.splits[train_split])
    for name in filter(dataset.splits.__contains__, names):
        if dataset.get_classes(name) and train_indices.isdisjoint(dataset.splits[name]):
            return name
    return None


def choose_run_splits(
    dataset: Dataset, train_split: str | None = None, test_split: str | None = None
) -> SplitSelection:
    """Resolve ``data.train_split`` and ``data.test_split``, and note what they leave out."""
    dataset = add_derived_splits(dataset, train_split, test_split)
    train_split = choose_train_split(dataset, train_split)
    if not (classes := set(dataset.get_classes(train_split))):
        raise WsodError(f"no image in split '{train_split}' of {dataset.source} has a tag")
    notes = dataset.notes + find_inseparable_classes(dataset, train_split)
    used_indices = set(dataset.splits[train_split])
    if test_split := test_split or _find_test_split(dataset, train_split, TEST_SPLITS):
        used_indices.update(dataset.get_split_indices(test_split))
        if unscored := classes.difference(dataset.get_classes(test_split)):
            notes.append(
                f"no image of split '{test_split}' is tagged {format_names(unscored, 9)}, "
                "so mAP does not cover every class"
            )
    for split, indices in dataset.splits.items():
        if unused_count := len(set(indices) - used_indices):
            notes.append(f"{unused_count} images of split '{split}' are not trained on or scored")
    return SplitSelection(replace(dataset, notes=notes), train_split, test_split)


def choose_sweep_splits(
    dataset: Dataset, train_split: str | None = None, validation_split: str | None = None
) -> SplitSelection:
    """Choose a training and a validation split, neither of which is ``test`` or a part of it."""
    dataset = add_derived_splits(dataset, train_split, validation_split)
    default = "train" if "train" in dataset.splits else None  # trainval would leave no val
    train_split = choose_train_split(dataset, train_split or default)
    if {train_split, validation_split} & {"test", "test-fit", "test-held"}:
        raise WsodError("a sweep never uses the test split: choose another, or leave it unset")
    candidates = [name for name in TEST_SPLITS if name != "test"]
    validation_split = validation_split or _find_test_split(dataset, train_split, candidates)
    if not validation_split:
        train_split, validation_split = f"{train_split}-fit", f"{train_split}-held"
        dataset = add_derived_splits(dataset, train_split, validation_split)
    return SplitSelection(dataset, train_split, dataset.validate_split(validation_split))


def choose_evaluation_split(
    dataset: Dataset,
    files: Sequence[ImageFile],
    provenance: TrainingProvenance,
    requested: str | None = None,
) -> tuple[Dataset, str]:
    """Return the data set with any derived splits, and the split to score a trained model on.

    By default this is the first split that has tags and is mostly unseen, in the order: the model's
    test split, ``TEST_SPLITS``, the others. If none is unseen, it is the first that has tags.
    """
    dataset = add_derived_splits(dataset, requested or provenance.test_split)
    if not provenance.fingerprints:  # find_seen_images then needs the training split itself
        dataset = add_derived_splits(dataset, provenance.train_split)
    if requested:
        return dataset, dataset.validate_split(requested)
    names = dict.fromkeys((provenance.test_split or "", *TEST_SPLITS, *dataset.splits))
    candidates = [name for name in names if name in dataset.splits and dataset.get_classes(name)]
    if not candidates:
        raise WsodError(f"no image of {dataset.source} has a tag or a box to score against")
    for split in candidates:
        seen_images = provenance.find_seen_images(dataset, files, split)
        if len(seen_images) < MAX_SEEN_FRACTION * len(dataset.splits[split]):
            return dataset, split
    return dataset, candidates[0]
