"""Ray's Jobs API: submitting this package and a job file to a cluster, and following its log."""

import logging
import os
import re
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wsod.errors import WsodError, reject_url_secrets

POLL_SECONDS = 1


@contextmanager
def connect_job_client(address: str | None) -> Iterator[Any]:
    """Ray reads the token from RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ``~/.ray/auth_token``."""
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.getenv("RAY_ADDRESS", "")
    reject_url_secrets(address)
    if not address.startswith(("http://", "https://")):
        raise WsodError("--address must be the cluster's dashboard, such as http://127.0.0.1:8265")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ["RAY_API_SERVER_ADDRESS"] = address  # or RAY_ADDRESS would take precedence
    # Ray caches RAY_AUTH_MODE, so it is imported after the variable is set.
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    logging.getLogger("ray").setLevel(logging.ERROR)
    logging.disable(logging.INFO)
    try:
        yield JobSubmissionClient(address)
    except AuthenticationError as error:
        raise WsodError(
            f"{address} refused the request: set RAY_AUTH_TOKEN to the cluster's token"
        ) from error
    except (OSError, RuntimeError) as error:
        raise WsodError(f"Ray at {address}: {error}") from error


def submit_job(
    client: Any, name: str, job_spec: dict[str, Any], output_directory: str | None
) -> str:
    """Start a job, and return its id. Credentials are not forwarded: the nodes use their own."""
    import yaml  # the command line imports this module, and --help needs neither of these

    from wsod.storage import find_bundled_files

    variables = {
        variable: url
        for variable in ("WSOD_HOME", "MLFLOW_TRACKING_URI")
        if "://" in (url := os.environ.get(variable, "")) and not url.startswith(("sqlite", "file"))
    }
    command = ["python", "-m", "wsod", "jobs", "run", f"./{name}.yaml"]
    if output_directory:
        command += ["--out", output_directory]
    reject_url_secrets(" ".join([*variables.values(), *command]))
    if experiment_name := os.environ.get("MLFLOW_EXPERIMENT_NAME"):
        variables["MLFLOW_EXPERIMENT_NAME"] = experiment_name
    with tempfile.TemporaryDirectory() as directory:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(__file__).parents[1], f"{directory}/wsod", ignore=ignore)
        shutil.copytree(find_bundled_files("datasets")["voc2007"].parent, f"{directory}/datasets")
        Path(directory, f"{name}.yaml").write_text(yaml.safe_dump(job_spec, sort_keys=False))
        return client.submit_job(
            entrypoint=shlex.join(command),
            submission_id=f"{re.sub(r'[^A-Za-z0-9_-]', '-', name)}-{uuid.uuid4().hex[:8]}",
            runtime_env={
                "working_dir": directory,
                "env_vars": variables | {"PYTHONUNBUFFERED": "1"},
            },
        )


def follow_job(client: Any, job_id: str) -> str:
    """Print a job's log until the job ends, and return its final status in lower case."""
    printed_length = 0
    while True:
        status, log = client.get_job_status(job_id), client.get_job_logs(job_id)
        print(log[printed_length:], end="", flush=True)
        printed_length = len(log)
        if status.is_terminal():
            return status.value.lower()
        time.sleep(POLL_SECONDS)
