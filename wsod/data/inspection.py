"""The summary of a data set that ``wsod inspect`` prints."""

from collections.abc import Sequence
from typing import Any

from wsod.data.alignment import align_ground_truth
from wsod.data.dataset import Dataset, count_tags, format_names
from wsod.data.image_files import ImageFile, try_scan_image_files
from wsod.data.provenance import TrainingProvenance
from wsod.data.splits import choose_run_splits
from wsod.errors import WsodError


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return image counts by split and by tag, the notes that a run would give, and problems."""
    scan = try_scan_image_files(dataset.images)
    files = list(scan.files.values())
    if not scan.problems:
        dataset = align_ground_truth(dataset, files)
    try:
        dataset, train_split, _ = choose_run_splits(dataset)
        notes = [] if scan.problems else _describe_leakage(dataset, files, train_split)
    except WsodError as error:
        notes = [str(error)]
    splits = sorted(dataset.splits)
    return {
        "layout": dataset.layout,
        "images": len(dataset.images),
        "tags": dict(count_tags(dataset.images)),
        "splits": {split: len(dataset.splits[split]) for split in splits},
        "tags_by_split": {
            split: dict(count_tags(dataset.get_split_images(split))) for split in splits
        },
        "untagged": sum(not image.tags for image in dataset.images),
        "images_with_boxes": len(dataset.ground_truth),
        "notes": dataset.notes + notes,
        "problems": dataset.problems + scan.problems,
    }


def _describe_leakage(dataset: Dataset, files: Sequence[ImageFile], train_split: str) -> list[str]:
    """Return a note for each split outside ``train_split`` that has near-copies of its images."""
    provenance = TrainingProvenance(train_split=train_split)
    return [
        f"{len(names)} images of split '{split}' have a copy or near-copy in '{train_split}': "
        f"{format_names(names)}"
        for split, indices in dataset.splits.items()
        if set(indices).isdisjoint(dataset.splits[train_split])
        and (names := provenance.find_seen_images(dataset, files, split))
    ]
