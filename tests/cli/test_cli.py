"""The command line: in child processes, or in this one where only the printing matters."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from command_helpers import (
    FIRST_IMAGE,
    check_cli,
    kill_process_tree,
    list_listening_addresses,
    run_cli,
    wait_until,
)
from conftest import CONTRACAM_SETTINGS, DENSE_SETTINGS, ROOT, WSOD_COMMAND, format_overrides
from scoring_helpers import independent_scores
from typer.testing import CliRunner
from upath import UPath

import wsod
from wsod.cli import app
from wsod.training.checkpoint import read_checkpoint

IMPORT_PROFILING = {"PYTHONPROFILEIMPORTTIME": "1"}


def list_imported_modules(result):
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def read_fields(*arguments):
    """Run a command in this process, and return the fields that it prints."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    pairs = (line.partition("  ") for line in result.stdout.splitlines())
    return {name: value.strip() for name, _, value in pairs}


def test_version_option_prints_the_version():
    assert check_cli("--version").stdout == f"wsod {wsod.__version__}\n"


def test_no_arguments_print_the_help_without_heavy_imports():
    result = run_cli(env=os.environ | IMPORT_PROFILING)
    for expected in ("Usage: wsod", "--version", "Train a detector", "Like run, but stop"):
        assert expected in result.stdout + result.stderr
    assert not {"ray", "torch", "numpy", "pydantic"} & list_imported_modules(result)


def test_inspect_prints_json_and_imports_neither_ray_nor_torch(scenes):
    result = check_cli("inspect", scenes, "--json", env=os.environ | IMPORT_PROFILING)
    summary = json.loads(result.stdout)
    assert (summary["images"], summary["splits"]) == (23, {"test": 6, "trainval": 17})
    assert list(summary["tags"]) == ["ball", "crate", "star", "tree"]
    assert not {"ray", "torch"} & list_imported_modules(result)


def test_inspect_prints_a_table_with_literal_tags(scenes, tmp_path):
    assert read_fields("inspect", scenes)["(images)"].split() == ["23", "6", "17"]
    (tmp_path / "a.jpg").symlink_to(scenes / FIRST_IMAGE)
    tags = ["[bold]x", ":cat:", "long " * 40 + "tag"]
    (tmp_path / "tags.csv").write_text(f"image,tags\na.jpg,{';'.join(tags)}\n")
    assert set(tags) <= read_fields("inspect", tmp_path).keys()


