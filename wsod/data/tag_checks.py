"""Checks for classes that the tags of a training split cannot teach."""

from collections import defaultdict

from wsod.data.dataset import Dataset, format_names

MIN_IMAGES_PER_CLASS = 5


def find_inseparable_classes(dataset: Dataset, split: str) -> list[str]:
    """Return a note for each class that lacks positive or negative images in ``split``."""
    images, indices_by_tag = dataset.get_split_images(split), defaultdict(list)
    for index, image in enumerate(images):
        for tag in image.tags:
            indices_by_tag[tag].append(index)
    tags_by_indices = defaultdict(list)
    for tag, indices in sorted(indices_by_tag.items()):
        tags_by_indices[tuple(indices)].append(tag)

    notes, rare_tags = [], []
    for shared_indices, tags in tags_by_indices.items():
        quoted = " and ".join(f"'{tag}'" for tag in tags)
        if len(shared_indices) == len(images):
            notes.append(
                f"every training image is tagged {quoted}, so there are no negative examples to "
                "learn from: add some images without that tag"
            )
        if len(shared_indices) < MIN_IMAGES_PER_CLASS:
            rare_tags += tags
        elif len(tags) > 1:
            notes.append(
                f"{quoted} are always tagged together, so they cannot be separated: add images "
                "that have only one of them"
            )
    if rare_tags:
        notes.append(
            f"fewer than {MIN_IMAGES_PER_CLASS} training images are tagged "
            f"{format_names(rare_tags, 9)}: add more"
        )
    if absent := dataset.get_classes() - indices_by_tag.keys():
        notes.append(
            f"no training image is tagged {format_names(absent, 9)}: move some into '{split}'"
        )
    return notes
