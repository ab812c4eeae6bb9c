"""Run logging and the embedded database, on real MLflow and SQLite."""

import lzma
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
from upath import UPath

from wsod.config.recipes import resolve_settings
from wsod.config.settings import Settings
from wsod.errors import WsodError
from wsod.runtime.database import open_experiment
from wsod.runtime.tracking import read_run_record, start_run

FIXTURES = Path(__file__).parent / "fixtures"
OLD_REVISION = "bda7b8c39065"
OLD_RUN_ID = "ab1cc256ee724c379bb9025ca83a1c5b"
RELEASED_RUN_ID = "751ad81ccb5a4fb4a5d1fd5763625adf"
HISTORY = [{"step": step, "boxes": step / 10, "scores": 0.5} for step in (10, 20, 30)]


@pytest.fixture
def database_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WSOD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")
    (tmp_path / "home").mkdir()
    return tmp_path / "home" / "mlflow.db"


@pytest.fixture
def run_id_file(tmp_path):
    return UPath(tmp_path / "run.mlflow")


@pytest.fixture
def current_database(database_path):
    """An existing database, since creating one runs every migration."""
    extract_fixture("wsod-0.5.0", database_path)
    artifact_uri = (database_path.parent / "mlflow-artifacts").as_uri()
    execute_sql(database_path, f"UPDATE experiments SET artifact_location = '{artifact_uri}'")


def extract_fixture(name, path):
    content = lzma.decompress((FIXTURES / f"{name}.db.xz").read_bytes())
    path.write_bytes(content)
    return content


def execute_sql(path, statement):
    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        return connection.execute(statement).fetchall()


def get_metric_points(run_id, name):
    metrics = open_experiment()[0].get_metric_history(run_id, name)
    return sorted((metric.step, metric.value) for metric in metrics)


def get_run(run_id):
    return open_experiment()[0].get_run(run_id)


def write_model(directory, content):
    directory.mkdir(parents=True)
    (directory / "model.json").write_text(content)
    return directory


def read_logged_model(run_id):
    client, _ = open_experiment()
    return Path(client.download_artifacts(run_id, "model/data/model/model.json")).read_text()


def log_everything(tracker, model_directory):
    tracker.log_params(Settings())
    tracker.log_tags({"data.source": "birds"})
    tracker.log_losses(HISTORY)
    tracker.log_scores({"corloc": 1.0})
    tracker.log_results({"seconds": {}, "splits": {}})
    tracker.log_artifacts(model_directory / "model.json")
    tracker.log_model(model_directory)


