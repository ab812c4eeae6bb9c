"""One directory for each class, optionally inside one directory for each split."""

from collections import Counter
from posixpath import basename
from typing import NamedTuple

from wsod.data.assembly import Annotation, DatasetBuilder
from wsod.data.dataset import SPLIT_NAMES, Dataset, infer_split, normalize_name
from wsod.data.readers.path_resolver import ImagePathResolver
from wsod.storage import compute_hash, read_bytes


class ClassDirectory(NamedTuple):
    split: str  # empty if the data set has no split directories
    tag: str


def _find_split_directories(paths: list[list[str]]) -> set[str]:
    """``train`` is a class if no other split is beside it and it has no class subdirectories."""
    top_level = {path[0] for path in paths if path}
    candidates = {name for name in top_level if normalize_name(name) in SPLIT_NAMES}
    splits = {infer_split(f"{name}/") for name in top_level} - {None}
    children = {path[1] for path in paths if path[1:] and path[0] in candidates}
    return candidates if len(splits) > 1 or len(children) > 1 or candidates == top_level else set()


def find_class_directories(images: list[str]) -> dict[str, ClassDirectory]:
    """Map the name of each image that is in a class directory to that directory."""
    paths = [name.split("/")[:-1] for name in images]
    split_directories, directories = _find_split_directories(paths), {}
    for name, path in zip(images, paths, strict=True):
        split = normalize_name(path.pop(0)) if path and path[0] in split_directories else ""
        if path:
            directories[name] = ClassDirectory(split=split, tag=path[0])
    return directories


def read_class_directories(
    resolver: ImagePathResolver, directories: dict[str, ClassDirectory]
) -> Dataset:
    """Files of one split with the same name and content are one image with all their tags."""
    has_splits = any(directory.split for directory in directories.values())
    used = [name for name in directories if directories[name].split or not has_splits]
    base_name_counts = Counter(map(basename, used))
    builder = DatasetBuilder(resolver.urls)
    first_copies: dict[str, str] = {}
    for name in used:
        split, tag = directories[name]
        content = read_bytes(resolver.urls[name]) if base_name_counts[basename(name)] > 1 else b""
        first_copy = first_copies.setdefault(compute_hash(split, basename(name), content), name)
        builder.annotations[first_copy] += [] if tag.startswith("_") else [Annotation(tag)]
        if split:
            builder.splits[split].append(first_copy)
    notes = resolver.describe_unused(used, "are in no class directory")
    return builder.build_dataset(resolver.directory, "folders", notes)
