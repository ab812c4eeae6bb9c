"""Sweeps on a real Ray Tune and MLflow, and MLflow's UI in a real browser."""

import csv
import json
import shutil
import socket
import subprocess
from pathlib import Path
from statistics import fmean, median

import pytest
import yaml
from command_helpers import (
    FIRST_IMAGE,
    get_logged_steps,
    kill_process_tree,
    list_listening_addresses,
    open_mlflow,
    read_encoded_digests,
    read_json_file,
    run_cli,
    run_without_ray,
    wait_until,
    write_tagged_images,
)
from conftest import DENSE_SETTINGS, WSOD_COMMAND, WSTDN_SETTINGS, require

import wsod
from wsod.config.recipes import parse_overrides, resolve_settings
from wsod.data.layouts import read_dataset
from wsod.runtime.capacity import ResourceAllocation
from wsod.runtime.executor import RayExecutor
from wsod.stages.executor import LocalExecutor
from wsod.storage import compute_hash

pytestmark = pytest.mark.usefixtures("ray")
QUICK_SETTINGS = DENSE_SETTINGS | {"retrain.rounds": 1}
ROWS = {
    "plain": None,
    "=<b>wide": {"head.width": 48},
    "diverges": {"train.lr": 1e30, "train.clip": None, "train.optimizer": "sgd"},
}
SPEC = {
    "settings": WSTDN_SETTINGS,
    "rows": ROWS,
    "seeds": [0, 1],
    "points": 2,
    "published": {"plain": {"map_50": 54.7}},
}


def run_sweep(spec, data, out):
    """Only the trials run on Ray: starting actors for the shared stages would take longer."""
    (path := out.with_suffix(".yaml")).write_text(yaml.safe_dump(spec, sort_keys=False))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RayExecutor, "run_blocks", LocalExecutor.run_blocks)
        monkeypatch.setattr(RayExecutor, "allocate_workers", lambda *arguments: None)
        return wsod.tune(path, data, out)


def read_records(out):
    return {path: read_json_file(path) for path in Path(out).glob("trials/*/trial.json")}


@pytest.fixture
def serial_trials(monkeypatch):
    allocation = ResourceAllocation(workers=1, cpus=1, gpus=0)
    monkeypatch.setattr("wsod.runtime.tuning.allocate_resources", lambda **options: allocation)


@pytest.fixture(scope="module")
def result(ray, scenes, tmp_path_factory):
    return run_sweep(SPEC, scenes, tmp_path_factory.mktemp("sweep") / "my-sweep")


def test_failed_trial_does_not_end_the_sweep(result):
    with open(f"{result['out']}/results.csv") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:4] == ["name", "seed", "status", "map_50"]
    assert [row["status"] for row in rows] == ["finished"] * 4 + ["failed"] * 2
    assert (rows[2]["name"], rows[2]["head.width"], rows[3]["seed"]) == ("'=<b>wide", "48", "1")
    assert "diverged" in rows[4]["error"]
    means = [fmean(float(row["map_50"]) for row in seeds) for seeds in (rows[:2], rows[2:4])]
    assert result["score"] == pytest.approx(max(means), abs=0.01)
    page = Path(result["out"], "report.html").read_text()
    assert "=&lt;b&gt;wide" in page
    assert "=<b>" not in page
    assert "<td>54.7" in page
    assert page.count("<img") == 3


def test_sweep_does_not_encode_the_test_split(result, scenes, cache_directory):
    images = read_dataset(scenes).get_split_images("trainval")
    expected = {compute_hash(Path(image.url).read_bytes()) for image in images}
    assert read_encoded_digests(cache_directory) == expected


def test_mlflow_has_a_child_run_per_trial_and_the_best_model(result, scenes):
    import mlflow

    parent = open_mlflow().get_run(result["mlflow_run"])
    assert parent.data.metrics["best/map_50"] == result["score"]
    query = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    runs = open_mlflow().search_runs([parent.info.experiment_id], query)
    children = {run.info.run_name: run for run in runs}
    assert len(children) == 6
    child = children["plain, seed 1"]
    assert get_logged_steps(child.info.run_id, "map_50") == [15, 30]
    assert any("/ap_50/" in name for name in child.data.metrics)
    logged = resolve_settings(None, parse_overrides(map("=".join, child.data.params.items())))
    splits = {"data.train_split": "trainval-fit", "data.test_split": "trainval-held"}
    assert logged == resolve_settings(None, WSTDN_SETTINGS | splits | {"seed": 1})
    model = mlflow.pyfunc.load_model(f"{parent.info.artifact_uri}/model")
    assert list(model.predict([str(scenes / FIRST_IMAGE)]))[:2] == ["image", "label"]


