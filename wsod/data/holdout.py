"""The hold-out split, for data that comes with no test split."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from wsod.data.dataset import ImageRecord, count_tags, normalize_name
from wsod.data.duplicates import DUPLICATE_SIMILARITY, label_duplicate_groups
from wsod.data.image_files import try_scan_image_files

HOLDOUT_FRACTION = 0.2
# The first value joins bursts and video frames. The stricter ones apply only if it chains so many
# images together that no hold-out of a usable size exists, as it may with a fixed camera.
GROUP_SIMILARITIES = (0.8, DUPLICATE_SIMILARITY, 0.99)


def create_holdout_split(images: Sequence[ImageRecord]) -> dict[str, list[int]]:
    """Divide the indices of ``images`` into ``train`` and, if possible, a fifth as ``test``.

    The result depends only on file names, tags and content. Near-duplicates stay on one side.
    Every class stays in ``train``, and is also in ``test`` if its images allow that.
    """
    test_indices: set[int] = set()
    if target_count := int(HOLDOUT_FRACTION * len(images)):
        files, problems = try_scan_image_files(images)
        fingerprints = [file.fingerprint for file in files.values()]
        for min_similarity in GROUP_SIMILARITIES:
            # An invalid file makes the data set unusable, which the caller's own scan reports.
            labels = (
                range(len(images))
                if problems
                else label_duplicate_groups(fingerprints, min_similarity)
            )
            groups = defaultdict(list)
            for index, label in enumerate(labels):
                groups[label].append(index)
            test_indices = _select_test_indices(images, groups.values(), target_count)
            if target_count / 2 <= len(test_indices) <= len(images) / 2:
                break
    splits = {"train": [index for index in range(len(images)) if index not in test_indices]}
    if test_indices:
        splits["test"] = sorted(test_indices)
    return splits


def _select_test_indices(
    images: Sequence[ImageRecord], groups: Iterable[list[int]], target_count: int
) -> set[int]:
    """Hold out whole groups up to ``target_count`` images, then one for each missing class."""
    train_counts = count_tags(images)
    test_indices: set[int] = set()
    test_classes: set[str] = set()

    def hash_stem(group: list[int]) -> bytes:
        stem = normalize_name(PurePosixPath(images[group[0]].name).stem)
        return hashlib.sha256(stem.encode(errors="surrogatepass")).digest()

    def get_scorable_classes(group: list[int]) -> set[str]:
        members = (images[index] for index in group)
        return {tag for image in members for tag in image.tags if tag not in image.difficult}

    def try_hold_out(group: list[int]) -> None:
        counts = count_tags(images[index] for index in group)
        if all(count < train_counts[tag] for tag, count in counts.items()):
            train_counts.subtract(counts)
            test_indices.update(group)
            test_classes.update(get_scorable_classes(group))

    shuffled_groups = sorted(groups, key=hash_stem)
    for group in shuffled_groups:
        if len(test_indices) + len(group) <= target_count:
            try_hold_out(group)
    for group in sorted(shuffled_groups, key=len):
        if get_scorable_classes(group) - test_classes:
            try_hold_out(group)
    return test_indices
