"""Writers of one data set in every layout that wsod reads."""

import csv
import json
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml
from PIL import Image

from wsod.data.dataset import GroundTruth, ImageRecord
from wsod.data.layouts import read_dataset
from wsod.data.scenes import HEIGHT, WIDTH

CATEGORY_IDS = {"ball": 3, "crate": 17, "star": 40, "tree": 90}
YOLO_CLASSES = sorted(CATEGORY_IDS, reverse=True)


class Sample(NamedTuple):
    image: ImageRecord
    objects: GroundTruth
    split: str  # empty if the data set has no splits


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def write_image(path, gray_level=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), gray_level).save(path, "PNG")
    return path


def copy_image(image, directory):
    directory.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(image.url, directory))


def write_table(root, samples, dialect):
    rows = []
    for image, _, split in samples:
        row = {"image": copy_image(image, root / "photos").name}
        if split:
            row["split"] = split
        rows += {
            "list": [row | {"tags": ", ".join(image.tags)}],
            "rows": [row | {"label": tag} for tag in image.tags],
            "columns": [row | {name: int(name in image.tags) for name in CATEGORY_IDS}],
            "jsonl": [row | {"tags": image.tags}],
        }[dialect]
    if dialect == "jsonl":
        write_text(root / "metadata.jsonl", "\n".join(map(json.dumps, rows)))
        return
    name, delimiter = ("labels.tsv", "\t") if dialect == "rows" else ("tags.csv", ",")
    with (root / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)


def write_class_directories(root, samples):
    for image, _, split in samples:
        for tag in image.tags:
            copy_image(image, root / split / tag)


def write_voc_beside_images(root, samples):
    for image, _, split in samples:
        xml = image.url.replace("JPEGImages", "Annotations").replace(".jpg", ".xml")
        shutil.copy(xml, copy_image(image, root / split).parent)


def write_coco(root, samples):
    """The image ids are 5, 12, 19, ..., in the order of ``samples``."""
    categories = [{"id": key, "name": name} for name, key in CATEGORY_IDS.items()]
    files = {}
    for index, (image, objects, split) in enumerate(samples):
        content = files.setdefault(
            split, {"images": [], "annotations": [], "categories": categories}
        )
        image_id, file_name = 7 * index + 5, copy_image(image, root / f"{split}2017").name
        content["images"].append({"id": image_id, "file_name": file_name})
        for label, (x1, y1, x2, y2) in zip(objects.labels, objects.boxes.tolist(), strict=True):
            bbox = [x1, y1, x2 - x1, y2 - y1]
            content["annotations"].append(
                {"image_id": image_id, "category_id": CATEGORY_IDS[label], "bbox": bbox}
            )
    for split, content in files.items():
        write_text(root / "annotations" / f"instances_{split}2017.json", json.dumps(content))


def write_yolo(root, samples, label_directory="../labels"):
    """Each image's first object is a polygon, and the others are boxes."""
    config = {"names": YOLO_CLASSES}
    for image, objects, split in samples:
        split = split or "train"
        config[split] = f"../{split}/images"
        file, lines = copy_image(image, root / split / "images"), []
        boxes = objects.boxes / (WIDTH, HEIGHT, WIDTH, HEIGHT)
        for label, (x1, y1, x2, y2) in zip(objects.labels, boxes, strict=True):
            box = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
            values = box if lines else [x1, y1, x2, y1, x2, y2]
            lines.append(" ".join(map(str, [YOLO_CLASSES.index(label), *values])))
        write_text(file.parent / label_directory / f"{file.stem}.txt", "\r\n".join(lines))
    write_text(root / "data.yaml", yaml.safe_dump(config))


LAYOUT_WRITERS = {
    "folders": write_class_directories,
    "voc": write_voc_beside_images,
    "coco": write_coco,
    "yolo": write_yolo,
} | {name: partial(write_table, dialect=name) for name in ("list", "rows", "columns", "jsonl")}


def load_samples(scenes, has_splits=True):
    source, samples = read_dataset(scenes), []
    for index, image in enumerate(source.images):
        split = "test" if index in source.get_split_indices("test") else "train"
        samples.append(Sample(image, source.ground_truth[image.name], split if has_splits else ""))
    return samples


def write_layout(scenes, root, layout, has_splits=True):
    """Write the generated ``scenes`` to ``root`` in one of ``LAYOUT_WRITERS``, and return it."""
    LAYOUT_WRITERS[layout](root, load_samples(scenes, has_splits))
    return root


def read_tags_and_splits(data):
    """Map each image's base name to its tags and split. ``trainval`` is reported as ``train``."""
    dataset = read_dataset(data)
    return {
        Path(dataset.images[index].name).name: (
            dataset.images[index].tags,
            split.removesuffix("val"),
        )
        for split, indices in dataset.splits.items()
        for index in indices
    }