@pytest.mark.usefixtures("current_database")
class TestTracker:
    def test_run_record_has_formatted_params_and_tags(self, run_id_file):
        assert read_run_record(run_id_file) is None
        latin1_name = os.fsdecode(b"caf\xe9")
        with start_run(latin1_name, run_id_file, parent_run_id=RELEASED_RUN_ID) as tracker:
            tracker.log_params(resolve_settings("wstdn", {"trunk.scales": (64, 96)}))
            tracker.log_tags({"data.source": latin1_name})
        record = read_run_record(run_id_file)
        expected = {"train.flip": "true", "train.steps": "null", "trunk.scales": "[64,96]"}
        assert expected.items() < record.params.items()
        tags = record.tags
        assert tags["data.source"] == tags["mlflow.runName"] == r"caf\udce9"
        assert tags["mlflow.parentRunId"] == RELEASED_RUN_ID
        assert tags["version.mlflow"] == version("mlflow")

    def test_resumed_run_logs_each_loss_once_per_prefix(self, run_id_file):
        with start_run("birds", run_id_file) as first:
            first.log_losses(HISTORY[:1], "iteration_1/")
            first.log_losses(HISTORY, "iteration_1/")
            first.log_losses(HISTORY[:2])
        with start_run("birds", run_id_file) as resumed:
            resumed.log_losses(HISTORY, "iteration_1/")
            resumed.log_losses(HISTORY)
        assert resumed.run_id == first.run_id
        for prefix in ("", "iteration_1/"):
            points = get_metric_points(first.run_id, f"{prefix}loss/total")
            assert points == [(10, 1.5), (20, 2.5), (30, 3.5)]
        assert get_metric_points(first.run_id, "loss/boxes") == [(10, 1), (20, 2), (30, 3)]

    def test_results_are_logged_at_the_last_step_with_escaped_names(self, run_id_file):
        classes = {"cat@home": {"ap_50": 70.0, "corloc": None, "objects": 3}}
        results = {"map_50": 70.0, "data": "birds", "seconds": {"train": 2.0}}
        with start_run("birds", run_id_file) as tracker:
            tracker.log_losses(HISTORY)
            tracker.log_results(results | {"splits": {"test": {"classes": classes}}})
        metrics = get_run(tracker.run_id).data.metrics
        scores = {name: value for name, value in metrics.items() if not name.startswith("loss/")}
        assert scores == {"map_50": 70, "seconds/train": 2, "test/ap_50/cat_40_home": 70}
        assert get_metric_points(tracker.run_id, "map_50") == [(30, 70)]

    @pytest.mark.parametrize(
        ("exception", "status"), [(ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")]
    )
    def test_exception_propagates_and_sets_the_status(self, run_id_file, exception, status):
        with pytest.raises(exception), start_run("birds", run_id_file) as tracker:
            raise exception
        assert get_run(tracker.run_id).info.status == status

    @pytest.mark.parametrize("content", [b"", b"751ad8", b"\xff\xfe\x00", b"\x00" * 32])
    def test_damaged_run_id_file_starts_a_new_run(self, run_id_file, content):
        run_id_file.write_bytes(content)
        assert read_run_record(run_id_file) is None
        with start_run("birds", run_id_file) as tracker:
            pass
        assert get_run(run_id_file.read_text()).info.status == "FINISHED"
        assert run_id_file.read_text() == tracker.run_id

    @pytest.mark.parametrize("protocol", ["", "memory://"])
    def test_model_path_is_not_a_glob(self, run_id_file, tmp_path, protocol):
        runs = UPath(f"{protocol}{tmp_path}/runs")
        write_model(runs / "photos 2" / "model", "other")
        model_directory = write_model(runs / "photos [2024]" / "model", "expected")
        with start_run("photos [2024]", run_id_file) as tracker:
            tracker.log_model(model_directory)
            tracker.log_artifacts(model_directory / "model.json", artifact_path="encoder")
        assert read_logged_model(tracker.run_id) == "expected"
        [artifact] = tracker.client.list_artifacts(tracker.run_id, "encoder")
        assert artifact.path == "encoder/model.json"

    def test_database_damaged_during_a_run_is_reported_once(
        self, database_path, run_id_file, tmp_path, capfd
    ):
        with start_run("birds", run_id_file) as tracker:
            database_path.write_bytes(b"damaged" * 1000)
            log_everything(tracker, write_model(UPath(tmp_path / "model"), "{}"))
        stderr = capfd.readouterr().err
        assert stderr.count("Continuing without logging to MLflow") == 1
        assert "Traceback" not in stderr

    def test_unwritable_artifact_store_does_not_fail_the_run(
        self, database_path, run_id_file, tmp_path, capfd
    ):
        (database_path.parent / "mlflow-artifacts").write_text("not a directory")
        with start_run("birds", run_id_file) as tracker:
            tracker.log_model(write_model(UPath(tmp_path / "model"), "{}"))
        assert "mlflow-artifacts" in capfd.readouterr().err
        assert get_run(tracker.run_id).info.status == "FINISHED"


def test_cache_directory_may_contain_uri_syntax(database_path, run_id_file, tmp_path, monkeypatch):
    cache = tmp_path / "parent" / "a b?c=%41 100% #1 [2] é"
    monkeypatch.setenv("WSOD_HOME", str(cache))
    with start_run("birds", run_id_file) as tracker:
        tracker.log_model(write_model(UPath(tmp_path / "model"), "expected"))
    assert read_logged_model(tracker.run_id) == "expected"
    assert list(cache.parent.iterdir()) == [cache]
    assert execute_sql(cache / "mlflow.db", "SELECT name FROM runs") == [("birds",)]
    assert (cache / "mlflow-artifacts" / tracker.run_id).is_dir()
    assert not list(cache.glob("*.backup"))


def test_database_of_release_0_5_0_opens_with_its_runs(database_path, run_id_file):
    extract_fixture("wsod-0.5.0", database_path)
    client, experiment_id = open_experiment()
    runs = client.search_runs([experiment_id])
    scores = {run.info.run_name: run.data.metrics["map_50"] for run in runs}
    assert scores == {"old-dense": 80.37, "old-wstdn": 66.51}
    run_id_file.write_text(RELEASED_RUN_ID)
    record = read_run_record(run_id_file)
    assert record.params["recipe"] == "fast"
    assert record.tags["data.identity"] == "ad4f25ad8fe28c5c88e66d60"


def test_concurrent_commands_upgrade_an_old_database_once(database_path, tmp_path):
    extract_fixture("mlflow-3.1.4", database_path)
    script = """
import sys
from upath import UPath
from wsod.runtime.tracking import start_run
print(flush=True)
sys.stdin.read()
with start_run("new", UPath(sys.argv[1])):
    pass
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    processes = [
        subprocess.Popen([sys.executable, "-c", script, tmp_path / name], text=True, **pipes)
        for name in ("first", "second")
    ]
    for process in processes:
        process.stdout.readline()  # both have finished importing before either starts
    for process in processes:
        process.stdin.close()
    stderr = "".join(process.stderr.read() for process in processes)
    assert [process.wait() for process in processes] == [0, 0], stderr
    [backup_path] = database_path.parent.glob("*.backup")
    assert stderr == f"Upgrading the MLflow database {database_path}. Its backup is {backup_path}\n"
    assert execute_sql(backup_path, "SELECT * FROM alembic_version") == [(OLD_REVISION,)]
    assert execute_sql(backup_path, "SELECT name FROM runs") == [("birds",)]
    client, experiment_id = open_experiment()
    names = sorted(run.info.run_name for run in client.search_runs([experiment_id]))
    assert names == ["birds", "new", "new"]
    assert get_run(OLD_RUN_ID).data.params == {"seed": "0"}
    assert get_metric_points(OLD_RUN_ID, "loss/total") == [(10, 1.5)]


def test_sqlite_tracking_uri_is_also_upgraded_with_a_backup(tmp_path, monkeypatch):
    extract_fixture("mlflow-3.1.4", tmp_path / "team.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/team.db")
    client, _ = open_experiment()
    assert client.get_run(OLD_RUN_ID).info.run_name == "birds"
    assert len(list(tmp_path.glob("team.db.*.backup"))) == 1


def write_truncated_database(path):
    content = extract_fixture("wsod-0.5.0", path)
    path.write_bytes(content[: len(content) // 2])


def write_non_database(path):
    path.write_text("not a database\n" * 100)


def write_newer_database(path):
    extract_fixture("wsod-0.5.0", path)
    execute_sql(path, "UPDATE alembic_version SET version_num = 'ffffffffffff'")


def write_unmigratable_database(path):
    """A late migration creates this table, so the upgrade fails after earlier ones have run."""
    extract_fixture("mlflow-3.1.4", path)
    execute_sql(path, "CREATE TABLE workspaces (other INTEGER)")


@pytest.mark.parametrize(
    ("write_database", "expected_cause"),
    [
        (write_truncated_database, "malformed"),
        (write_non_database, "not a database"),
        (write_newer_database, "needs a newer MLflow"),
        (write_unmigratable_database, "workspaces already exists"),
    ],
)
def test_unusable_database_is_unchanged_and_does_not_stop_a_run(
    database_path, run_id_file, tmp_path, capfd, write_database, expected_cause
):
    write_database(database_path)
    content = database_path.read_bytes()
    run_id_file.write_text(RELEASED_RUN_ID)
    assert read_run_record(run_id_file) is None
    with start_run("birds", run_id_file) as tracker:
        log_everything(tracker, write_model(UPath(tmp_path / "model"), "{}"))
    assert tracker.run_id is None
    stderr = capfd.readouterr().err
    assert stderr.count(f"cannot open the MLflow database {database_path}") == 1
    assert expected_cause in stderr
    assert "Traceback" not in stderr
    with pytest.raises(WsodError, match=expected_cause):
        open_experiment()
    assert database_path.read_bytes() == content
    assert run_id_file.read_text() == RELEASED_RUN_ID


def test_remote_cache_directory_requires_a_tracking_server(database_path, run_id_file, monkeypatch):
    monkeypatch.setenv("WSOD_HOME", "memory://cache")
    with pytest.raises(WsodError, match="MLFLOW_TRACKING_URI"), start_run("birds", run_id_file):
        pass
