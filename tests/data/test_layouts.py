"""One data set in every layout, and the classes that each layout declares."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from layout_helpers import (
    CATEGORY_IDS,
    LAYOUT_WRITERS,
    read_tags_and_splits,
    write_image,
    write_layout,
    write_text,
)

import wsod
from wsod.data.alignment import align_ground_truth
from wsod.data.assembly import DatasetBuilder
from wsod.data.image_files import scan_image_files
from wsod.data.layouts import read_dataset, read_untagged_dataset


@pytest.fixture
def yolo(scenes, tmp_path):
    return write_layout(scenes, tmp_path / "yolo", "yolo")


@pytest.mark.parametrize(
    ("directories", "expected_classes"),
    [
        (["bus", "train"], ["bus", "train"]),
        (["bus/day", "Train/day", "steam train"], ["Train", "bus", "steam train"]),
        (["train/bus", "train/train", "unsorted"], ["bus", "train"]),
        (["train/bus", "val/cow", "unsorted"], ["bus"]),
        (["train", "test1"], None),
        (["train"], None),
    ],
)
def test_a_directory_named_train_is_a_class_or_a_split(tmp_path, directories, expected_classes):
    for index, directory in enumerate(directories):
        write_image(tmp_path / directory / f"{index}.jpg")
    if expected_classes:
        assert read_dataset(tmp_path).get_classes("train") == expected_classes
    else:
        with pytest.raises(wsod.WsodError, match="holds no data set"):
            read_dataset(tmp_path)


def test_a_voc_class_directory_named_train_is_not_a_split(scenes, tmp_path):
    for index, image in enumerate(sorted(scenes.glob("JPEGImages/*"))):
        (directory := tmp_path / ("bus", "train")[index % 2]).mkdir(exist_ok=True)
        for file in image, scenes / "Annotations" / f"{image.stem}.xml":
            shutil.copy(file, directory)
    assert wsod.inspect(tmp_path)["splits"] == {"train": 19, "test": 4}


@pytest.mark.parametrize("layout", LAYOUT_WRITERS)
@pytest.mark.parametrize("has_splits", [True, False])
def test_every_layout_gives_the_same_tags_splits_and_boxes(scenes, tmp_path, layout, has_splits):
    reference = shutil.copytree(scenes, tmp_path / "reference")
    if not has_splits:
        shutil.rmtree(reference / "ImageSets")
    root = write_layout(scenes, tmp_path / "photos [2024]*", layout, has_splits)
    assert read_tags_and_splits(root) == read_tags_and_splits(reference)
    dataset, expected = read_dataset(root), read_dataset(reference).ground_truth
    assert dataset.notes == []
    assert len(dataset.ground_truth) == (23 if layout in ("voc", "coco", "yolo") else 0)
    aligned = align_ground_truth(dataset, scan_image_files(dataset.images))
    for name, objects in aligned.ground_truth.items():
        assert objects.boxes == pytest.approx(expected[f"JPEGImages/{Path(name).name}"].boxes)
    assert read_untagged_dataset(root).ground_truth.keys() == dataset.ground_truth.keys()


def test_class_directories_keep_same_named_images_apart_and_report_unused_ones(tmp_path):
    names = ["cat/1.jpg", "Cat /2.JPG", "dog/1.jpg", "_none/3.jpg", "loose.jpg"]
    for index, name in enumerate(names):
        write_image(tmp_path / name, 50 * index)
    write_text(tmp_path / "costs.csv", "name,price\nfood,3\n")
    summary = wsod.inspect(tmp_path)
    assert (summary["images"], summary["untagged"]) == (4, 1)
    assert list(summary["tags"].values()) == [2, 1]
    assert "loose.jpg" in summary["notes"][0]


def test_yolo_accepts_foreign_paths_missing_labels_and_non_string_names(yolo):
    write_text(yolo / "train/labels/generated-00000.txt", "")
    write_text(yolo / "train/labels/generated-00001.txt", "0.0 0.5 0.5 0 0.2\n\n")
    (yolo / "train/labels/generated-00002.txt").unlink()
    write_text(
        yolo / "data.yaml",
        "path: /elsewhere\ntrain: [Train/Images, C:\\x\\test\\images]\n"
        "names: {0: no, 1: '010', 2: b, 3: c}",
    )
    dataset = read_dataset(yolo)
    tags = {Path(image.name).stem[-2:]: image.tags for image in dataset.images}
    assert (len(tags), tags["00"], tags["01"], tags["02"]) == (23, (), ("no",), ())
    assert "010" in dataset.get_classes("train")
    assert "no label file" in dataset.notes[0]
    assert "no area" in dataset.notes[1]


def test_a_missing_yolo_split_does_not_resolve_to_all_images(tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_text(tmp_path / "labels/a.txt", "0 .5 .5 .1 .1")
    write_text(tmp_path / "data.yaml", "train: /elsewhere/images\nval: val/images\nnames: [a]")
    [problem] = read_dataset(tmp_path, strict=False).problems
    assert "no images in 'val/images'" in problem


def test_inspect_lists_every_problem_with_its_file_and_line(yolo):
    lines = "9 .5 .5 .1 .1\n0 50 50 9 9\n0 0,5 0,5\n0 .5"
    write_text(yolo / "train/labels/generated-00000.txt", lines)
    write_text(yolo / "test/images/generated-00020.jpg", "not an image")
    expected_causes = [
        "line 1: class 9",
        "line 2: its coordinates",
        "line 3: it must be",
        "line 4: 1 num",
        "00020.jpg is corrupt",
    ]
    problems = wsod.inspect(yolo, strict=False)["problems"]
    for cause, problem in zip(expected_causes, problems, strict=True):
        assert cause in problem


def test_coco_crowds_empty_images_and_missing_boxes(scenes, tmp_path):
    [file] = write_layout(scenes, tmp_path, "coco", has_splits=False).glob("annotations/*")
    content = json.loads(file.read_text())
    content["annotations"] = [
        {"image_id": 5, "category_id": 90, "iscrowd": 1, "bbox": [0, 0, 9, 9], "segmentation": {}},
        {"image_id": 12, "category_id": 3},
    ]
    file.write_text("\ufeff" + json.dumps(content))
    dataset = read_dataset(file)
    images = dataset.images[:3]
    assert [image.tags for image in images] == [("tree",), ("ball",), ()]
    assert [image.difficult for image in images] == [("tree",), (), ()]
    assert [image.name in dataset.ground_truth for image in images] == [True, False, True]
    content["annotations"] = [{"image_id": 6, "category_id": 3}, {"image_id": 5, "category_id": 4}]
    file.write_text(json.dumps(content))
    with pytest.raises(wsod.WsodError, match=r"(?s)category 4 has no name.*no image has the id 6"):
        read_dataset(file)


def write_coco_split(root, split, categories):
    """Write one image for each category, named after its id, with a scored annotation."""
    for key in categories:
        write_image(root / split / f"{key}.jpg", key)
    content = {
        "images": [{"id": key, "file_name": f"{key}.jpg"} for key in categories],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [
            {"image_id": key, "category_id": key, "bbox": [1, 1, 4, 4], "score": 0.9}
            for key in categories
        ],
    }
    write_text(root / split / "_annotations.coco.json", json.dumps(content))


def test_coco_files_may_number_their_categories_differently(tmp_path):
    write_coco_split(tmp_path, "train", {1: "cat", 2: "dog"})
    write_coco_split(tmp_path, "test", {1: "bird", 2: "Cat", 3: "cat toy"})
    write_coco_split(tmp_path, "valid", {1: "dog", 2: "cat"})
    dataset = read_dataset(tmp_path)
    assert dataset.class_ids == {1: "cat", 2: "dog", 3: "cat toy", 4: "bird"}
    assert {name: objects.labels for name, objects in dataset.ground_truth.items()} == {
        "train/1.jpg": ("cat",),
        "train/2.jpg": ("dog",),
        "test/1.jpg": ("bird",),
        "test/2.jpg": ("cat",),
        "test/3.jpg": ("cat toy",),
        "valid/1.jpg": ("dog",),
        "valid/2.jpg": ("cat",),
    }


@given(
    st.lists(
        st.dictionaries(st.integers(0, 4), st.sampled_from("abcde"), min_size=1),
        min_size=1,
        max_size=4,
    )
)
def test_every_declared_class_gets_an_id_and_the_first_list_keeps_its_ids(class_lists):
    builder = DatasetBuilder({"a.jpg": ""})
    builder.annotations["a.jpg"], builder.class_lists = [], class_lists
    dataset = builder.build_dataset("", "", [])
    assert set(dataset.class_ids.values()) == {n for ids in class_lists for n in ids.values()}
    assert dataset.class_ids.items() >= class_lists[0].items()


def test_classes_declared_as_distinct_stay_distinct(yolo, tmp_path):
    write_coco_split(tmp_path / "coco", "train", {1: "K", 2: "k"})
    write_coco_split(tmp_path / "coco", "test", {5: "k"})
    dataset = read_dataset(tmp_path / "coco")
    assert [image.tags for image in dataset.images] == [("k",), ("K",), ("k",)]
    assert dataset.class_ids == {1: "K", 2: "k"}

    config = yolo / "data.yaml"
    config.write_text(config.read_text().replace("ball", "K").replace("star", "k"))
    assert read_dataset(yolo).get_classes("train") == ["K", "crate", "k", "tree"]

    mix = {"parts": {"a": {"data": "yolo", "splits": {"train": "train"}}}}
    for changes, expected in [
        ({}, ["K", "crate", "k", "tree"]),
        ({"keep": ["k"]}, ["k"]),
        ({"rename": {"K": "king"}}, ["crate", "k", "king", "tree"]),
    ]:
        file = write_text(tmp_path / "mix.yaml", yaml.safe_dump(mix | changes))
        assert read_dataset(file).get_classes("train") == expected


def test_a_mix_joins_voc_and_coco_and_records_its_renames(scenes, tmp_path):
    for file in write_layout(scenes, tmp_path / "coco", "coco").glob("annotations/*"):
        file.write_text(file.read_text().replace("crate", "wooden box").replace("star", "Star"))
    parts = {
        "a": {"data": str(scenes), "splits": {"trainval": "train", "test": "test"}},
        "b": {"data": "coco", "splits": {"train": "train"}},
    }

    def write_mix(**options):
        return write_text(tmp_path / "mix.yaml", yaml.safe_dump({"parts": parts} | options))

    dataset = read_dataset(write_mix())
    assert "use rename" in dataset.notes[0]
    assert dataset.get_classes("train") == [*CATEGORY_IDS, "wooden box"]

    file = write_mix(rename={"Wooden box": "crate"}, keep=["crate", "star"])
    dataset, counts = read_dataset(file), wsod.inspect(scenes)["tags_by_split"]["trainval"]
    expected_counts = {name: 2 * counts[name] for name in ("crate", "star")}
    assert wsod.inspect(file)["tags_by_split"]["train"] == expected_counts
    labels = {label for objects in dataset.ground_truth.values() for label in objects.labels}
    assert labels == {"crate", "star"}
    assert (dataset.class_aliases, dataset.class_ids) == ({"wooden box": "crate"}, {})

    outer_mix = {
        "parts": {"inner": {"data": "mix.yaml", "splits": {"train": "train"}}},
        "rename": {"crate": "box"},
    }
    dataset = read_dataset(write_text(tmp_path / "outer.yaml", yaml.safe_dump(outer_mix)))
    assert dataset.class_aliases == {"wooden box": "box", "crate": "box"}

    with pytest.raises(wsod.WsodError, match="no part has the class woden box"):
        read_dataset(write_mix(rename={"woden box": "crate"}))
