"""``wsod.label`` and ``wsod.predict``: a trained model's boxes in files."""

import csv
import json
import shutil

import numpy as np
import pytest
import supervision as sv
import yaml
from command_helpers import FIRST_IMAGE, read_json_file, run_without_ray, write_tagged_images
from conftest import DENSE_SETTINGS
from layout_helpers import CATEGORY_IDS, write_layout
from PIL import Image
from pycocotools.coco import COCO

import wsod
from wsod.data.layouts import read_dataset
from wsod.workflows.label import calibrate_threshold

pytestmark = pytest.mark.usefixtures("without_ray")
QUICK_SETTINGS = DENSE_SETTINGS | {"retrain.rounds": 1}


@pytest.fixture(scope="module")
def model(scenes, tmp_path_factory):
    return run_without_ray(scenes, tmp_path_factory.mktemp("run"), settings=QUICK_SETTINGS).out


def read_coco_tags(path):
    coco = COCO(path)
    return {
        image["file_name"]: {coco.cats[box["category_id"]]["name"] for box in coco.imgToAnns[key]}
        for key, image in coco.imgs.items()
    }


def read_yolo_tags(directory):
    names = yaml.safe_load((directory / "data.yaml").read_text())["names"]
    return {
        f"{path.stem}.jpg": {names[int(row.split()[0])] for row in path.read_text().splitlines()}
        for path in directory.rglob("*.txt")
    }


def read_tags(data):
    return {image.name.rpartition("/")[2]: set(image.tags) for image in read_dataset(data).images}


def test_three_formats_hold_the_same_boxes_of_each_images_own_tags(model, scenes, tmp_path):
    data, exif = write_layout(scenes, tmp_path / "data", "coco", has_splits=False), Image.Exif()
    exif[274], images = 6, data / "2017"
    Image.open(images / "generated-00000.jpg").save(images / "generated-00000.jpg", exif=exif)
    results = {f: wsod.label(model, data, tmp_path / f, f) for f in ("coco", "voc", "yolo")}
    coco = COCO(coco_path := tmp_path / "coco" / "annotations.json")
    assert {category["name"]: key for key, category in coco.cats.items()} == CATEGORY_IDS
    assert coco.imgs[5] == {
        "id": 5,
        "file_name": "generated-00000.jpg",
        "width": 240,
        "height": 320,
    }
    assert read_coco_tags(coco_path) == read_tags(data)
    assert results["coco"]["boxes"] == len(coco.anns)
    certainties = [row["certainty"] for row in results["voc"]["review"]]
    assert certainties == sorted(certainties)

    expected = sv.DetectionDataset.from_coco(str(images), str(coco_path))
    for actual in (
        sv.DetectionDataset.from_pascal_voc(str(images), f"{tmp_path}/voc/Annotations/2017"),
        sv.DetectionDataset.from_yolo(
            str(images), f"{tmp_path}/yolo/labels/2017", f"{tmp_path}/yolo/data.yaml"
        ),
    ):
        for path, boxes in list(expected.annotations.items())[1:]:  # supervision ignores EXIF
            assert np.abs(actual.annotations[path].xyxy - boxes.xyxy).max() <= 1.01
            names = [actual.classes[i] for i in actual.annotations[path].class_id]
            assert names == [expected.classes[i] for i in boxes.class_id]


def test_labels_are_the_same_with_all_some_or_no_cached_tokens(
    model, scenes, tmp_path, monkeypatch
):
    def write_labels(data, name):
        review = wsod.label(model, data, tmp_path / name, min_score=0.1)["review"]
        annotations = read_json_file(tmp_path / name / "annotations.json")["annotations"]
        return review, np.array([annotation["bbox"] for annotation in annotations])

    with monkeypatch.context() as patch:
        patch.delattr("wsod.backbones.encoder.TokenEncoder.__call__")
        expected_review, expected_boxes = write_labels(scenes, "all")
    mixed = shutil.copytree(scenes, tmp_path / "mixed")
    for path in sorted(mixed.glob("JPEGImages/*"))[1::3]:
        path.write_bytes(path.read_bytes() + b"\0")  # the same pixels with another content hash
    results = [write_labels(mixed, "some")]
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "empty"))
    for review, boxes in [*results, write_labels(scenes, "none")]:
        assert review == expected_review
        assert boxes == pytest.approx(expected_boxes, abs=0.05)


def test_untagged_image_and_unknown_tag_get_no_boxes(model, scenes, tmp_path, capsys):
    data = shutil.copytree(scenes / "JPEGImages", tmp_path / "data")
    rows = ["image,tags", "generated-00000.jpg,", "generated-00001.jpg,ball;yeti"]
    (data / "tags.csv").write_text("\n".join(rows))
    result = wsod.label(model, data, tmp_path / "out")
    tags = read_coco_tags(tmp_path / "out" / "annotations.json")
    assert (tags["generated-00000.jpg"], tags["generated-00001.jpg"]) == (set(), {"ball"})
    assert (result["review"][0]["tag"], result["review"][0]["certainty"]) == ("yeti", 0)
    assert "no class yeti" in capsys.readouterr().err


