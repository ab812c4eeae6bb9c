"""YOLO: a YAML file that names the classes and splits, and one text file per image."""

import posixpath
from typing import Any

from upath import UPath

from wsod.data.assembly import Annotation, DatasetBuilder
from wsod.data.dataset import UNIT_SIZE, Dataset, infer_split, normalize_name
from wsod.data.listing import filter_by_suffix, format_note
from wsod.data.readers.path_resolver import ImagePathResolver, remove_suffix
from wsod.data.readers.provenance import MARKER_PATTERN
from wsod.errors import WsodError
from wsod.storage import map_concurrently, read_bytes, read_text, read_yaml


def get_label_path(image_name: str) -> str:
    """Apply YOLO's rule: the last directory named ``images`` becomes ``labels``."""
    before, separator, after = f"/{remove_suffix(image_name)}.txt".rpartition("/images/")
    return f"{before}/labels/{after}"[1:] if separator else after[1:]


def read_yolo(file: UPath, resolver: ImagePathResolver, files: list[str]) -> Dataset:
    """``file`` is the YAML file or a ``classes.txt``. Label files are looked up in ``files``."""
    builder = DatasetBuilder(resolver.urls)
    if file.suffix.lower() == ".txt":
        config: dict[str, Any] = {"names": read_text(file).strip().splitlines()}
    else:
        config = read_yaml(file, typed=False)  # a class may be named no, or 010
    class_ids = _parse_class_names(config.get("names"), file)
    builder.class_lists.append(class_ids)
    for split in ("train", "val", "valid", "test"):
        if (value := config.get(split)) not in (None, "", "null"):
            for entry in value if isinstance(value, list) else [value]:
                with builder.collect_problem(file):
                    builder.splits[split] += _list_split_images(
                        str(entry), resolver, builder.problems
                    )
    if not builder.splits:
        for name in resolver.images:
            builder.splits[infer_split(name) or "train"].append(name)
    names = sorted(set().union(*builder.splits.values()))
    builder.discard_single_split()

    text_files = {normalize_name(name): name for name in filter_by_suffix(files, ".txt")}
    generated, edited, _ = resolver.provenance
    if MARKER_PATTERN.search(read_bytes(file)):  # label files cannot carry the marker
        generated.update(set(text_files.values()) - edited)
    label_files = {}

    def read_annotation(name: str) -> None:
        stem, annotations = remove_suffix(name), []
        candidates = map(
            normalize_name, (get_label_path(name), f"{stem}.txt", f"labels/{stem}.txt")
        )
        if label_file := next(filter(None, map(text_files.get, candidates)), None):
            label_files[name], url = label_file, resolver.urls[label_file]
            with builder.collect_problem(url):
                for line_number, line in enumerate(read_text(url).splitlines(), 1):
                    if line.strip():
                        with builder.collect_problem(f"{url}, line {line_number}"):
                            annotations.append(_parse_line(line, class_ids))
        builder.add_objects(name, annotations, UNIT_SIZE, label_file in generated)

    map_concurrently(read_annotation, names, resolver.directory)
    if names and not label_files:
        builder.problems.append(
            f"no image of {file} has a label file, such as {get_label_path(names[0])} "
            "(wsod's unedited output is read only through its own data.yaml)"
        )
    notes = format_note(names - label_files.keys(), "images have no label file, so are negatives")
    reason = f"are in no split of {file.name}"
    notes += resolver.describe_unused(names, reason, label_files.values())
    return builder.build_dataset(file, "YOLO", notes)


def _parse_class_names(names: Any, file: UPath) -> dict[int, str]:
    try:
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        class_ids = {int(class_id): name.strip() for class_id, name in pairs}
    except ValueError, TypeError, AttributeError:
        class_ids = {}
    if isinstance(names, str) or not class_ids or not all(class_ids.values()):
        raise WsodError(f"{file}: names must be a list of classes, or map numbers to them")
    return class_ids


def _list_path_tails(path: str) -> list[str]:
    """Drop ever more leading components: a path may be another machine's, or start with ``..``."""
    parts = posixpath.normpath(path.strip().replace("\\", "/")).split("/")
    parts = [part for part in parts if part not in ("", ".", "..")]
    return ["/".join(parts[start:]) for start in range(len(parts))] or [""]


def _list_split_images(entry: str, resolver: ImagePathResolver, problems: list[str]) -> list[str]:
    """Return the images in the directory ``entry``, or those that the text file ``entry`` lists."""
    for tail in _list_path_tails(entry):
        if tail.endswith(".txt") and (url := resolver.urls.get(tail)):
            names, images = [], set(resolver.images)
            for line_number, line in enumerate(read_text(url).splitlines(), 1):
                if name := next(filter(images.__contains__, _list_path_tails(line)), None):
                    names.append(name)
                elif line.strip():
                    problems.append(f"{url}, line {line_number}: the image '{line}' is missing")
            return names
        # A missing val/images must not fall back to images/, which holds every split.
        if tail == "images" and infer_split(entry.replace("\\", "/") + "/"):
            break
        prefix = f"{tail.lower()}/".lstrip("/")
        if names := [name for name in resolver.images if name.lower().startswith(prefix)]:
            return names
    raise WsodError(f"there are no images in '{entry}' below {resolver.directory}")


def _parse_line(line: str, class_ids: dict[int, str]) -> Annotation:
    """Parse a class id, then a box's center, size and optional score, or else a polygon."""
    try:
        class_id, *values = map(float, line.split())
    except ValueError as error:
        raise WsodError("it must be numbers between spaces, with decimal points") from error
    if class_id not in class_ids:
        raise WsodError(f"class {class_id:g} has no name")
    if len(values) in (4, 5):
        x, y, width, height = values[:4]
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) > 5 and len(values) % 2 == 0:
        xs, ys = values[::2], values[1::2]
        box = [min(xs), min(ys), max(xs), max(ys)]
    else:
        raise WsodError(f"{len(values)} numbers are neither a box nor a polygon")
    if not all(-0.5 < value < 1.5 for value in values):
        raise WsodError("its coordinates must be fractions of the image, from 0 to 1")
    return Annotation(class_ids[int(class_id)], box)
