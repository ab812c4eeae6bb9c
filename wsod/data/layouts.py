"""Detection of the layout of ``DATA``, and dispatch to its reader."""

import glob
import re

from upath import UPath

from wsod.data.cards import CARDS, download_dataset
from wsod.data.dataset import Dataset, ImageRecord, format_names
from wsod.data.images import IMAGE_SUFFIXES
from wsod.data.listing import filter_by_suffix, replace_surrogates
from wsod.data.mixes import read_mix
from wsod.data.readers.class_directories import find_class_directories, read_class_directories
from wsod.data.readers.coco import read_coco
from wsod.data.readers.path_resolver import (
    TABLE_SUFFIXES,
    YAML_SUFFIXES,
    ImagePathResolver,
    remove_suffix,
)
from wsod.data.readers.table import read_table
from wsod.data.readers.voc import read_voc
from wsod.data.readers.yolo import read_yolo
from wsod.errors import WsodError, raise_input_errors
from wsod.progress import log_notice
from wsod.storage import Location, read_bytes, read_yaml, resolve_path

MAX_COCO_FILE_COUNT = 100  # more JSON files than this are per-image files of another format


def read_dataset(data: Location, strict: bool = True) -> Dataset:
    """Read a directory, a file that describes one, or the bundled card of that name.

    With ``strict=False``, problems are returned in ``Dataset.problems`` and not raised.
    """
    path = _resolve_data_path(data)
    dataset = _read_directory(path) if path.is_dir() else _read_file(path)
    if strict:
        raise_input_errors(dataset.problems)
    return dataset


def read_untagged_dataset(images: Location) -> Dataset:
    """Read an annotated data set with its splits and ground truth, or else just list the images.

    Class directories, tables not named ``tags`` and unedited wsod output are not annotations here.
    """
    path = resolve_path(images)
    if path.is_dir():
        resolver = ImagePathResolver(path)
        if dataset := _read_annotations(resolver, resolver.list_user_files()):
            raise_input_errors(dataset.problems)
            return dataset
    elif str(images) in CARDS or (path.exists() and path.suffix.lower() not in IMAGE_SUFFIXES):
        return read_dataset(images)
    records = list_images(images)
    splits = {"all": list(range(len(records)))}
    return Dataset(replace_surrogates(str(path)), "photos", records, splits)


def list_images(images: Location) -> list[ImageRecord]:
    """List the images of a file, a directory or a glob, and log a note on what is skipped.

    A path that exists is never interpreted as a glob.
    """
    path = resolve_path(images)
    if path.is_file():
        return [ImageRecord(replace_surrogates(path.name), str(path), ())]
    directory = next((parent for parent in (path, *path.parents) if parent.is_dir()), path.parent)
    pattern = "/".join(path.parts[len(directory.parts) :]) or "**"
    if not glob.has_magic(pattern):
        raise WsodError(f"{images} does not exist, or is not a regular file")
    resolver = ImagePathResolver(directory, pattern)
    for note in resolver.notes:
        log_notice(f"note: {replace_surrogates(note)}")
    if not resolver.images:
        raise WsodError(f"there are no images in {images}")
    return [ImageRecord(name, resolver.urls[name], ()) for name in resolver.images]


def _resolve_data_path(data: Location) -> UPath:
    path = resolve_path(data)
    if path.is_dir() or path.is_file():
        return path
    if str(data) not in CARDS:
        raise WsodError(
            f"{data} does not exist as a file or directory, and is not a card ({', '.join(CARDS)})"
        )
    return UPath(CARDS[str(data)])


def _read_directory(directory: UPath) -> Dataset:
    """Unedited wsod output is read only if nothing else describes the directory."""
    resolver = ImagePathResolver(directory)
    user_files, (generated, _, predictions) = resolver.list_user_files(), resolver.provenance
    if dataset := (
        _read_annotations(resolver, user_files)
        or _infer_tags(resolver, user_files)
        or _read_annotations(resolver, sorted(resolver.urls.keys() - predictions))
    ):
        return dataset
    lines = [
        f"{directory} {'holds no data set' if any(directory.iterdir()) else 'is empty'}: expected "
        "images with a tags.csv (columns image,tags), a directory for each class, or VOC, COCO or "
        "YOLO annotations",
        *resolver.notes,
    ]
    if generated:
        lines.append(f"wsod's own output is not read as labels: {format_names(generated)}")
    raise WsodError("\n  ".join(lines))


