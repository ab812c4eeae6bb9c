"""wsod's own output is not ground truth, and does not change how a directory is read."""

import json
import re
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import yaml
from layout_helpers import (
    CATEGORY_IDS,
    LAYOUT_WRITERS,
    load_samples,
    write_layout,
    write_text,
    write_yolo,
)

import wsod
from wsod.data.layouts import read_dataset, read_untagged_dataset
from wsod.data.readers.path_resolver import remove_suffix
from wsod.data.scenes import HEIGHT, WIDTH
from wsod.data.writers import GENERATOR_MARKER, format_coco, format_voc, format_yolo
from wsod.storage import compute_hash

CLASSES = list(CATEGORY_IDS)
LABEL_FORMATS = ["coco", "voc", "yolo"]
RECEIPT_NAME = ".wsod-outputs.json"


def create_detections(tags):
    return wsod.Detections(
        boxes=np.tile([10.0, 10.0, 50.0, 50.0], (len(tags), 1)),
        scores=np.full(len(tags), 0.5),
        class_ids=np.array([CLASSES.index(tag) for tag in tags], int),
        classes=CLASSES,
        size=(WIDTH, HEIGHT),
    )


def write_output(directory, images, kind, receipt_name=RECEIPT_NAME):
    """Write the files of ``label`` in one format, or those of ``predict`` or of a run."""
    class_ids = range(len(CLASSES))
    detections = {
        image.name: create_detections(() if kind == "predict" else image.tags) for image in images
    }
    entries = [(index, *entry) for index, entry in enumerate(detections.items())]
    coco = format_coco(dict(enumerate(CLASSES)), class_ids, entries)
    review = {"review.csv": f"image,certainty,tag\n{images[0].name},0.5,ball\n"}
    voc = {
        f"Annotations/{remove_suffix(name)}.xml": format_voc(name, boxes, CLASSES)
        for name, boxes in detections.items()
    }
    yolo = {
        f"labels/{remove_suffix(name)}.txt": format_yolo(boxes, class_ids)
        for name, boxes in detections.items()
    }
    yolo["data.yaml"] = f"# {GENERATOR_MARKER}\n{yaml.safe_dump({'names': CLASSES})}"
    files = {
        "coco": {"annotations.json": coco} | review,
        "voc": voc | review,
        "yolo": yolo | review,
        "predict": {"found.json": coco, "instances_val.json": coco},
        "run": {"boxes.json": coco, "detections/test.json": coco, "results.csv": "name,seed\n"},
    }[kind]
    for name, text in files.items():
        write_text(directory / name, text)
    hashes = {name: [compute_hash(text.encode())] for name, text in files.items()}
    if receipt_name:
        commands = dict.fromkeys(files, "label" if kind in LABEL_FORMATS else kind)
        snapshot = {"format": 1, "files": hashes, "commands": commands}
        receipt = snapshot if receipt_name == RECEIPT_NAME else hashes
        write_text(directory / receipt_name, json.dumps(receipt))


def read_comparable(read, directory):
    dataset = read(directory)
    boxes = {name: objects.boxes.tolist() for name, objects in dataset.ground_truth.items()}
    return replace(dataset, ground_truth=boxes)


@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
@pytest.mark.parametrize("subdirectory", ["", "out", "runs/a"])
def test_output_does_not_change_how_a_directory_is_read(scenes, tmp_path, layout, subdirectory):
    original, root = write_layout(scenes, tmp_path / "original", layout), tmp_path / "data"
    for kind in [*LABEL_FORMATS, "predict", "run"]:
        if kind == layout == "yolo" and not subdirectory:
            continue  # label refuses to replace the user's data.yaml
        shutil.copytree(original, root)
        expected = [read_comparable(read, root) for read in (read_dataset, read_untagged_dataset)]
        write_output(root / subdirectory, expected[0].images, kind)
        actual = [read_comparable(read, root) for read in (read_dataset, read_untagged_dataset)]
        assert actual == expected, kind
        shutil.rmtree(root)


def test_yolo_output_does_not_override_label_files_beside_the_images(scenes, tmp_path):
    write_yolo(tmp_path, load_samples(scenes), label_directory=".")
    (tmp_path / "data.yaml").rename(tmp_path / "mine.yaml")
    (tmp_path / "train/images/generated-00000.txt").unlink()
    expected = read_comparable(read_dataset, tmp_path)
    write_output(tmp_path, expected.images, "yolo")
    for split in ("train", "test"):
        assert (tmp_path / "labels" / split).is_dir()
    assert read_comparable(read_dataset, tmp_path) == expected
    assert read_comparable(read_dataset, tmp_path / "mine.yaml") == expected


@pytest.fixture
def images(scenes, tmp_path):
    """The records of images in ``tmp_path`` that no file describes."""
    shutil.copytree(scenes / "JPEGImages", tmp_path, dirs_exist_ok=True)
    return [image._replace(name=Path(image.name).name) for image in read_dataset(scenes).images]


