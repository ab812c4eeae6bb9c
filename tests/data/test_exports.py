import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import supervision as sv
import yaml
from PIL import Image
from pycocotools.coco import COCO
from upath import UPath

from wsod import WsodError
from wsod.data.dataset import Dataset, GroundTruth, ImageRecord
from wsod.data.exports import LabelExport
from wsod.data.writers import GENERATOR_MARKER, format_csv, format_detections
from wsod.storage.outputs import claim_outputs
from wsod.structures.detections import Detections

SIZE = 200, 100
BOX = [20.0, 10.0, 120.0, 60.0]


def create_dataset(tags, root="/data", layout="table", **fields):
    images = [ImageRecord(name, f"{root}/{name}", (tag,)) for name, tag in tags.items()]
    return Dataset(str(root), layout, images, {"train": list(range(len(images)))}, **fields)


def create_detections(classes, names, boxes=None):
    boxes = np.array([BOX] * len(names) if boxes is None else boxes, np.float32).reshape(-1, 4)
    class_ids = np.array([classes.index(name) for name in names], int)
    return Detections(boxes, np.full(len(names), 0.5, np.float32), class_ids, classes, SIZE)


def export_labels(dataset, out, format, detections=None):
    """By default, each image has one box of its tag."""
    classes = dataset.get_classes("train")
    detections = detections or [create_detections(classes, image.tags) for image in dataset.images]
    export = LabelExport(dataset, UPath(out), format)
    with claim_outputs(export.directory, export.patterns, command="label") as outputs:
        review_csv = format_csv([{"image": i.name, "tag": i.tags[0]} for i in dataset.images])
        export.write_labels(outputs, detections, review_csv)


def read_class_names(directory):
    return yaml.safe_load((directory / "data.yaml").read_text())["names"]


def test_the_three_formats_hold_the_same_boxes(tmp_path):
    ids, classes = {17: "crate", 3: "ball", 40: "star"}, ["ball", "crate", "star"]
    tags = {f"{index}.jpg": name for index, name in enumerate(classes)}
    listed = {name: (7 * index + 5, name) for index, name in enumerate(tags)}
    dataset = create_dataset(tags, layout="COCO", class_ids=ids, coco_images=listed)
    generator, detections = np.random.default_rng(0), []
    for name, tag in tags.items():
        Image.new("RGB", SIZE).save(tmp_path / name)
        boxes = generator.uniform([0, 0, 101, 51], [99, 49, 200, 100], (8, 4))
        detections.append(create_detections(classes, [tag] * 8, boxes))
    for format in ("coco", "voc", "yolo"):
        export_labels(dataset, out := tmp_path / "out", format, detections)

    coco = COCO(out / "annotations.json")
    assert {key: category["name"] for key, category in coco.cats.items()} == ids
    assert coco.imgs[5] == {"id": 5, "file_name": "0.jpg", "width": 200, "height": 100}
    assert list(coco.anns) == list(range(1, 25))
    images = str(tmp_path)
    for parsed in (
        sv.DetectionDataset.from_coco(images, f"{out}/annotations.json"),
        sv.DetectionDataset.from_pascal_voc(images, f"{out}/Annotations"),
        sv.DetectionDataset.from_yolo(images, f"{out}/labels", f"{out}/data.yaml"),
    ):
        for name, expected in zip(tags, detections, strict=True):
            actual = parsed.annotations[f"{images}/{name}"]
            assert np.abs(actual.xyxy - expected.boxes).max() <= 1.01
            assert [parsed.classes[i] for i in actual.class_id] == expected.labels
    for name in ("annotations.json", "Annotations/0.xml", "data.yaml"):
        assert GENERATOR_MARKER in (out / name).read_text()


