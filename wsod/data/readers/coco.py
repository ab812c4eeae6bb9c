"""COCO files: one for the whole data set, or one for each split."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from wsod.data.assembly import Annotation, ClassIds, DatasetBuilder, parse_number
from wsod.data.dataset import TRAINING_SPLITS, Dataset, infer_split
from wsod.data.readers.path_resolver import ImagePathResolver, remove_suffix
from wsod.errors import WsodError
from wsod.storage import read_text

type JsonObject = dict[str, Any]


def read_coco(file_names: list[str], resolver: ImagePathResolver) -> Dataset:
    """A crowd counts as a difficult object. Annotations need no ``bbox``."""
    builder, coco_images = DatasetBuilder(resolver.urls), {}
    # The training file comes first, so that its category ids take precedence.
    for file_name in sorted(file_names, key=lambda name: infer_split(name) not in TRAINING_SPLITS):
        url, (parent, _, base_name) = resolver.urls[file_name], file_name.rpartition("/")
        stem = re.sub("^(instances|annotations)_", "", remove_suffix(base_name))
        prefixes = [f"{parent}/".lstrip("/"), f"{stem}/", f"images/{stem}/", "images/", ""]
        with builder.collect_problem(url):
            categories, entries, records = _parse_file(url)
            builder.class_lists.append(categories)
            for image_id, entry in entries.items():
                with builder.collect_problem(f"{url}, image {image_id!r}"):
                    objects = records.pop(image_id, [])
                    name = resolver.find_image(str(entry.get("file_name", "")), prefixes)
                    width, height = (
                        int(parse_number(entry.get(side) or 0, side))
                        for side in ("width", "height")
                    )
                    # In an edited export, an image whose boxes all keep a score is uncorrected.
                    is_generated = file_name in resolver.provenance.generated or (
                        file_name in resolver.provenance.edited
                        and {"score" in record for record in objects} == {True}
                    )
                    annotations = [_parse_annotation(record, categories) for record in objects]
                    builder.add_objects(name, annotations, (width, height), is_generated)
                    builder.splits[infer_split(file_name) or stem].append(name)
                    coco_images[name] = image_id, entry["file_name"]
            builder.problems += [f"{url}: no image has the id {key!r}" for key in records]

    builder.discard_single_split()
    notes = resolver.describe_unused(coco_images, "are in no COCO file", file_names)
    source = url if len(file_names) == 1 else resolver.directory
    return replace(builder.build_dataset(source, "COCO", notes), coco_images=coco_images)


def _drop_segmentation(record: JsonObject) -> JsonObject:
    record.pop("segmentation", None)  # polygons would take most of the memory
    return record


def _parse_file(url: str) -> tuple[ClassIds, dict[Any, JsonObject], dict[Any, list[JsonObject]]]:
    """Return the category names, the image entries, and each image's annotations, all by id."""
    try:
        content = json.loads(read_text(url), object_hook=_drop_segmentation)
        entries = {entry["id"]: entry for entry in content["images"]}
        categories = {
            category["id"]: "" if category["name"] is None else str(category["name"]).strip()
            for category in content["categories"]
        }
        annotations = defaultdict(list)
        for annotation in content.get("annotations") or ():
            annotations[annotation["image_id"]].append(annotation)
    except json.JSONDecodeError as error:
        raise WsodError(f"{url}, line {error.lineno} is not valid JSON: {error.msg}") from error
    except (KeyError, TypeError) as error:
        raise WsodError(
            f"{url} is not a COCO file: it needs images with an id, categories with an id and a "
            f"name, and annotations with an image_id ({error!r})"
        ) from error
    if len(entries) < len(content["images"]):
        raise WsodError(f"{url}: two images have the same id")
    return categories, entries, annotations


def _parse_annotation(record: JsonObject, categories: ClassIds) -> Annotation:
    category_id = record.get("category_id")
    if not isinstance(category_id, Hashable) or not (label := categories.get(category_id)):
        raise WsodError(f"the category {category_id!r} has no name")
    match record.get("bbox") or None:
        case None:
            box = []
        case [_, _, _, _] as bbox:
            x, y, width, height = (parse_number(value, "a bbox value") for value in bbox)
            box = [x, y, x + width, y + height]
        case bbox:
            raise WsodError(f"the bbox {bbox!r} is not four numbers")
    return Annotation(label, box, is_difficult=record.get("iscrowd") in (1, "1"))
