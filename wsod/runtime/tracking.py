"""Logging a run to MLflow. A failure to log is reported once, and never stops the run."""

import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, Run, RunData, RunTag
from mlflow.exceptions import MlflowException
from upath import UPath

from wsod import __version__
from wsod.config.recipes import flatten_settings, format_override
from wsod.config.settings import Settings
from wsod.errors import WsodError
from wsod.progress import log_notice
from wsod.runtime.database import DatabaseError, open_experiment
from wsod.storage import read_text, write_atomic

MODEL_LIBRARIES = ("torch", "torchvision", "timm")
LIBRARIES = (*MODEL_LIBRARIES, "ray", "mlflow", "numba", "zarr", "webdataset")


def escape_metric_name(text: str) -> str:
    """Replace each character that MLflow forbids in a metric name with its code point."""
    return re.sub(r"[^\w \-]", lambda match: f"_{ord(match[0]):x}_", text)[:200]


def _format_value(value: Any) -> str:
    """Format a value as on the command line, escaping the bytes of a non-UTF-8 file name."""
    return format_override(value).encode(errors="backslashreplace").decode()


def _tolerate_failure(method: Callable[..., None]) -> Callable[..., None]:
    """Make a ``Tracker`` method disable the tracker instead of raising, and skip it afterwards."""

    def call_method(tracker: Tracker, *args: Any, **kwargs: Any) -> None:
        if tracker.is_enabled:
            try:
                method(tracker, *args, **kwargs)
            except Exception as error:  # each tracking and artifact store has its own errors
                tracker.disable_logging(error)

    return call_method


class Tracker:
    """One MLflow run. ``run_id`` is None if the run could not be created."""

    client: mlflow.MlflowClient
    run_id: Any = None
    is_enabled = True

    def __init__(self) -> None:
        self._last_steps: dict[str, int] = {}  # of the logged losses, by prefix

    def disable_logging(self, error: Exception) -> None:
        self.is_enabled = False
        log_notice(f"Continuing without logging to MLflow: {error}")

    @_tolerate_failure
    def open_run(
        self, experiment_id: str, name: str, run_id_file: UPath, parent_run_id: str | None
    ) -> None:
        run = _find_run(self.client, run_id_file)
        if not run or run.info.lifecycle_stage != "active":
            tags = {"mlflow.parentRunId": parent_run_id} if parent_run_id else None
            run = self.client.create_run(experiment_id, run_name=_format_value(name), tags=tags)
        self.run_id = run.info.run_id
        write_atomic(run_id_file, self.run_id)
        self.client.update_run(self.run_id, "RUNNING")
        self.log_tags(
            {f"version.{library}": version(library) for library in LIBRARIES}
            | {"version.wsod": __version__, "version.python": platform.python_version()}
        )

    @_tolerate_failure
    def log_params(self, settings: Settings) -> None:
        """Log settings by dotted key. MLflow rejects a new value for a key that the run has."""
        params = [Param(k, _format_value(v)) for k, v in flatten_settings(settings).items()]
        self.client.log_batch(self.run_id, params=params)

    @_tolerate_failure
    def log_tags(self, tags: Mapping[str, Any]) -> None:
        run_tags = [RunTag(key, _format_value(value)) for key, value in tags.items()]
        self.client.log_batch(self.run_id, tags=run_tags)

    @_tolerate_failure
    def log_scores(self, scores: Mapping[str, Any], prefix: str = "") -> None:
        """Log the values that are floats, at the last step of the unprefixed losses."""
        self.client.log_batch(self.run_id, _build_metrics(scores, self._get_last_step(""), prefix))

    @_tolerate_failure
    def log_losses(self, history: list[dict[str, Any]], prefix: str = "") -> None:
        """Log ``{prefix}loss/NAME`` for the entries after the last step logged with ``prefix``."""
        metrics = []
        for entry in history:
            losses = dict(entry)
            if (step := losses.pop("step")) > self._get_last_step(prefix):
                losses["total"] = sum(losses.values())
                metrics += _build_metrics(losses, step, f"{prefix}loss/")
                self._last_steps[prefix] = step
        self.client.log_batch(self.run_id, metrics)

    def _get_last_step(self, prefix: str) -> int:
        if prefix not in self._last_steps:
            logged = self.client.get_metric_history(self.run_id, f"{prefix}loss/total")
            self._last_steps[prefix] = max((metric.step for metric in logged), default=0)
        return self._last_steps[prefix]

    @_tolerate_failure
    def log_results(self, results: Mapping[str, Any]) -> None:
        """Log the contents of ``metrics.json``."""
        scores = {f"seconds/{stage}": seconds for stage, seconds in results["seconds"].items()}
        for split, split_results in results["splits"].items():
            scores |= {
                f"{escape_metric_name(split)}/{metric}/{escape_metric_name(name)}": row.get(metric)
                for name, row in split_results["classes"].items()
                for metric in ("ap_50", "corloc", "tag_ap")
            }
        self.log_scores({**results, **scores})

    @_tolerate_failure
    def log_artifacts(self, *paths: UPath, artifact_path: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as staging_directory:
            for path in paths:
                path.copy_into(staging_directory)
            self.client.log_artifacts(self.run_id, staging_directory, artifact_path)

    @_tolerate_failure
    def log_model(self, directory: UPath) -> None:
        """Log a model directory in the format that ``mlflow.pyfunc`` loads."""
        with tempfile.TemporaryDirectory() as staging_directory:
            mlflow.pyfunc.save_model(
                pyfunc_directory := f"{staging_directory}/pyfunc",
                loader_module="wsod.runtime.pyfunc",
                # fsspec's get() would expand [, ? and * in the path as a glob.
                data_path=str(directory.copy(f"{staging_directory}/model")),
                pip_requirements=[f"{name}=={version(name)}" for name in MODEL_LIBRARIES],
            )
            self.client.log_artifacts(self.run_id, pyfunc_directory, "model")


def _build_metrics(values: Mapping[str, Any], step: int, prefix: str) -> list[Metric]:
    timestamp = int(1000 * time.time())
    return [
        Metric(prefix + name, value, timestamp, step)
        for name, value in values.items()
        if isinstance(value, float)
    ]


def _find_run(client: mlflow.MlflowClient, run_id_file: UPath) -> Run | None:
    """Return None if the file is missing or damaged, or names a run that the store lacks."""
    try:
        return client.get_run(read_text(run_id_file))
    except MlflowException, WsodError:
        return None


def read_run_record(run_id_file: UPath) -> RunData | None:
    """Return the params and tags of the run whose id is in the file, or None if unavailable."""
    with suppress(DatabaseError):
        client, _ = open_experiment()
        if run := _find_run(client, run_id_file):
            return run.data
    return None


@contextmanager
def start_run(name: str, run_id_file: UPath, parent_run_id: str | None = None) -> Iterator[Tracker]:
    """Resume the run whose id is in ``run_id_file``, or create a run and write its id there."""
    tracker, status = Tracker(), "FAILED"
    try:
        tracker.client, experiment_id = open_experiment()
        tracker.open_run(experiment_id, name, run_id_file, parent_run_id)
    except DatabaseError as error:
        tracker.disable_logging(error)
    try:
        yield tracker
        status = "FINISHED"
    except KeyboardInterrupt, SystemExit:  # Ray Tune stops a trial with SystemExit
        status = "KILLED"
        raise
    finally:
        with suppress(Exception):  # attempted even after a failure, which may have been transient
            tracker.client.set_terminated(tracker.run_id, status)