def test_predictions_are_numbered_from_1():
    classes = ["cat", "dog"]
    images = {"a.jpg": create_detections(classes, []), "b.jpg": create_detections(classes, ["dog"])}
    content = json.loads(format_detections(classes, images.items()))
    assert content["categories"] == [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    assert content["annotations"] == [
        {"id": 1, "image_id": 2, "category_id": 2, "bbox": [20, 10, 100, 50]}
        | {"area": 5000, "score": 0.5, "iscrowd": 0}
    ]


def test_repeated_coco_image_ids_are_renumbered(tmp_path):
    listed = {"train/a.jpg": (9, "a.jpg"), "val/a.jpg": (9, "a.jpg")}
    export_labels(
        create_dataset(dict.fromkeys(listed, "cat"), coco_images=listed), tmp_path, "coco"
    )
    images = COCO(tmp_path / "annotations.json").imgs
    assert {key: image["file_name"] for key, image in images.items()} == dict(enumerate(listed, 1))


@pytest.mark.parametrize(
    ("format", "name"), [("yolo", "labels/{}.txt"), ("voc", "Annotations/{}.xml")]
)
def test_relabeling_removes_obsolete_files_unless_edited(tmp_path, format, name):
    both = create_dataset({"bird.jpg": "bird", "bus.jpg": "bus"})
    bird_file, notes_file = tmp_path / name.format("bird"), tmp_path / name.format("notes")
    export_labels(both, tmp_path, format)
    notes_file.write_text("mine")
    export_labels(only_bus := create_dataset({"bus.jpg": "bus"}), tmp_path, format)
    assert not bird_file.exists() and notes_file.exists()

    export_labels(both, tmp_path, format)
    bird_file.write_text("corrected")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*") if file.is_file()}
    with pytest.raises(WsodError, match=r"bird\.\w+ was edited since"):
        export_labels(only_bus, tmp_path, format)
    assert {file: file.read_bytes() for file in before} == before


def test_a_detected_class_without_an_id_gets_a_new_one(tmp_path):
    dataset = create_dataset({"a.jpg": "cat"}, layout="YOLO", class_ids={4: "Cat"})
    detections = [create_detections(["bird", "cat", "dog"], ["dog", "cat"])]
    export_labels(dataset, tmp_path, "yolo", detections)
    assert read_class_names(tmp_path) == {4: "Cat", 5: "dog"}
    assert (tmp_path / "labels/a.txt").read_text().splitlines() == [
        f"{class_id} 0.350000 0.350000 0.500000 0.500000" for class_id in (5, 4)
    ]


def test_classes_that_differ_in_case_stay_distinct(tmp_path):
    ids = {0: "k", 1: "K"}
    dataset = create_dataset({"a.jpg": "K", "b.jpg": "k"}, layout="YOLO", class_ids=ids)
    export_labels(dataset, tmp_path, "yolo")
    assert read_class_names(tmp_path) == ids
    assert [(tmp_path / f"labels/{stem}.txt").read_text()[0] for stem in "ab"] == ["1", "0"]


@pytest.mark.parametrize("layout", ["VOC", "YOLO"])
def test_labels_never_shadow_the_data_sets_annotations(tmp_path, layout):
    ground_truth = {"a.jpg": GroundTruth(np.array([BOX]), ("cat",), np.zeros(1, bool))}
    dataset = create_dataset({"a.jpg": "cat"}, tmp_path, layout, ground_truth=ground_truth)
    with pytest.raises(WsodError, match="annotations that wsod did not write"):
        export_labels(dataset, tmp_path, layout.lower())
    export_labels(replace(dataset, layout="table", ground_truth={}), tmp_path, layout.lower())
    assert (tmp_path / "review.csv").exists()


def test_invalid_targets_are_refused(tmp_path):
    dataset = create_dataset({"a.jpg": "cat", "A.png": "cat"})
    for name, format, message in [
        ("out", "csv", "there is no format"),
        ("out.json", "voc", "--out cannot be out.json"),
        ("out", "yolo", "would share the file labels/a.txt"),
    ]:
        with pytest.raises(WsodError, match=message):
            LabelExport(dataset, UPath(tmp_path / name), format)


def test_unusual_tags_and_names_stay_text(tmp_path):
    tags = {"=é 1.v2.JPG": "=1+1", "caf\udce9.jpg": "../x", "a" * 253 + ".j": "<b>"}
    for format in ("coco", "voc", "yolo"):
        export_labels(create_dataset(tags), out := tmp_path / "out", format)
    assert list(tmp_path.iterdir()) == [out]
    with (out / "review.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file))[1] == ["'=é 1.v2.JPG", "'=1+1"]
    assert [image["file_name"] for image in COCO(out / "annotations.json").imgs.values()] == [*tags]
    voc_names = {ElementTree.parse(file).findtext("object/name") for file in out.glob("*/*.xml")}
    assert voc_names == set(read_class_names(out).values()) == set(tags.values())
    assert (out / "labels/caf\udce9.txt").exists()
