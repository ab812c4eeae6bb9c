"""Jobs on a real cluster whose nodes share no disk. WSOD_LONG_TESTS=1 adds the long tests."""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import yaml
from conftest import DENSE_SETTINGS, format_overrides, long_test, require

from cluster import CLIENT_IP, WORKER_NODES, Cluster
from wsod.data.scenes import write_scenes

S3_PREAMBLE = "import fsspec, json; s3 = fsspec.filesystem('s3');"
# These three depend on internal names: Ray's process titles, and the loss history of a run.
BUSY_ACTOR_TITLE = r"ray::BlockActor\.run_block"
TRAINING_WORKER_TITLE = "ray::RayTrainWorker"
HISTORY_PATTERN = "checkpoints/*.history.json"


@pytest.fixture(scope="module")
def cluster(scenes):
    require(shutil.which("weed") and shutil.which("ip") and os.geteuid() == 0, "weed, ip and root")
    with Cluster() as cluster:
        upload_directory(cluster, scenes, "s3://wsod/scenes")
        yield cluster


def upload_directory(cluster, directory, url):
    cluster.run_python(f"{S3_PREAMBLE} s3.put('{directory}/', '{url}/', recursive=True)")


def submit_job(cluster, directory, name, *options, job_spec=(), **variables):
    job_spec = {"data": "s3://wsod/scenes", "settings": DENSE_SETTINGS} | dict(job_spec)
    job_file = directory / f"{name}.yaml"
    job_file.write_text(yaml.safe_dump(job_spec))
    return cluster.run_command("wsod", "submit", job_file, *options, **variables)


def read_run(cluster, name):
    """Return a run's metrics.json, and the loss curve, status and full record in MLflow."""
    script = f"""{S3_PREAMBLE} import mlflow
metrics, client = json.loads(s3.cat('wsod/home/runs/{name}/metrics.json')), mlflow.MlflowClient()
run = client.get_run(metrics['mlflow_run'])
points = sorted(client.get_metric_history(run.info.run_id, 'loss/total'), key=lambda m: m.step)
curve = dict(steps=[point.step for point in points], losses=[point.value for point in points])
print(json.dumps(dict(metrics=metrics, status=run.info.status, record=str(run), **curve)))"""
    return SimpleNamespace(**json.loads(cluster.run_python(script)))


def get_last_step(cluster, name):
    """Return the last training step that a running job has stored, or 0."""
    script = f"""{S3_PREAMBLE} paths = s3.glob('wsod/home/runs/{name}/{HISTORY_PATTERN}')
print(max(json.loads(s3.cat(path))['history'][-1]['step'] for path in paths))"""
    return int(cluster.run_command("python", "-c", script).stdout.strip() or 0)


def wait_until(condition, job):
    while not condition():
        assert not job.done(), job.result().stdout + job.result().stderr
        time.sleep(0.02)