@pytest.mark.parametrize(
    ("kind", "receipt_name"),
    [*product(LABEL_FORMATS, [RECEIPT_NAME, ".wsod-labels.json"]), ("voc", None), ("yolo", None)],
)
def test_a_label_export_gives_tags_but_no_ground_truth(images, tmp_path, kind, receipt_name):
    write_output(tmp_path, images, kind, receipt_name)
    (tmp_path / "review.csv").unlink()
    file_name = {"coco": "annotations.json", "voc": "", "yolo": "data.yaml"}[kind]
    for data in (tmp_path, tmp_path / file_name):
        dataset = read_dataset(data)
        assert [image.tags for image in dataset.images] == [image.tags for image in images]
        assert dataset.ground_truth == {}
        assert "tags but no ground truth" in dataset.notes[0]
    assert read_untagged_dataset(tmp_path).ground_truth == {}


@pytest.mark.parametrize("receipt_name", [RECEIPT_NAME, None])
@pytest.mark.parametrize("file_name", ["", "found.json"])
def test_predictions_are_not_labels(images, tmp_path, receipt_name, file_name):
    write_output(tmp_path, images, "predict", receipt_name)
    write_text(tmp_path / "found.review.csv", "")
    (tmp_path / "found.json").write_text((tmp_path / "found.json").read_text() + "\n")
    with pytest.raises(wsod.WsodError, match=r"wsod's own.* not.* labels"):
        read_dataset(tmp_path / file_name)


@pytest.mark.parametrize("kind", LABEL_FORMATS)
def test_only_the_corrected_image_has_ground_truth(images, tmp_path, kind):
    write_output(tmp_path, images, kind)
    file_name, old, new = {
        "coco": ("annotations.json", '40.0, 40.0], "area": 1600.0, "score": 0.5', "70.0, 40.0]"),
        "voc": (
            "Annotations/generated-00000.xml",
            r"(?s)<score>.*?</score>(.*?<xmax>)50",
            r"\g<1>80",
        ),
        "yolo": ("labels/generated-00000.txt", "0.093750 0.125000 0.125000", ".125 .125 .25"),
    }[kind]
    file = tmp_path / file_name
    file.write_text(re.sub(old, new, file.read_text(), count=1))
    write_text(tmp_path / "labels/classes.txt", "\n".join(CLASSES))  # as labelImg saves it
    dataset = read_dataset(tmp_path)
    assert [image.tags for image in dataset.images] == [image.tags for image in images]
    assert list(dataset.ground_truth) == ["generated-00000.jpg"]
    _, _, right, _ = dataset.ground_truth["generated-00000.jpg"].boxes[0]
    assert right == (0.25 if kind == "yolo" else 80)
    assert "1 files of wsod's output were edited" in dataset.notes[-1]


@pytest.mark.parametrize("kind", LABEL_FORMATS)
def test_a_reformatted_export_has_no_ground_truth(images, tmp_path, kind):
    write_output(tmp_path, images, kind)
    for file in tmp_path.glob("annotations.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2, sort_keys=True))
    for file in [*tmp_path.glob("*/*.xml"), *tmp_path.glob("*/*.txt")]:
        file.write_text(file.read_text(), newline="\r\n")
    dataset = read_dataset(tmp_path)
    assert [image.tags for image in dataset.images] == [image.tags for image in images]
    assert dataset.ground_truth == {}


def test_editing_data_yaml_does_not_make_the_boxes_ground_truth(images, tmp_path):
    write_output(tmp_path, images, "yolo")
    write_text(tmp_path / "data.yaml", yaml.safe_dump({"train": ".", "names": CLASSES}))
    dataset = read_dataset(tmp_path)
    assert (dataset.get_classes("train"), dataset.ground_truth) == (CLASSES, {})


@pytest.mark.parametrize("kind", LABEL_FORMATS)
def test_an_export_without_its_marker_and_receipt_is_ground_truth(images, tmp_path, kind):
    write_output(tmp_path, images, kind, receipt_name=None)
    for file in tmp_path.rglob("*"):
        if file.suffix in (".json", ".xml", ".yaml"):
            file.write_text(file.read_text().replace(GENERATOR_MARKER, "Reviewed"))
    dataset = read_dataset(tmp_path)
    assert (len(dataset.ground_truth), dataset.notes) == (23, [])


def test_an_edited_export_does_not_join_the_users_coco_files(scenes, tmp_path):
    expected = read_comparable(read_dataset, write_layout(scenes, tmp_path, "coco"))
    write_output(tmp_path, expected.images, "predict")
    file = tmp_path / "instances_val.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2))
    assert read_comparable(read_dataset, tmp_path) == expected
