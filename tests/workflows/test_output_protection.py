"""No command replaces a file that it did not write, and each can replace its own."""

import shutil
import tarfile
from pathlib import Path

import pytest
from command_helpers import FIRST_IMAGE, get_logged_steps, read_json_file, run_without_ray
from conftest import CONTRACAM_SETTINGS, DENSE_SETTINGS
from layout_helpers import write_text

import wsod

pytestmark = pytest.mark.usefixtures("without_ray")
QUICK_SETTINGS = DENSE_SETTINGS | {"retrain.rounds": 1}
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def run(scenes, tmp_path_factory):
    return run_without_ray(scenes, tmp_path_factory.mktemp("run"), settings=QUICK_SETTINGS)


@pytest.fixture
def run_directory(run, tmp_path):
    return shutil.copytree(run.out, tmp_path / "run")


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("run", "report.html"),
        ("run", "metrics.json"),
        ("run", "model/model.json"),
        ("tune", "results.csv"),
        ("localize", "boxes.json"),
        ("pretrain", "encoder/encoder.json"),
        ("predict", "annotations.json"),
        ("predict", "annotations/generated-00000.jpg.wsod.jpg"),
        ("label", "review.csv"),
        ("export", "model.onnx"),
    ],
)
def test_command_refuses_to_replace_a_users_file(run, scenes, tmp_path, command, file_name):
    path = write_text((out := tmp_path / "out") / file_name, "mine")
    calls = {
        "run": lambda: wsod.run(scenes, out, settings=QUICK_SETTINGS),
        "tune": lambda: wsod.tune("table6", scenes, out),
        "localize": lambda: wsod.localize(scenes, out, settings=CONTRACAM_SETTINGS),
        "pretrain": lambda: wsod.pretrain(scenes, out),
        "predict": lambda: wsod.predict(
            run.out, scenes / FIRST_IMAGE, out / "annotations.json", draw=True
        ),
        "label": lambda: wsod.label(run.out, scenes, out),
        "export": lambda: wsod.export(run.out, out / "model.onnx"),
    }
    with pytest.raises(wsod.WsodError, match=f"{file_name} is a file that wsod did not write"):
        calls[command]()
    assert {file: file.read_text() for file in out.rglob("*") if file.is_file()} == {path: "mine"}


def test_predict_does_not_replace_labels(run, scenes, tmp_path):
    wsod.label(run.out, scenes, tmp_path)
    with pytest.raises(wsod.WsodError, match="is an output of wsod label"):
        wsod.predict(run.out, scenes / FIRST_IMAGE, tmp_path / "annotations.json")


@pytest.mark.parametrize("file_name", ["boxes.json", "detections.json", "detections/new.json"])
def test_labels_and_predictions_in_a_run_directory_survive_a_new_run(
    run_directory, scenes, file_name
):
    before = set(run_directory.rglob("*"))
    wsod.label(run_directory, scenes, run_directory)
    wsod.predict(run_directory, scenes / FIRST_IMAGE, run_directory / file_name, draw=True)
    paths = set(run_directory.rglob("*.*")) - before
    added = {path: path.read_bytes() for path in paths if path.suffix in (".json", ".csv", ".jpg")}
    with pytest.raises(wsod.WsodError, match="is an output of wsod run"):
        wsod.predict(run_directory, scenes / FIRST_IMAGE, run_directory / "metrics.json")
    wsod.run(scenes, run_directory, settings=QUICK_SETTINGS | {"train.steps": 2})
    assert run_directory / file_name in added
    assert {path: path.read_bytes() for path in added} == added


def test_truncated_receipt_gives_a_message_and_loses_no_file(run, scenes, tmp_path):
    wsod.label(run.out, scenes, tmp_path)
    content, receipt = (tmp_path / "annotations.json").read_bytes(), tmp_path / ".wsod-outputs.json"
    receipt.write_bytes(receipt.read_bytes()[:20])
    with pytest.raises(wsod.WsodError, match=f"according to {receipt.name}"):
        wsod.label(run.out, scenes, tmp_path, min_score=0)
    assert (tmp_path / "annotations.json").read_bytes() == content


def test_run_of_release_0_5_0_resumes_in_its_directory(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "run-0.5.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    expected = read_json_file(tmp_path / "run" / "model" / "model.json")["head"]
    monkeypatch.delattr("wsod.training.job.TrainingJob.train_on_device")  # no step is repeated
    settings = {"recipe": "wstdn"} | read_json_file(tmp_path / "settings.json")
    run = wsod.run("scenes", "run", settings=settings)
    assert read_json_file(run.out / "model" / "model.json")["head"] == expected
    assert read_json_file(run.out / "metrics.json") == run.metrics
    assert get_logged_steps(run.metrics["mlflow_run"], "loss/total") == [10]
