import itertools
import json
import os
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from upath import UPath

from wsod import WsodError
from wsod.data.provenance import TrainingProvenance
from wsod.storage import compute_hash, write_atomic
from wsod.storage.outputs import choose_run_directory, claim_outputs, read_receipt

RUN_PATTERNS = ["model/", "metrics.json", "report.html", "detections/"]
REPORT_HEADER = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>wsod: a</title>'
COCO = '{"info": {"description": "Model-labelled by wsod"}, "images": []}'


@pytest.fixture(params=["local", "remote"])
def directory(request, tmp_path):
    """A directory whose name, as a glob, would match its sibling ``photos 2``."""
    root = UPath(tmp_path if request.param == "local" else f"memory://{uuid.uuid4().hex}")
    return root / "photos [2024]"


def claim_run(directory, source=None):
    return claim_outputs(directory, RUN_PATTERNS, command="run", source=source)


def write_run(directory, source=None):
    with claim_run(directory, source) as outputs:
        outputs.write_files({"model/head.safetensors": b"weights", "metrics.json": "{}"})


def write_files(directory, files):
    for name, content in files.items():
        write_atomic(directory / name, content)


def test_the_same_command_replaces_its_own_files(directory):
    write_run(directory)
    write_files(directory, {"model/notes.txt": "mine"})
    with claim_run(directory) as outputs:
        outputs.write_file("metrics.json", "new")
        outputs.remove_files("model/", "report.html")
    assert (directory / "metrics.json").read_text() == "new"
    assert [file.name for file in (directory / "model").iterdir()] == ["notes.txt"]
    snapshot = json.loads((directory / ".wsod-outputs.json").read_text())
    assert snapshot["files"] == read_receipt(directory)
    assert snapshot["files"]["metrics.json"] == [compute_hash(b"{}"), compute_hash(b"new")]


def test_removal_does_not_expand_globs(directory):
    write_run(sibling := directory.with_name("photos 2"))
    write_run(directory)
    with claim_run(directory) as outputs:
        outputs.remove_files("model/")
    assert not (directory / "model/head.safetensors").exists()
    assert (sibling / "model/head.safetensors").exists()


@pytest.mark.parametrize("name", ["report.html", "model/weights.pt", "model"])
def test_a_users_file_is_refused_before_any_work(directory, name):
    write_files(directory, {name: "mine"})
    with pytest.raises(WsodError, match=f"{name} is a file that wsod did not write"):
        claim_run(directory).__enter__()
    assert len(list(directory.iterdir())) == 1


def test_a_users_directory_is_refused_through_a_symlink(tmp_path):
    write_files(directory := UPath(tmp_path), {"elsewhere/weights.pt": "mine"})
    (tmp_path / "model").symlink_to("elsewhere")
    with pytest.raises(WsodError, match=r"model/weights\.pt is a file that wsod did not write"):
        claim_run(directory).__enter__()


def test_an_edit_during_the_command_is_preserved(directory):
    write_run(directory)
    with claim_run(directory) as outputs:
        write_files(directory, {"metrics.json": "edited", "report.html": "mine"})
        with pytest.raises(WsodError, match="was edited since"):
            outputs.remove_files("model/", "metrics.json")
        with pytest.raises(WsodError, match="did not write"):
            outputs.write_files({"model/head.safetensors": b"new", "report.html": "new"})
    assert (directory / "model/head.safetensors").read_bytes() == b"weights"
    with pytest.raises(WsodError, match=r"metrics\.json was edited since"):
        claim_run(directory).__enter__()


def test_another_commands_output_is_refused(directory):
    write_run(directory)
    with pytest.raises(WsodError, match="is an output of wsod run"):
        claim_outputs(directory, ["metrics.json"], command="localize").__enter__()


def test_an_unwritable_directory_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WsodError, match="cannot write to the directory"):
        claim_run(UPath(tmp_path / "file" / "run")).__enter__()


def test_overlapping_claims_exclude_each_other(directory):
    with claim_run(directory), pytest.raises(WsodError, match="another wsod command is writing"):
        claim_outputs(directory, ["results.csv", "model/"], command="tune").__enter__()
    write_run(directory)


def test_a_claim_from_another_machine_takes_over(tmp_path, monkeypatch):
    directory = UPath(f"memory://{uuid.uuid4().hex}/run")
    with pytest.raises(WsodError, match="has taken over"), claim_run(directory):
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # other local lock files
        write_run(directory)
    assert "metrics.json" in read_receipt(directory)