@pytest.mark.parametrize(
    ("arguments", "expected_cause"),
    [
        (["run", "nowhere"], "nowhere does not exist"),
        (["run", "DATA", "train.epoch=3"], "train.epochs"),
        (["run", "DATA", "head.width=64"], "--recipe wstdn"),
        (["run", "DATA", "--recipe", "slow"], "no recipe 'slow'"),
        (["run", "DATA", "data.test_split=dev"], "no split 'dev'"),
        (["run", "DATA", "--out", "DATA/ImageSets/Main/test.txt"], "cannot write"),
        (["predict", "nowhere", "DATA", "--out", "found.json"], "nowhere is not a model"),
        (["eval", "nowhere", "DATA", "seed=1"], "seed cannot be changed"),
    ],
)
def test_invalid_input_gives_one_line_and_no_traceback(scenes, tmp_path, arguments, expected_cause):
    result = run_cli(*(word.replace("DATA", str(scenes)) for word in arguments), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert expected_cause in result.stderr


@pytest.mark.usefixtures("without_ray")
def test_each_command_prints_its_results(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides, model = format_overrides(DENSE_SETTINGS), tmp_path / "a" / "model"
    assert read_fields("prepare", scenes, *overrides).keys() == {"images", "manifest", "tokens"}
    assert read_fields("train", scenes, *overrides, "--out=a") == {"model": str(model)}
    assert not (tmp_path / "a" / "metrics.json").exists()
    run_fields = read_fields("run", scenes, *overrides, "--out=a")
    assert run_fields["CorLoc"].endswith(" on trainval")
    assert run_fields["mAP"] == f"{read_fields('eval', model, scenes)['mAP']} on test"
    assert read_fields("predict", model, scenes / FIRST_IMAGE, "--draw") == {
        "images": "1",
        "detections": "detections.json",
        "drawn": "detections/",
    }
    fields = read_fields("label", model, scenes, "--out=labels", "--min-score=0.25")
    assert (fields["threshold"], fields["review"]) == ("0.25", f"{tmp_path}/labels/review.csv")
    fields = read_fields("localize", scenes, *format_overrides(CONTRACAM_SETTINGS))
    assert fields["boxes.json"] == f"{tmp_path}/runs/{scenes.name}-objects/boxes.json"
    assert "label-free CorLoc on test" in fields


def test_killed_run_resumes_to_the_same_model_and_stays_on_loopback(scenes, tmp_path, guarded):
    settings = DENSE_SETTINGS | {
        "retrain.rounds": 1,
        "train.steps": 120,
        "train.checkpoint_seconds": 0,
    }
    command = ["train", str(scenes), *format_overrides(settings), "--workers=2", "--out"]
    process = subprocess.Popen([*WSOD_COMMAND, *command, tmp_path / "killed"], env=guarded)
    try:
        wait_until(lambda: list(tmp_path.glob("killed/.wsod-outputs.json")), process)
        second = run_cli(*command, tmp_path / "killed", env=guarded)
        wait_until(lambda: list(tmp_path.glob("killed/checkpoints/*.safetensors")), process)
        addresses = list_listening_addresses(process)
    finally:
        kill_process_tree(process)
    assert second.returncode == 1
    assert "another wsod command is writing" in second.stderr
    assert addresses
    assert all(address.is_loopback for address in addresses)
    [checkpoint_path] = tmp_path.glob("killed/checkpoints/*.safetensors")
    assert 0 < read_checkpoint(UPath(checkpoint_path)).step < 120

    for name in ("killed", "control"):
        check_cli(*command, tmp_path / name, env=guarded)
    resumed, control = (
        tmp_path / name / "model/head.safetensors" for name in ("killed", "control")
    )
    assert resumed.read_bytes() == control.read_bytes()


def test_wheel_runs_outside_the_checkout(scenes, tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=ROOT, check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:  # which installs a pure-Python wheel
        wheel.extractall(site := tmp_path / "site")
    assert "wsod = wsod.cli:main" in next(site.glob("*/entry_points.txt")).read_text()
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = (
        "from wsod.storage import find_bundled_files as find;"
        "print(find('datasets')['voc2007'], find('jobs')['table4'])"
    )
    paths = subprocess.check_output([sys.executable, "-c", script], text=True, **options).split()
    assert paths == [f"{site}/wsod/datasets/voc2007.yaml", f"{site}/wsod/jobs/table4.yaml"]
    result = check_cli("run", scenes, *format_overrides(DENSE_SETTINGS), "--out=out", **options)
    assert "mAP" in result.stdout
    assert str(tmp_path / "out" / "report.html") in result.stdout


def test_defaults_reach_74_map_on_voc_mini(shared, tmp_path):
    data, predictions = shared / "data" / "voc-mini", tmp_path / "predictions.json"
    check_cli("run", data, "--out", tmp_path)
    expected = independent_scores(shared, "test", tmp_path / "detections" / "test.json")
    assert expected["map_50"] >= 74
    metrics = json.loads(check_cli("eval", tmp_path / "model", data, "--json").stdout)
    assert metrics["split"] == "test"
    assert "VOC2007" in metrics["protocol"]
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=0.1)

    (images := tmp_path / "images").mkdir()
    for name in (data / "ImageSets" / "Main" / "test.txt").read_text().split():
        (images / f"{name}.jpg").symlink_to(data / "JPEGImages" / f"{name}.jpg")
    check_cli("predict", tmp_path / "model", images, "--out", predictions, "--min-score", 0)
    assert independent_scores(shared, "test", predictions) == pytest.approx(expected, abs=1)
