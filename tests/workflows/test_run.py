"""``wsod.run`` in this process, with a real MLflow database."""

import os
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from command_helpers import (
    FIRST_IMAGE,
    get_logged_steps,
    get_modification_times,
    open_mlflow,
    read_encoded_digests,
    read_json_file,
    read_logged_metadata,
    run_without_ray,
    write_tagged_images,
)
from conftest import DENSE_SETTINGS, WSTDN_SETTINGS
from PIL import Image

import wsod
from wsod.data.layouts import read_dataset
from wsod.runtime.executor import RayExecutor
from wsod.storage import compute_hash

pytestmark = pytest.mark.usefixtures("without_ray")
QUICK_SETTINGS = DENSE_SETTINGS | {"retrain.rounds": 1, "train.steps": 2}


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    return run_without_ray(scenes, tmp_path_factory.mktemp("run"), settings=DENSE_SETTINGS)


def read_head(run):
    return (run.out / "model" / "head.safetensors").read_bytes()


def test_run_writes_its_metrics_and_a_self_contained_report(run):
    metrics = read_json_file(run.out / "metrics.json")
    assert metrics == run.metrics
    assert metrics["map_50"] == metrics["splits"]["test"]["map_50"] is not None
    assert metrics["corloc"] == metrics["splits"]["trainval"]["corloc"] is not None
    assert {"prepare", "encode", "localize", "train", "evaluate"} <= metrics["seconds"].keys()
    assert run.detector.settings.architecture == "dense"
    page = run.report.read_text()
    assert page.count("data:image/jpeg") == 6
    assert not re.search(r'<script|(src|href)="(?!data:)', page)


def test_mlflow_has_the_run_with_every_iteration_and_its_model(run, scenes):
    import mlflow

    logged = open_mlflow().get_run(run_id := run.metrics["mlflow_run"])
    assert logged.info.status == "FINISHED"
    assert (logged.data.params["seed"], logged.data.params["train.steps"]) == ("0", "20")
    assert {"version.torch", "data.identity"} <= logged.data.tags.keys()
    assert logged.data.metrics["corloc"] == run.metrics["corloc"]
    assert get_logged_steps(run_id, "loss/total") == [10, 20]
    assert get_logged_steps(run_id, "iteration_1/loss/total")[:3] == [10, 20, 30]
    model = mlflow.pyfunc.load_model(f"{logged.info.artifact_uri}/model")
    images = sorted(map(str, scenes.glob("JPEGImages/*")))
    expected = [score for boxes in run.detector.predict(images) for score in boxes.scores]
    assert model.predict(images)["score"].tolist() == expected


def test_wstdn_logs_each_loss_term_and_scores_its_proposals(scenes, tmp_path):
    run = wsod.run(scenes, tmp_path, settings=WSTDN_SETTINGS)
    assert run.metrics["proposal_recall"] > 90
    for term in ("image", "mtr_1", "bbm_2", "regression"):
        assert get_logged_steps(run.metrics["mlflow_run"], f"loss/{term}") == [10, 20, 30]
    metrics = wsod.evaluate(run.out, scenes)
    assert metrics["map_50"] == run.metrics["map_50"]


def test_paths_arrays_and_pil_images_give_the_same_boxes(run, scenes):
    path = scenes / FIRST_IMAGE
    first, *others = run.detector.predict([path, Image.open(path), np.asarray(Image.open(path))], 0)
    assert all(np.array_equal(other.boxes, first.boxes) for other in others)
    assert set(first.labels) <= set(run.detector.classes)
    assert run.detector.predict(np.zeros((1, 1, 3), np.uint8), 0).boxes.max() <= 1