def test_the_lock_is_released_when_its_process_is_killed(tmp_path):
    script = (
        "import sys; from upath import UPath; from wsod.storage.outputs import claim_outputs\n"
        "with claim_outputs(UPath(sys.argv[1]), ['metrics.json'], command='run') as outputs:\n"
        "    outputs.write_file('metrics.json', 'partial'); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(WsodError, match="another wsod command is writing"):
            write_run(UPath(tmp_path))
        process.kill()
    write_run(UPath(tmp_path))
    assert (tmp_path / "metrics.json").read_text() == "{}"


def test_concurrent_commands_on_different_files_share_a_receipt(tmp_path):
    def write_predictions(name):
        with claim_outputs(UPath(tmp_path), [name], command="predict") as outputs:
            outputs.write_file(name, name)

    names = [f"{index}.json" for index in range(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write_predictions, names))
    assert read_receipt(UPath(tmp_path)) == {name: [compute_hash(name.encode())] for name in names}


def test_a_command_resumes_after_any_interrupted_step(tmp_path, monkeypatch):
    """Each copy of the directory, taken before a rename or deletion, is what a kill would leave."""
    directory, counter = UPath(tmp_path / "run"), itertools.count()

    def copy_before(function):
        def wrapper(*args, **kwargs):
            shutil.copytree(directory, tmp_path / f"copy-{next(counter)}")
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "remove"):
            patch.setattr(os, name, copy_before(getattr(os, name)))
        for version in "12":
            with claim_run(directory) as outputs:
                outputs.write_files({"metrics.json": version, "model/head.safetensors": version})
                outputs.write_file("metrics.json", version * 2)
    assert next(counter) > 20
    for copy in tmp_path.glob("copy-*"):
        write_run(UPath(copy))


def test_the_cost_of_a_write_does_not_grow_with_the_receipt(tmp_path):
    with claim_outputs(UPath(tmp_path), ["images/"], command="predict") as outputs:
        snapshot = (tmp_path / ".wsod-outputs.json").read_bytes()
        for index in range(100, 200):
            outputs.write_file(f"images/{index}", b"", durable=False)
        assert (tmp_path / ".wsod-outputs.json").read_bytes() == snapshot
        assert len({path.stat().st_size for path in tmp_path.glob("*/journal/*")}) == 1
    assert len(read_receipt(UPath(tmp_path))) == 100
    assert not list(tmp_path.glob("*/journal/*"))


@pytest.mark.parametrize("content", ["", '{"format": 1, "files": {"me', "[1]", '{"files": 3}'])
def test_a_damaged_receipt_protects_every_file(directory, content):
    write_run(directory)
    write_files(directory, {".wsod-outputs.json": content, ".wsod-labels.json": '{"a": ['})
    assert read_receipt(directory) == {}
    with pytest.raises(WsodError, match=r"according to \.wsod-outputs\.json: move or delete it"):
        claim_run(directory).__enter__()


def test_the_label_receipt_of_release_0_5_0_is_read(directory):
    receipt = {"annotations.json": [compute_hash(b"old")]}
    write_files(directory, {".wsod-labels.json": json.dumps(receipt), "annotations.json": "old"})
    assert read_receipt(directory) == receipt
    with pytest.raises(WsodError, match="is an output of wsod label"):
        claim_outputs(directory, ["annotations.json"], command="predict").__enter__()
    with claim_outputs(directory, ["annotations.json"], command="label") as outputs:
        outputs.write_file("annotations.json", "new")


def create_legacy_files(command, source="/data"):
    """Return the working file and the outputs of a directory from release 0.5.0."""
    checksum, key = {"digest": compute_hash(b"weights")}, "0" * 24
    model = {
        "model/model.json": json.dumps({"format": 4, "classes": [], "head": checksum}, indent=2),
        "model/head.safetensors": "weights",
    }
    return {
        "run": (
            f"checkpoints/{key}.safetensors",
            model
            | {
                "metrics.json": json.dumps({"map_50": 1, "mlflow_run": ""}, indent=2),
                "report.html": f"{REPORT_HEADER}\n(split <code>train</code>) of {source}.\n",
                "detections/test.json": COCO,
            },
        ),
        "tune": (
            "trials/01234567.mlflow",
            model | {"results.csv": "name,seed,status,map_50", "report.html": REPORT_HEADER},
        ),
        "localize": (
            f"objects-{key}.zarr/store.json",
            {
                "metrics.json": json.dumps({"images": 1, "seconds": {}}, indent=2),
                "boxes.json": COCO,
                "overlays/000000-a.wsod.jpg": "",
            },
        ),
        "pretrain": (
            f"checkpoints/{key}.safetensors",
            {
                "metrics.json": json.dumps({"encoder": "", "seconds": {}}, indent=2),
                "encoder/encoder.json": json.dumps({"format": 1, "trunk": checksum}, indent=2),
                "encoder/trunk.safetensors": "weights",
            },
        ),
    }[command]