def test_label_never_overwrites_annotations_or_corrections(model, scenes, tmp_path):
    data, out = write_layout(scenes, tmp_path / "data", "yolo"), tmp_path / "out"
    with pytest.raises(wsod.WsodError, match="did not write"):
        wsod.label(model, data, data, "yolo")
    for min_score in (0.5, 0.01):
        wsod.label(model, data, out, "yolo", min_score)
    assert yaml.safe_load((out / "data.yaml").read_text())["names"][0] == "tree"
    (out / "test/labels/generated-00020.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(wsod.WsodError, match=r"generated-00020.txt was edited since"):
        wsod.label(model, data, out, "yolo")


def test_two_formats_can_share_a_directory(model, scenes, tmp_path):
    for format in ("yolo", "coco", "voc", "yolo"):
        wsod.label(model, scenes, tmp_path, format)
    assert read_yolo_tags(tmp_path) == read_tags(scenes)
    assert read_coco_tags(tmp_path / "annotations.json") == read_tags(scenes)
    assert len(list(tmp_path.glob("Annotations/*.xml"))) == 23


def test_coco_files_with_different_category_ids_give_the_right_classes(model, scenes, tmp_path):
    data = write_layout(scenes, tmp_path / "data", "coco")
    content = read_json_file(path := data / "annotations" / "instances_test2017.json")
    new_ids = dict(zip(CATEGORY_IDS.values(), reversed(CATEGORY_IDS.values()), strict=True))
    for key, items in (("id", content["categories"]), ("category_id", content["annotations"])):
        for item in items:
            item[key] = new_ids[item[key]]
    path.write_text(json.dumps(content))
    wsod.label(model, data, tmp_path / "out", "yolo")
    assert read_yolo_tags(tmp_path / "out") == read_tags(scenes)


def test_relabelling_after_a_class_is_deleted_leaves_no_stale_class_id(model, scenes, tmp_path):
    data = write_tagged_images(scenes, tmp_path / "data")
    wsod.label(model, data, tmp_path / "out", "yolo")
    rows = (data / "tags.csv").read_text().splitlines()
    (data / "tags.csv").write_text("\n".join(row for row in rows if "ball" not in row))
    wsod.label(model, data, tmp_path / "out", "yolo")
    assert read_yolo_tags(tmp_path / "out") == read_tags(data)


def test_declared_classes_that_differ_in_case_stay_distinct(scenes, tmp_path):
    data = write_layout(scenes, tmp_path / "data", "coco")
    for path in data.glob("annotations/*.json"):
        path.write_text(path.read_text().replace('"ball"', '"K"').replace('"crate"', '"k"'))
    run = wsod.run(data, tmp_path / "run", settings=QUICK_SETTINGS, score=False)
    assert run.detector.classes == ["K", "k", "star", "tree"]
    wsod.label(run.out, data, tmp_path / "out", "yolo")
    assert read_yolo_tags(tmp_path / "out") == read_tags(data)


def test_tags_and_file_names_are_never_interpreted(scenes, tmp_path):
    aliases = {"ball": "=1+1", "crate": "../x", "star": "<b>"}
    data = write_tagged_images(scenes, tmp_path / "data", aliases)
    for path in data.glob("*.jpg"):
        path.rename(data / path.name.replace("generated-", "=é ").replace(".jpg", ".v2.JPG"))
    table = (data / "tags.csv").read_text().replace("generated-", "=é ").replace(".jpg", ".v2.JPG")
    (data / "tags.csv").write_text(table)
    model = wsod.run(data, tmp_path / "run", settings=QUICK_SETTINGS, score=False).out
    for format in ("coco", "voc", "yolo"):
        before = set(tmp_path.rglob("*"))
        wsod.label(model, data, out := tmp_path / format, format)
        assert all(path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before)
        with (out / "review.csv").open(encoding="utf-8") as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
        shutil.copytree(data, out / "images", ignore=shutil.ignore_patterns("*.csv"))
        assert read_tags(out) == read_tags(data)


def test_threshold_separates_an_images_tags_from_the_other_classes():
    top_scores = np.array([[0.9, 0.2], [0.1, 0.6], [0.05, 0.3]])
    assert calibrate_threshold(top_scores, top_scores > 0.5, default=0.4) == 0.45
    assert calibrate_threshold(top_scores, top_scores > 0, default=0.4) == 0.4


def test_predict_draws_an_image_with_a_254_character_name(model, scenes, tmp_path):
    image = shutil.copy(scenes / FIRST_IMAGE, tmp_path / f"{'x' * 250}.jpg")
    wsod.predict(model, image, tmp_path / "boxes.json", min_score=0, draw=True)
    [drawing] = (tmp_path / "boxes").iterdir()
    assert np.abs(np.asarray(Image.open(drawing), int) - Image.open(image)).max() > 100


def test_predict_writes_the_readable_images_and_names_a_truncated_one(model, scenes, tmp_path):
    data = write_tagged_images(scenes, tmp_path / "data")
    (path := data / "generated-00003.jpg").write_bytes(path.read_bytes()[:3000])
    [problem] = wsod.inspect(data, strict=False)["problems"]
    assert path.name in problem
    with pytest.raises(wsod.WsodError, match=path.name):
        wsod.predict(model, data, tmp_path / "boxes.json", min_score=0)
    tags = read_coco_tags(tmp_path / "boxes.json")
    assert tags.keys() == {other.name for other in data.glob("*.jpg") if other != path}
    assert all(tags.values())


def test_detections_convert_to_supervision_and_pandas(model, scenes):
    detector = wsod.load(model)
    detections = detector.predict(scenes / FIRST_IMAGE, 0)
    converted = detections.to_supervision()
    assert np.array_equal(converted.xyxy, detections.boxes)
    assert list(converted["class_name"]) == detections.labels
    assert detections.to_pandas()["label"].tolist() == detections.labels
    assert len(detector.predict(scenes / FIRST_IMAGE, 1).to_supervision()) == 0