def test_model_directory_is_self_contained_and_checked(run, tmp_path):
    model = shutil.copytree(run.out / "model", tmp_path / "model")
    script = (
        f"import sys, numpy, wsod; boxes = wsod.load({str(model)!r})"
        ".predict(numpy.zeros((30, 40, 3), 'uint8'), 0);"
        "print(len(boxes) > 0, {'ray', 'mlflow', 'zarr'} & sys.modules.keys())"
    )
    empty = {"WSOD_HOME": str(tmp_path / "none"), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=empty) == b"True set()\n"
    (model / "head.safetensors").write_bytes(b"\0" * 100)
    with pytest.raises(wsod.WsodError, match=r"head.safetensors is damaged"):
        wsod.load(model)
    (model / "model.json").write_text('{"format": 99}')
    with pytest.raises(wsod.WsodError, match="format 99"):
        wsod.load(model)


def test_no_ground_truth_box_reaches_training(run, scenes, tmp_path, monkeypatch):
    scrambled, rng = shutil.copytree(scenes, tmp_path / "scrambled"), random.Random(0)

    def scramble_coordinate(match):
        return f"{match[1]}>{rng.randint(1, 100) + (120 if match[1] == 'max' else 0)}<"

    for file in scrambled.glob("Annotations/*.xml"):
        file.write_text(re.sub(r"(min|max)>\d+<", scramble_coordinate, file.read_text()))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{os.environ['WSOD_HOME']}/mlflow.db")
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "cache"))  # every stage runs again
    other = wsod.run(scrambled, tmp_path / "out", settings=DENSE_SETTINGS)
    assert read_head(other) == read_head(run)
    assert other.metrics["splits"]["trainval"] != run.metrics["splits"]["trainval"]


def test_tags_alone_train_and_are_escaped_in_the_report(run, scenes, cache_directory, tmp_path):
    data = write_tagged_images(scenes, tmp_path / "data", {"ball": "<b>=1+1"})
    token_files = get_modification_times(cache_directory / "tokens")
    tagged_run = wsod.run(data, tmp_path / "out", settings=QUICK_SETTINGS)
    assert (tagged_run.metrics["map_50"], tagged_run.metrics["corloc"]) == (None, None)
    assert tagged_run.metrics["tag_map"] > 0
    assert "<b>=1+1" in tagged_run.detector.classes
    assert "&lt;b&gt;=1+1" in tagged_run.report.read_text()
    assert "<b>=" not in tagged_run.report.read_text()
    assert get_modification_times(cache_directory / "tokens") == token_files


def test_train_encodes_only_the_training_split(run, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{os.environ['WSOD_HOME']}/mlflow.db")
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "cache"))
    wsod.run(scenes, tmp_path / "out", settings=QUICK_SETTINGS, score=False)
    images = read_dataset(scenes).get_split_images("trainval")
    expected = {compute_hash((scenes / image.name).read_bytes()) for image in images}
    assert read_encoded_digests(tmp_path / "cache") == expected