def test_resumed_sweep_repeats_only_interrupted_and_damaged_trials(result, scenes, tmp_path):
    records = read_records(out := shutil.copytree(result["out"], tmp_path / "out"))
    interrupted, damaged, *intact = (p for p in records if records[p]["status"] == "finished")
    shutil.rmtree(interrupted.parent / "checkpoints")
    first_point = {"status": "running", "points": records[interrupted]["points"][:1]}
    interrupted.write_text(json.dumps(records[interrupted] | first_point))
    damaged.write_bytes(damaged.read_bytes()[:50])
    modification_times = [path.stat().st_mtime_ns for path in intact]
    spec = SPEC | {"rows": {name: ROWS[name] for name in ("plain", "=<b>wide")}}
    assert run_sweep(spec, scenes, out)["score"] == result["score"]
    assert read_json_file(interrupted)["points"] == records[interrupted]["points"]
    assert read_json_file(damaged)["points"] == records[damaged]["points"][1:]
    assert [path.stat().st_mtime_ns for path in intact] == modification_times


@pytest.mark.usefixtures("serial_trials")
def test_asha_stops_the_trials_below_the_median_of_earlier_ones(scenes, tmp_path):
    grid = {"train.lr": [3e-3, 1e-8, 2e-3, 1e-7]}
    spec = {
        "settings": QUICK_SETTINGS,
        "grid": grid,
        "asha": True,
        "points": 2,
        "metric": "region_map",
    }
    rows = run_sweep(spec, scenes, tmp_path / "out")["trials"]
    records = {record["name"]: record for record in read_records(tmp_path / "out").values()}
    scores = [records[row["name"]]["points"][0]["region_map"] for row in rows]
    is_weak = [index > 0 and score < median(scores[:index]) for index, score in enumerate(scores)]
    assert any(is_weak)
    expected = [("stopped", 10) if weak else ("finished", 20) for weak in is_weak]
    assert [(row["status"], row["step"]) for row in rows] == expected


def test_optuna_tunes_on_tags_alone_and_resumes(scenes, tmp_path):
    data, out = write_tagged_images(scenes, tmp_path / "data"), tmp_path / "out"
    space = {"train.lr": {"low": 1e-5, "high": 0.01, "log": True}, "train.batch": [4, 6]}
    spec = {"settings": QUICK_SETTINGS, "optuna": space, "samples": 2}
    first = run_sweep(spec, data, out)
    assert first["metric"] == "region_map"
    assert [row["status"] for row in first["trials"]] == ["finished"] * 2
    assert run_sweep(spec, data, out) == first
    extended = run_sweep(spec | {"samples": 3}, data, out)["trials"]
    assert len({row["name"] for row in extended}) == 3
    assert all(row in extended for row in first["trials"])


def test_sweep_of_small_objects_keeps_the_higher_resolution(scenes, tmp_path, monkeypatch):
    def run_in_process(sweep, run_trial, on_end, directory, configs):
        for config in configs:
            run_trial(config, None, lambda score: None)

    monkeypatch.setattr("wsod.sweeps.search.run_trials", run_in_process)
    monkeypatch.setattr("wsod.workflows.training.SMALL_AREA", 2)
    settings = DENSE_SETTINGS | {"retrain.small_cells": 80}
    result = run_sweep({"settings": settings, "rows": {"a": None}}, scenes, tmp_path / "out")
    assert wsod.load(result["out"]).settings.trunk.cells == 80
    assert get_logged_steps(result["trials"][0]["mlflow_run"], "iteration_1/loss/total")


def test_trial_with_two_workers_gives_the_same_model(scenes, tmp_path):
    spec = {"settings": QUICK_SETTINGS, "rows": {"a": None}, "workers": 2}
    out = run_sweep(spec, scenes, tmp_path / "out")["out"]
    settings = QUICK_SETTINGS | {"data.train_split": "trainval-fit"}
    control = run_without_ray(scenes, tmp_path / "control", settings=settings, score=False)
    actual, expected = (
        wsod.load(path).predict(scenes / FIRST_IMAGE, 0) for path in (out, control.out)
    )
    assert actual.scores[:5] == pytest.approx(expected.scores[:5], abs=2e-3)


def test_ui_shows_a_trials_metrics_and_detections(result, guarded):
    require(chromium := shutil.which("chromium"), "Chromium")
    from playwright.sync_api import expect, sync_playwright

    with socket.create_server(("127.0.0.1", 0)) as reserved:
        arguments = ["ui", "--port", str(reserved.getsockname()[1])]
        assert "--port" in run_cli(*arguments).stderr
    command = [*WSOD_COMMAND, *arguments]
    server = subprocess.Popen(command, env=guarded, stdout=subprocess.PIPE, text=True)
    try:
        url = server.stdout.readline().split()[-1]
        wait_until(lambda: list_listening_addresses(server), server)
        assert all(address.is_loopback for address in list_listening_addresses(server))
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
            page.set_default_timeout(120_000)
            page.goto(url)
            page.get_by_role("link", name="my-sweep").last.click()
            page.get_by_role("link", name="plain, seed 1").first.click()
            expect(page.get_by_text("map_50", exact=True).first).to_be_visible(timeout=120_000)
            page.get_by_role("tab", name="Artifacts").click()
            page.get_by_text("detections.wsod.jpg").first.click()
            page.wait_for_function("[...document.images].some(image => image.naturalWidth > 1000)")
    finally:
        kill_process_tree(server)
