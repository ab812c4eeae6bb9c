"""PASCAL VOC: one XML file per image, beside it or in ``Annotations``, and optional splits."""

import unicodedata
from collections import defaultdict
from dataclasses import replace
from itertools import count
from xml.etree.ElementTree import Element, ParseError, fromstring

from wsod.data.assembly import Annotation, DatasetBuilder, parse_number
from wsod.data.dataset import Dataset, format_names, infer_split
from wsod.data.images import IMAGE_SUFFIXES
from wsod.data.listing import filter_by_suffix
from wsod.data.readers.path_resolver import ImagePathResolver, remove_suffix
from wsod.errors import WsodError
from wsod.storage import map_concurrently, read_bytes, read_text


def read_voc(xml_files: list[str], resolver: ImagePathResolver) -> Dataset:
    directory, urls = resolver.directory, resolver.urls
    builder = DatasetBuilder(urls)
    image_files = _group_by_id(resolver.images)
    if annotation_files := _group_by_id(xml_files, "annotations/"):
        for prefix in ("images/", "jpegimages/"):
            image_files = _group_by_id(resolver.images, prefix) or image_files
    else:
        annotation_files = _group_by_id(xml_files)
    listed_splits = _read_splits(urls)
    splits_by_id = listed_splits or {key: [infer_split(key) or "train"] for key in annotation_files}
    mask_files, masks = _group_by_id(filter_by_suffix(urls, ".png"), "segmentationobject/"), {}
    generated = resolver.provenance.generated

    def read_annotation(image_id: str) -> None:
        xml_file = annotation_files.get(image_id, [f"Annotations/{image_id}.xml"])[0]
        url = urls.get(xml_file, f"{directory}/{xml_file}")
        with builder.collect_problem(url):
            if xml_file not in urls:
                raise WsodError(f"{url} is missing")
            if len(names := image_files.get(image_id, [])) != 1:
                cause = f"is ambiguous: {format_names(names)}" if names else "is missing"
                raise WsodError(f"its image {cause}")
            [name], root = names, _parse_xml(read_bytes(url))
            sides = _get_text(root, "size/width"), _get_text(root, "size/height")
            width, height = (int(side) if side.isdecimal() else 0 for side in sides)
            annotations = list(map(_parse_object, root.findall("object"), count(1)))
            builder.add_objects(name, annotations, (width, height), xml_file in generated)
            for split in splits_by_id[image_id]:
                builder.splits[split].append(name)
            if image_id in mask_files:
                masks[name] = urls[mask_files[image_id][0]]

    map_concurrently(read_annotation, splits_by_id, directory)
    builder.splits = dict(sorted(builder.splits.items()))  # threads add them in any order
    if not listed_splits:
        builder.discard_single_split()
    reason = "are in no split" if listed_splits else "have no annotation file"
    unused = {name for key in image_files.keys() - splits_by_id for name in image_files[key]}
    notes = resolver.describe_unused(set(resolver.images) - unused, reason, xml_files)
    return replace(builder.build_dataset(directory, "VOC", notes), masks=masks)


def _group_by_id(names: list[str], prefix: str = "") -> dict[str, list[str]]:
    """Group the files below ``prefix``, in any case, by their path there without the suffix."""
    groups = defaultdict(list)
    for name in names:
        if name.lower().startswith(prefix):
            groups[_parse_image_id(remove_suffix(name[len(prefix) :]))].append(name)
    return groups


def _read_splits(urls: dict[str, str]) -> dict[str, list[str]]:
    """Map each image id to the splits that list it."""
    files = _group_by_id(filter_by_suffix(urls, ".txt"), "imagesets/main/")
    splits = defaultdict(list)
    for split, names in files.items():
        if not any(split.endswith(f"_{other}") for other in files):  # such as cat_train.txt
            for line in filter(None, map(str.strip, read_text(urls[names[0]]).splitlines())):
                stem = remove_suffix(line) if line.lower().endswith(IMAGE_SUFFIXES) else line
                splits[_parse_image_id(stem)].append(split)
    return splits


def _parse_image_id(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\\", "/"))


def _parse_xml(content: bytes) -> Element:
    """Return the root of a VOC annotation, with namespaces removed."""
    if b"<!ENTITY" in content.replace(b"\0", b""):  # UTF-16 pads ASCII with NUL bytes
        raise WsodError("it declares XML entities, which are not accepted")
    try:
        root = fromstring(content.lstrip())
    except (ParseError, ValueError, LookupError) as error:
        raise WsodError(f"it is not valid XML: {error}") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag != "annotation":
        raise WsodError(f"it is not a VOC annotation: its root is <{root.tag}>")
    return root


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _parse_object(element: Element, number: int) -> Annotation:
    """Convert inclusive 1-based pixels to pixel edges. Equal ends give a box of no area."""
    if not (label := _get_text(element, "name")):
        raise WsodError(f"object {number} has no name")
    box = []
    if (bndbox := element.find("bndbox")) is not None:
        (x1, x2), (y1, y2) = (
            sorted(parse_number(_get_text(bndbox, tag), f"<{tag}>") for tag in tags)
            for tags in (("xmin", "xmax"), ("ymin", "ymax"))
        )
        box = [x1 - (x1 < x2), y1 - (y1 < y2), x2, y2]
    return Annotation(label, box, _get_text(element, "difficult").lower() in ("1", "1.0", "true"))