@pytest.mark.parametrize("command", ["run", "tune", "localize", "pretrain"])
def test_a_directory_of_release_0_5_0_resumes(directory, command):
    working_file, files = create_legacy_files(command)
    write_files(directory, files)
    with pytest.raises(WsodError, match="did not write"):  # the user copied these files here
        claim_outputs(directory, list(files), command=command).__enter__()
    write_files(directory, {working_file: ""})
    with pytest.raises(WsodError, match=f"is an output of wsod {command}"):
        claim_outputs(directory, list(files), command="predict").__enter__()
    with claim_outputs(directory, ["other.json"], command="predict"):
        pass
    with claim_outputs(directory, list(files), command=command) as outputs:
        outputs.write_files(dict.fromkeys(files, "new"))


@pytest.mark.parametrize("name", create_legacy_files("run")[1])
def test_a_users_file_in_a_directory_of_release_0_5_0_is_refused(directory, name):
    working_file, files = create_legacy_files("run")
    write_files(directory, files | {working_file: "", name: "mine"})
    with pytest.raises(WsodError, match=name):
        claim_run(directory).__enter__()


def test_different_data_sets_get_different_run_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = {}
    for data in ("x/photos", "y/photos", "birds.2024", "birds.2025", "a" * 255, "x/" + "a" * 255):
        (tmp_path / data).mkdir(parents=True)
        directories[data] = choose_run_directory(data)
        with suppress(KeyboardInterrupt), claim_run(directories[data], data):
            raise KeyboardInterrupt
    assert len(set(directories.values())) == 6
    assert directories["x/photos"] == UPath(tmp_path / "runs/photos")
    assert directories["birds.2025"] == UPath(tmp_path / "runs/birds.2025")
    assert {data: choose_run_directory(data) for data in directories} == directories
    assert choose_run_directory("x/photos/tags.csv") == directories["x/photos"]
    shutil.rmtree(directories["x/photos"])
    assert choose_run_directory("y/photos") == directories["y/photos"]
    assert choose_run_directory("x/photos/*.jpg", "-objects").name == "photos-objects"
    assert choose_run_directory("x/photos", name="ablation").name == "ablation"


def test_a_run_directory_of_release_0_5_0_is_chosen_for_its_own_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("birds", "birds.2024"):
        (tmp_path / name).mkdir()
    working_file, files = create_legacy_files("run", tmp_path / "birds.2024/tags.csv")
    write_files(directory := UPath(tmp_path / "runs/birds"), files | {working_file: ""})
    assert choose_run_directory("birds.2024") == directory
    assert choose_run_directory("birds") != directory


@pytest.mark.parametrize("command", ["run", "tune", "localize", "pretrain"])
def test_outputs_are_recognized_by_content_if_the_receipt_is_truncated(directory, command):
    working_file, files = create_legacy_files(command)
    if "model/model.json" in files:
        files["model/provenance.json"] = TrainingProvenance(train_split="train").to_bytes()
    write_files(directory, files | {working_file: "", ".wsod-outputs.json": '{"format": 1, "fi'})
    write_files(directory, {"notes.txt": "mine"})
    with claim_outputs(directory, list(files), command=command) as outputs:
        outputs.write_files(dict.fromkeys(files, "new"))
        with pytest.raises(WsodError, match="did not write"):
            outputs.write_file("notes.txt", "new")


@pytest.mark.parametrize("data", ["birds", "birds.2024"])
@pytest.mark.parametrize(
    ("model_name", "is_resumed"), [("", True), ("first", True), ("encoder", False)]
)
def test_an_interrupted_run_of_release_0_5_0_is_resumed_unless_it_has_a_result(
    tmp_path, data, model_name, is_resumed
):
    (tmp_path / data).mkdir()
    working_file, files = create_legacy_files("pretrain")
    write_files(directory := UPath(tmp_path / "runs/birds-encoder"), {working_file: ""})
    for name in ("encoder.json", "trunk.safetensors") if model_name else ():
        write_files(directory, {f"{model_name}/{name}": files[f"encoder/{name}"]})
    chosen = choose_run_directory(tmp_path / data, "-encoder", parent=tmp_path)
    assert (chosen == directory) == is_resumed