def _read_annotations(resolver: ImagePathResolver, files: list[str]) -> Dataset | None:
    """Read the first of a ``tags`` table, YOLO, VOC and COCO that ``files`` contains."""
    top_level = [name for name in files if "/" not in name]
    tables = filter_by_suffix(top_level, *TABLE_SUFFIXES)
    if tables := [name for name in tables if remove_suffix(name).lower() == "tags"]:
        return read_table(_select_file(resolver, tables, "tags.csv"), resolver)
    configs = filter_by_suffix(top_level, *YAML_SUFFIXES)
    if configs := _filter_by_content(resolver, configs, rb"\bnames\W?\s*:"):
        return read_yolo(_select_file(resolver, configs, "data.yaml"), resolver, files)
    xml_files = filter_by_suffix(files, ".xml")
    image_stems = set(map(remove_suffix, resolver.images))
    if any(
        name.lower().startswith("annotations/") or remove_suffix(name) in image_stems
        for name in xml_files
    ):
        return read_voc(xml_files, resolver)
    if coco_files := _find_coco_files(resolver, files):
        return read_coco(coco_files, resolver)
    for name in ("classes.txt", "labels/classes.txt"):
        if name in files:
            return read_yolo(resolver.directory / name, resolver, files)
    return None


def _infer_tags(resolver: ImagePathResolver, files: list[str]) -> Dataset | None:
    """Read tags from the directory's only table, or else from class directories."""
    tables = [
        name
        for name in filter_by_suffix(files, *TABLE_SUFFIXES)
        if "/" not in name and not name.endswith("review.csv")
    ]
    directories = find_class_directories(resolver.images)
    if len({directory.tag for directory in directories.values()} - {"images"}) > 1:
        # Beside class directories, a table that names no image file is unrelated.
        tables = _filter_by_content(resolver, tables, rb"(?i)\.(jpe?g|png|webp|tiff?|bmp)\b")
        if not tables:
            return read_class_directories(resolver, directories)
    return read_table(_select_file(resolver, tables), resolver) if tables else None


def _filter_by_content(resolver: ImagePathResolver, names: list[str], pattern: bytes) -> list[str]:
    return [name for name in names if re.search(pattern, read_bytes(resolver.urls[name]))]


def _select_file(resolver: ImagePathResolver, names: list[str], preferred: str = "") -> UPath:
    names = [name for name in names if name.lower() == preferred] or names
    if len(names) > 1:
        raise WsodError(
            f"{resolver.directory} has {' and '.join(names)}: give the one to read as DATA"
        )
    return UPath(resolver.urls[names[0]])


def _find_coco_files(resolver: ImagePathResolver, files: list[str]) -> list[str]:
    names = [name for name in filter_by_suffix(files, ".json") if name.count("/") < 2]
    coco_files = [name for name in names if "instances_" in name]
    if not coco_files and len(names) <= MAX_COCO_FILE_COUNT:
        coco_files = _filter_by_content(resolver, names, rb'(?s)\A(?=.*?"images").*?"categories"')
    # An edited export never joins or overrides COCO files that the user created.
    return [name for name in coco_files if name not in resolver.provenance.edited] or coco_files


def _read_file(file: UPath) -> Dataset:
    directory, suffix = file.parent, file.suffix.lower()
    if suffix in YAML_SUFFIXES:
        content = read_yaml(file)
        if "names" not in content:
            if "parts" in content:
                return read_mix(file, content, read_dataset)
            return _read_directory(download_dataset(file))
        if (root := content.get("path")) and (directory / str(root)).is_dir():
            directory = resolve_path(directory / str(root))
        resolver = ImagePathResolver(directory)
        is_export = file.name in resolver.provenance.generated
        return read_yolo(
            file, resolver, [*resolver.urls] if is_export else resolver.list_user_files()
        )
    if suffix in IMAGE_SUFFIXES:
        raise WsodError(f"{file} is a single image: give a directory of images with their tags")
    if suffix != ".json":
        return read_table(file, ImagePathResolver(directory))
    if directory.name.lower() == "annotations":
        directory = directory.parent
    resolver = ImagePathResolver(directory)
    name = replace_surrogates(file.relative_to(directory).as_posix())
    resolver.urls[name] = str(file)  # a hidden file is not in the listing
    if name in resolver.provenance.predictions:
        raise WsodError(
            f"{file} holds wsod's own detections, which are not labels: remove the score of each "
            "box that you have checked"
        )
    return read_coco([name], resolver)
