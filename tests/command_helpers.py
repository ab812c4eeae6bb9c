"""Running the command line in child processes, and inspecting what commands leave behind."""

import ipaddress
import json
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from conftest import WSOD_COMMAND

import wsod
from wsod.data.layouts import read_dataset
from wsod.runtime.executor import RayExecutor
from wsod.stages.executor import LocalExecutor

FIRST_IMAGE = "JPEGImages/generated-00000.jpg"


def run_cli(*arguments, **options):
    command = [*WSOD_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def check_cli(*arguments, **options):
    result = run_cli(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def list_process_tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def kill_process_tree(process):
    for member in list_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def list_listening_addresses(process):
    pids = {member.pid for member in list_process_tree(process)}
    return {
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for connection in psutil.net_connections("tcp")
        if connection.pid in pids and connection.status == "LISTEN"
    }


def wait_until(condition, process, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_tagged_images(scenes, directory, aliases=()):
    """Write the scenes with a ``tags.csv``, and with neither boxes nor splits."""
    shutil.copytree(scenes / "JPEGImages", directory)
    rows = ["image,tags"]
    for image in read_dataset(scenes).images:
        tags = (dict(aliases).get(tag, tag) for tag in image.tags)
        rows.append(f"{Path(image.name).name},{';'.join(tags)}")
    (directory / "tags.csv").write_text("\n".join(rows) + "\n")
    return directory


def read_json_file(path):
    return json.loads(Path(path).read_text())


def get_modification_times(*directories):
    files = (file for directory in directories for file in directory.rglob("*") if file.is_file())
    return {file: file.stat().st_mtime_ns for file in files}


def read_encoded_digests(cache_directory):
    """Return the content hashes of the images whose tokens are cached."""
    listings = cache_directory.glob("tokens/*/images-*.json")
    return {digest for path in listings for digest in read_json_file(path)["images"]}


def open_mlflow():
    import mlflow

    return mlflow.MlflowClient(f"sqlite:///{os.environ['WSOD_HOME']}/mlflow.db")


def get_logged_steps(run_id, metric):
    return sorted(point.step for point in open_mlflow().get_metric_history(run_id, metric))


def read_logged_metadata(run_id):
    """Return the ``model.json`` of the model that an MLflow run stores."""
    return read_json_file(open_mlflow().download_artifacts(run_id, "model/data/model/model.json"))


def run_without_ray(*arguments, **options):
    """Call ``wsod.run`` as the ``without_ray`` fixture would, for fixtures of a wider scope."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RayExecutor, "run_blocks", LocalExecutor.run_blocks)
        monkeypatch.setattr(RayExecutor, "allocate_workers", lambda *arguments: None)
        return wsod.run(*arguments, **options)
