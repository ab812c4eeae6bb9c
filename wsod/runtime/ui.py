"""MLflow's web UI for the embedded database."""

import os
import socket
import sys
from typing import NoReturn

from wsod.errors import WsodError
from wsod.runtime.database import open_experiment
from wsod.storage import get_cache_directory


def serve_ui(port: int) -> NoReturn:
    """Replace this process with an MLflow server on loopback."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise WsodError(f"port {port} is in use: choose another with --port") from error
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    client, experiment_id = open_experiment()
    # Without workflowType, the UI opens in its views for language models.
    url = (
        f"http://127.0.0.1:{port}/#/experiments/{experiment_id}/runs?workflowType=machine_learning"
    )
    print(f"MLflow is starting, and Ctrl-C stops it. The runs will be at {url}", flush=True)
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", client.tracking_uri]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--artifacts-destination", (get_cache_directory() / "mlflow-artifacts").as_uri()]
    os.execve(sys.executable, command, os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