def test_job_trains_across_nodes_and_survives_a_killed_actor(cluster, tmp_path):
    def kill_actor():
        return any(cluster.kill_processes(node, BUSY_ACTOR_TITLE) for node in WORKER_NODES)

    with ThreadPoolExecutor() as executor:
        job = executor.submit(submit_job, cluster, tmp_path, "short")
        wait_until(kill_actor, job)
    result = job.result()
    assert result.returncode == 0, result.stdout + result.stderr
    run = read_run(cluster, "short")
    assert run.metrics["splits"]["test"]["images"] == 6
    assert run.status == "FINISHED"
    assert run.steps == [10, 20]
    assert "s3://wsod/home/runs/short/report.html" in result.stdout
    for secret in ("RAY_AUTH_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        assert cluster.environment[secret] not in result.stdout + result.stderr + run.record


def test_submission_without_a_token_is_rejected(cluster, tmp_path):
    result = submit_job(cluster, tmp_path, "unauthenticated", RAY_AUTH_TOKEN=None)
    assert result.returncode == 1
    assert "RAY_AUTH_TOKEN" in result.stderr
    assert "Traceback" not in result.stderr
    assert "unauthenticated" not in cluster.run_command("wsod", "jobs", "list").stdout


def test_unsatisfiable_job_fails_immediately_and_lists_every_cause(cluster, tmp_path):
    job_spec = {"data": "/data", "gpus": 2}
    result = submit_job(
        cluster, tmp_path, "local", job_spec=job_spec, WSOD_HOME=None, MLFLOW_TRACKING_URI=None
    )
    assert result.returncode == 1
    for cause in ("needs 2 GPUs", "DATA is on one", "WSOD_HOME is on one", "MLFLOW_TRACKING_URI"):
        assert cause in result.stdout


def test_url_with_a_password_is_rejected_and_not_printed(cluster, tmp_path):
    url = f"http://user:p4ssw0rd@{CLIENT_IP}:5000"
    result = submit_job(cluster, tmp_path, "credentials", MLFLOW_TRACKING_URI=url)
    assert result.returncode == 1
    assert "credentials in the environment" in result.stderr
    assert "p4ssw0rd" not in result.stderr


def test_detached_job_is_listed_and_can_be_stopped(cluster, tmp_path):
    result = submit_job(cluster, tmp_path, "detached", "--detach", "retrain.steps=1000000")
    job_id = result.stdout.strip()
    assert cluster.run_command("wsod", "jobs", "stop", job_id).stdout == "stopping\n"
    assert f"{job_id} stopped" in cluster.run_command("wsod", "jobs", "logs", job_id).stderr
    listing = cluster.run_command("wsod", "jobs", "list").stdout
    assert [job_id, "stopped"] in [line.split() for line in listing.splitlines()]


@long_test
def test_voc_mini_scores_as_it_does_locally(cluster, shared, tmp_path):
    upload_directory(cluster, shared / "data" / "voc-mini", "s3://wsod/mini")
    job_spec = {"data": "s3://wsod/mini", "settings": {}}
    result = submit_job(cluster, tmp_path, "mini", job_spec=job_spec)
    assert result.returncode == 0, result.stdout
    print(result.stdout)
    assert read_run(cluster, "mini").metrics["map_50"] >= 74


@long_test
def test_run_with_injected_faults_matches_a_control_run(cluster, tmp_path):
    # The default learning rate would amplify rounding differences between worker counts.
    overrides = ["retrain.steps=1000", "retrain.lr=1e-4", "train.checkpoint_seconds=1"]
    get_step = partial(get_last_step, cluster, "faults")
    kill_worker = partial(cluster.kill_processes, "worker1", TRAINING_WORKER_TITLE)
    faults = {
        "worker killed": lambda: wait_until(kill_worker, job),
        "S3 outage": lambda: cluster.restart_server("s3", downtime_seconds=20),
        "node lost": lambda: cluster.kill_processes("worker2"),
        "MLflow outage": lambda: cluster.restart_server("mlflow", downtime_seconds=20),
    }
    with ThreadPoolExecutor() as executor:
        job = executor.submit(submit_job, cluster, tmp_path, "faults", *overrides)
        fault_step = 0
        for name, inject_fault in faults.items():
            wait_until(lambda min_step=fault_step + 20: get_step() > min_step, job)
            fault_step = get_step()
            print(f"{name} at step {fault_step}", flush=True)
            inject_fault()
    cluster.start_worker("worker2")
    assert job.result().returncode == 0, job.result().stdout
    result = submit_job(cluster, tmp_path, "control", *overrides, job_spec={"workers": 1})
    assert result.returncode == 0, result.stdout
    run, control = read_run(cluster, "faults"), read_run(cluster, "control")
    assert run.status == "FINISHED"
    assert run.steps == list(range(10, 1001, 10))
    assert run.losses == pytest.approx(control.losses, rel=1e-3)
    assert run.metrics["corloc"] == pytest.approx(control.metrics["corloc"], abs=0.1)


@long_test
def test_job_stopped_during_training_releases_its_workers(cluster, tmp_path):
    with ThreadPoolExecutor() as executor:
        job = executor.submit(submit_job, cluster, tmp_path, "interrupted", "retrain.steps=9000")
        wait_until(partial(get_last_step, cluster, "interrupted"), job)
        listing = cluster.run_command("wsod", "jobs", "list").stdout
        [job_id] = re.findall(r"interrupted-\w+", listing)
        cluster.run_command("wsod", "jobs", "stop", job_id)
    assert job.result().returncode == 1
    result = submit_job(cluster, tmp_path, "next")
    assert result.returncode == 0, result.stdout


@long_test
@pytest.mark.parametrize(("damage", "byte_slice"), [("truncated", ":999"), ("altered", "::-1")])
def test_error_names_the_damaged_shard(cluster, tmp_path, damage, byte_slice):
    """The images are new, because the nodes cache intact copies of shards that they have read."""
    cache_url, data_url = f"s3://wsod/{damage}", f"s3://wsod/{damage}/scenes"
    scenes = write_scenes(tmp_path / "scenes", train=17, test=6, seed=len(damage))
    upload_directory(cluster, scenes, data_url)
    command = ["wsod", "prepare", data_url, *format_overrides(DENSE_SETTINGS)]
    result = cluster.run_command(*command, RAY_ADDRESS=None, WSOD_HOME=cache_url)
    assert result.returncode == 0, result.stderr
    shard = cluster.run_python(
        f"{S3_PREAMBLE} path = min(s3.glob('{cache_url}/shards/*.tar'));"
        f" s3.pipe(path, s3.cat(path)[{byte_slice}]); print(path)"
    )
    result = submit_job(cluster, tmp_path, damage, job_spec={"data": data_url}, WSOD_HOME=cache_url)
    assert result.returncode == 1
    assert f"{shard} is {damage}" in result.stdout
