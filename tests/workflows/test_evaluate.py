"""``wsod.evaluate``: the split that it chooses, and scores that mean what they say."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml
from command_helpers import FIRST_IMAGE, read_json_file, run_without_ray, write_tagged_images
from conftest import DENSE_SETTINGS, WSTDN_SETTINGS
from layout_helpers import write_layout
from PIL import Image

import wsod

pytestmark = pytest.mark.usefixtures("without_ray")
QUICK_SETTINGS = DENSE_SETTINGS | {"retrain.rounds": 1}


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    settings = QUICK_SETTINGS | {"train.steps": 100}
    run = run_without_ray(scenes, tmp_path_factory.mktemp("run"), settings=settings)
    assert run.metrics["map_50"] > 0  # or equal scores would prove nothing
    return run


@pytest.fixture
def data(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / "data")


def write_split(data, split, indices):
    names = (f"generated-{index:05}" for index in indices)
    (data / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(names))


def test_eval_and_predict_agree_with_the_run(run, scenes, tmp_path):
    metrics = wsod.evaluate(run.out / "model", scenes)
    del metrics["seconds"]
    assert metrics == run.metrics["splits"]["test"]
    assert metrics["seen_images"] == 0
    wsod.predict(run.out / "model", f"{scenes}/JPEGImages/*0017.jpg", tmp_path / "one.json", 0)
    actual = read_json_file(tmp_path / "one.json")["annotations"]
    expected = read_json_file(run.out / "detections" / "test.json")["annotations"]
    assert 10 < len(actual) <= 100
    for actual_box, expected_box in zip(actual[:10], expected, strict=False):
        assert actual_box["bbox"] == pytest.approx(expected_box["bbox"], abs=0.1)
        assert actual_box["score"] == pytest.approx(expected_box["score"], rel=1e-2)


def test_own_labels_and_predictions_are_not_ground_truth(run, scenes, tmp_path):
    data = write_tagged_images(scenes, tmp_path / "data")
    expected_summary, expected_metrics = wsod.inspect(data), wsod.evaluate(run.out, data)
    wsod.label(run.out, data, data, "voc")
    wsod.predict(run.out, data, data / "found.json", min_score=1)
    summary, metrics = wsod.inspect(data), wsod.evaluate(run.out, data)
    assert (summary["tags"], summary["images_with_boxes"]) == (expected_summary["tags"], 0)
    assert (metrics["map_50"], metrics["tag_map"]) == (None, expected_metrics["tag_map"])


def test_users_coco_file_with_scores_is_ground_truth(run, scenes, tmp_path):
    data = write_layout(scenes, tmp_path / "data", "coco")
    for path in data.glob("annotations/*.json"):
        content = read_json_file(path)
        content["annotations"] = [item | {"score": 1.0} for item in content["annotations"]]
        path.write_text(json.dumps(content))
    assert wsod.evaluate(run.out, data)["map_50"] == run.metrics["map_50"]


def test_default_split_is_unseen_and_seen_images_are_counted(run, data, capsys):
    (data / "ImageSets" / "Main" / "test.txt").rename(data / "ImageSets" / "Main" / "night.txt")
    write_split(data, "train", range(10))
    write_split(data, "val", range(10, 17))  # the model was trained on trainval
    shutil.copy(data / FIRST_IMAGE, data / "JPEGImages" / "generated-00022.jpg")
    metrics = wsod.evaluate(run.out, data)
    assert (metrics["split"], metrics["seen_images"]) == ("night", 1)
    assert "trained on 1 of the 6 images" in capsys.readouterr().err
    assert wsod.evaluate(run.out, data, "val")["seen_images"] == 7


def test_default_split_is_the_models_test_split(data, tmp_path):
    write_split(data, "test", range(17, 20))
    write_split(data, "night", range(20, 23))
    settings = QUICK_SETTINGS | {"data.test_split": "night"}
    run = wsod.run(data, tmp_path / "run", settings=settings, score=False)
    assert wsod.evaluate(run.out, data)["split"] == "night"


def test_boxes_are_rescaled_to_halved_images(run, data, tmp_path, capsys):
    size = "<size><width>320</width><height>240</height></size>"
    for path in data.glob("JPEGImages/*"):
        Image.open(path).resize((160, 120)).save(path, quality=100, subsampling=0)
    for path in data.glob("Annotations/*"):
        path.write_text(path.read_text().replace("<annotation>", f"<annotation>{size}"))
    control = write_layout(data, tmp_path / "control", "coco")
    content = read_json_file(path := control / "annotations" / "instances_train2017.json")
    for annotation in content["annotations"]:
        annotation["bbox"] = [value / 2 for value in annotation["bbox"]]
    path.write_text(json.dumps(content))
    expected = wsod.evaluate(run.out, control, "train")["map_50"]
    assert wsod.evaluate(run.out, data, "trainval")["map_50"] == expected > 0
    assert "23 images were resized" in capsys.readouterr().err


def test_model_of_a_mix_scores_the_plain_data_set_under_its_aliases(scenes, tmp_path):
    part = {"data": str(scenes), "splits": {"trainval": "trainval", "test": "test"}}
    mix = {"parts": {"scenes": part}, "rename": {"ball": "sphere", "tree": "plant"}}
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(mix))
    run = wsod.run(tmp_path / "mix.yaml", tmp_path / "run", settings=QUICK_SETTINGS)
    metrics = wsod.evaluate(run.out, scenes)
    assert metrics["classes"].keys() == {"crate", "plant", "sphere", "star"}
    assert metrics["classes"] == run.metrics["splits"]["test"]["classes"]


def test_misspelled_class_is_left_out_with_a_note(run, data, capsys):
    for path in data.glob("Annotations/*"):
        path.write_text(path.read_text().replace(">ball<", ">balls<"))
    expected = dict(run.metrics["splits"]["test"]["classes"])
    del expected["ball"]
    assert wsod.evaluate(run.out, data)["classes"] == expected
    assert "'balls' (nearest: 'ball')" in capsys.readouterr().err


def test_derived_split_can_be_scored(run, scenes):
    held, fit = (wsod.evaluate(run.out, scenes, f"trainval-{part}") for part in ("held", "fit"))
    assert held["split"] == "trainval-held"
    assert held["images"] + fit["images"] == 17
    assert held["seen_images"] == held["images"] > 0


def test_labelled_validation_split_is_preferred_to_an_unlabelled_test_split(run, scenes, tmp_path):
    data = write_layout(scenes, tmp_path / "data", "voc")
    (data / "test").rename(data / "val")
    (data / "test").mkdir()
    Image.new("RGB", (64, 48), "red").save(data / "test" / "unlabelled.jpg")
    metrics = wsod.evaluate(run.out, data)
    assert (metrics["split"], metrics["map_50"]) == ("val", run.metrics["map_50"])


def test_dense_model_does_not_need_its_label_sources_proposals(scenes, tmp_path):
    boxes = np.array([[0, 0, 160, 120], [100, 60, 320, 240], [0, 100, 200, 240]])
    np.savez(path := tmp_path / "boxes.npz", **{f"generated-{i:05}": boxes for i in range(23)})
    settings = {key: value for key, value in WSTDN_SETTINGS.items() if key != "architecture"}
    settings |= QUICK_SETTINGS | {"proposals.files": [str(path)], "proposals.convention": "xyxy"}
    run = wsod.run(scenes, tmp_path / "run", settings=settings | {"retrain.boxes": "head"})
    path.unlink()
    assert wsod.evaluate(run.out, scenes)["classes"] == run.metrics["splits"]["test"]["classes"]
    with pytest.raises(wsod.WsodError, match=re.escape("proposals.limit has no effect")):
        wsod.evaluate(run.out, scenes, settings={"proposals.limit": 10})


def test_detections_of_the_run_are_reused(run, scenes, monkeypatch):
    monkeypatch.setattr("wsod.models.stage.DetectObjects.process_block", None)
    assert wsod.evaluate(run.out, scenes)["map_50"] == run.metrics["map_50"]