def test_every_self_training_iteration_requests_the_workers(scenes, tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr(
        RayExecutor, "allocate_workers", lambda executor, *_: requests.append(executor.workers)
    )
    settings = DENSE_SETTINGS | {"retrain.rounds": 3, "seed": 7}  # no teacher is cached for it
    wsod.run(scenes, tmp_path, settings=settings, workers=2, score=False)
    assert requests == [2, 2, 2]


def test_rerun_keeps_the_results_and_a_new_model_removes_them(run, scenes, tmp_path):
    out = shutil.copytree(run.out, tmp_path / "out")
    checkpoints = [*out.glob("checkpoints/*.safetensors")]
    modification_times = [path.stat().st_mtime_ns for path in checkpoints]
    wsod.run(scenes, out, settings=DENSE_SETTINGS, score=False)
    assert [path.stat().st_mtime_ns for path in checkpoints] == modification_times
    assert read_json_file(out / "metrics.json") == run.metrics
    wsod.run(scenes, out, settings=QUICK_SETTINGS, score=False)
    assert not [*out.glob("metrics.json"), *out.glob("report.html"), *out.glob("detections/*")]


@pytest.mark.parametrize(
    ("small_area", "max_images", "expected_patch_count", "expected_note"),
    [(2, 17, 80, "=80 is used"), (2, 16, 48, "=80 would find more"), (0, 17, 48, "")],
)
def test_few_images_of_small_objects_get_more_patches(
    scenes,
    tmp_path,
    monkeypatch,
    capsys,
    small_area,
    max_images,
    expected_patch_count,
    expected_note,
):
    monkeypatch.setattr("wsod.workflows.training.SMALL_AREA", small_area)
    monkeypatch.setattr("wsod.workflows.training.MAX_HIGH_RESOLUTION_IMAGES", max_images)
    automatic, explicit = (
        wsod.run(scenes, tmp_path / key, settings=QUICK_SETTINGS | {key: value}, score=False)
        for key, value in (("retrain.small_cells", 80), ("trunk.cells", expected_patch_count))
    )
    assert automatic.detector.settings.trunk.cells == expected_patch_count
    assert read_head(automatic) == read_head(explicit)
    stderr = capsys.readouterr().err
    assert stderr.count("seem small") == bool(expected_note)
    assert expected_note in stderr


@pytest.mark.parametrize("names", [("x/photos", "y/photos"), ("birds.2024", "birds.2025")])
def test_data_sets_with_similar_names_get_distinct_default_directories(
    scenes, tmp_path, monkeypatch, names
):
    monkeypatch.chdir(tmp_path)
    first, second = (shutil.copytree(scenes, tmp_path / name) for name in names)
    first_run = wsod.run(first, settings=QUICK_SETTINGS, score=False)
    head = read_head(first_run)
    second_run = wsod.run(second, settings=QUICK_SETTINGS | {"train.steps": 3}, score=False)
    assert first_run.out == tmp_path / "runs" / first.name
    assert read_head(first_run) == head != read_head(second_run)
    assert wsod.run(second, settings=QUICK_SETTINGS, score=False).out == second_run.out


def test_brackets_in_the_data_name_are_not_a_glob(run, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run.out, tmp_path / "runs" / "photos 2")
    shutil.copytree(scenes, "photos [2024]")
    new_run = wsod.run("photos [2024]", settings=QUICK_SETTINGS)
    assert new_run.out == tmp_path / "runs" / "photos [2024]"
    expected = read_json_file(new_run.out / "model" / "model.json")
    assert read_logged_metadata(new_run.metrics["mlflow_run"]) == expected


def test_latin1_names_work_from_run_to_predict(scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b"caf\xe9")
    for index, image in enumerate(read_dataset(scenes).images):
        (directory := tmp_path / name / image.tags[0]).mkdir(parents=True, exist_ok=True)
        shutil.copy(image.url, directory / f"{name}{index}.jpg")
    run = wsod.run(name, settings=QUICK_SETTINGS)
    assert run.out == tmp_path / "runs" / name
    assert run.metrics["tag_map"] > 0
    assert "caf" in run.report.read_text(encoding="utf-8")
    expected = read_json_file(run.out / "model" / "model.json")
    assert read_logged_metadata(run.metrics["mlflow_run"]) == expected
    assert "without logging" not in capsys.readouterr().err
    assert wsod.run(name, settings=QUICK_SETTINGS, score=False).out == run.out
    for format in ("coco", "voc", "yolo"):
        assert wsod.label(run.out, name, f"{name}-{format}", format)["images"] == 23
    assert wsod.predict(run.out, name, f"{name}-boxes/{name}.json", draw=True) == 23
    assert len(list((tmp_path / f"{name}-boxes" / name).rglob("*.jpg"))) == 23


def test_truncated_run_history_does_not_block_training(
    run, scenes, cache_directory, tmp_path, monkeypatch, capsys
):
    (tmp_path / "mlflow.db").write_bytes((cache_directory / "mlflow.db").read_bytes()[:5000])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    new_run = wsod.run(scenes, tmp_path / "out", settings=DENSE_SETTINGS)
    assert (new_run.metrics["map_50"], new_run.metrics["mlflow_run"]) == (
        run.metrics["map_50"],
        None,
    )
    assert f"cannot open the MLflow database {tmp_path}/mlflow.db" in capsys.readouterr().err
