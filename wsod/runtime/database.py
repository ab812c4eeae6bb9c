"""Opening MLflow's store: ``MLFLOW_TRACKING_URI``, or else a SQLite database in ``WSOD_HOME``."""

import logging
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote

import mlflow.db
from alembic.script import ScriptDirectory
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from wsod.errors import WsodError
from wsod.progress import log_notice
from wsod.storage import get_cache_directory

SQLITE_PREFIX = "sqlite:///"
# Without this tag, the UI shows an experiment in its views for language models.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class DatabaseError(WsodError):
    """A SQLite run history cannot be opened. Training continues without it."""


def open_experiment() -> tuple[MlflowClient, str]:
    """Return a client and the experiment's id."""
    os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # it logs tracebacks before it raises
    if not (tracking_uri := os.environ.get("MLFLOW_TRACKING_URI")):
        cache = get_cache_directory()
        if not isinstance(cache, Path):
            raise WsodError(f"SQLite cannot be stored in {cache}: set MLFLOW_TRACKING_URI")
        return _open_database(cache / "mlflow.db", (cache / "mlflow-artifacts").as_uri())
    if tracking_uri.startswith(SQLITE_PREFIX):
        path = unquote(tracking_uri.removeprefix(SQLITE_PREFIX).partition("?")[0])
        return _open_database(Path(path), None)
    try:
        return _get_or_create_experiment(tracking_uri, None)
    except MlflowException as error:
        raise WsodError(f"MLFLOW_TRACKING_URI cannot be used: {error.error_code}") from error


def _get_or_create_experiment(uri: str, artifact_uri: str | None) -> tuple[MlflowClient, str]:
    client, name = MlflowClient(uri), os.environ.get("MLFLOW_EXPERIMENT_NAME", "wsod")
    if not (experiment := client.get_experiment_by_name(name)):
        return client, client.create_experiment(name, artifact_uri, EXPERIMENT_TAGS)
    if experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    return client, experiment.experiment_id


def _open_database(path: Path, artifact_uri: str | None) -> tuple[MlflowClient, str]:
    try:
        with FileLock(path.with_suffix(".lock")):  # MLflow takes no lock to create or migrate
            _upgrade_schema(path)
            return _get_or_create_experiment(SQLITE_PREFIX + quote(str(path)), artifact_uri)
    except Exception as error:  # from SQLite, SQLAlchemy, Alembic, MLflow or the file system
        raise DatabaseError(
            f"cannot open the MLflow database {path}: {error}. Rename it to start a new run history"
        ) from error


def _upgrade_schema(path: Path) -> None:
    """Create or migrate the database. Migrations are not transactional, so they run on a copy."""
    migrations = ScriptDirectory(f"{mlflow.__path__[0]}/store/db_migrations")
    with closing(sqlite3.connect(path, timeout=20)) as database:
        revision = None
        if database.execute("SELECT name FROM sqlite_master").fetchone():
            [(revision,)] = database.execute("SELECT version_num FROM alembic_version")
        if revision == migrations.get_current_head():
            return
        if revision and revision not in (step.revision for step in migrations.walk_revisions()):
            raise ValueError(f"its schema {revision} needs a newer MLflow than the installed one")
        with tempfile.TemporaryDirectory() as directory:
            staging_path = f"{directory}/mlflow.db"
            database.execute("VACUUM INTO ?", [staging_path])
            mlflow.db.upgrade.callback(SQLITE_PREFIX + quote(staging_path))  # type: ignore[misc]
            if revision:
                backup_path = f"{path}.{time.strftime('%Y%m%d-%H%M%S')}.backup"
                database.execute("VACUUM INTO ?", [backup_path])
                log_notice(f"Upgrading the MLflow database {path}. Its backup is {backup_path}")
            with closing(sqlite3.connect(staging_path)) as migrated:
                migrated.backup(database)  # one transaction; a rename would break open connections
