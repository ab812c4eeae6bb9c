"""Connecting to Ray: the cluster at an address, or else a private instance on loopback."""

import logging
import os
import re
import secrets
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from wsod.errors import WsodError
from wsod.runtime import watchdog
from wsod.runtime.ray_internals import disable_ip_discovery

SCRATCH_VARIABLE = "WSOD_EMBEDDED_RAY"  # the scratch directory, in each process of a private Ray
RAY_ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints a banner even with verbose=0
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Without these, glibc unmaps each large tensor and page-faults the next one in.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}


@contextmanager
def connect_ray(address: str | None = None) -> Iterator[None]:
    """Use this process's existing connection, the cluster at ``address``, or a private instance."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_override_environment(RAY_ENVIRONMENT))
            if address := address or os.environ.get("RAY_ADDRESS"):
                _join_cluster(address)
            else:
                _start_private_ray(stack)
            stack.callback(ray.shutdown)
        yield


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)


def _join_cluster(address: str) -> None:
    try:
        ray.init(
            address,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": RAY_ENVIRONMENT},
        )
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise WsodError(f"cannot connect to Ray at {address}: {error}") from error


def _start_private_ray(stack: ExitStack) -> None:
    import joblib  # slow to import, and unused in Ray's own processes

    # Ray's socket paths are up to 82 bytes longer than TMPDIR, and the limit is 103 on macOS.
    # The directory also appears unescaped in command lines and URIs.
    is_usable = re.fullmatch(r"[A-Za-z0-9_/.-]{1,21}", tempfile.gettempdir())
    scratch_directory = tempfile.mkdtemp(prefix="wsod-", dir=None if is_usable else "/tmp")
    watchdog_process = subprocess.Popen(
        [sys.executable, "-P", watchdog.__file__, scratch_directory],
        stdin=subprocess.PIPE,
        start_new_session=True,  # survives a signal to this process group
    )
    stack.callback(watchdog_process.communicate, b"\n")
    # A Ray head queries the cloud metadata addresses unless this file is in its home directory.
    Path(scratch_directory, "ray_bootstrap_config.yaml").write_text("{}")
    _, loopback_interface = socket.if_nameindex()[0]
    shared_variables = {
        SCRATCH_VARIABLE: scratch_directory,
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", scratch_directory),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # listen on loopback only
        "RAY_AUTH_MODE": "token",
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "PYTHONUSERBASE": site.getuserbase(),
    }
    # Only Ray's processes inherit these, not other children of this process.
    ray_process_variables = {
        watchdog.MARKER_VARIABLE: scratch_directory,
        "SPT_NOENV": "1",  # or setting a process title would overwrite the marker
        "HOME": scratch_directory,
        "USERPROFILE": scratch_directory,
    }
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Ray reads it once per process
    stack.enter_context(_override_environment(shared_variables))
    stack.enter_context(disable_ip_discovery())
    user_home = str(Path.home())
    with _override_environment(ray_process_variables):
        ray.init(
            "local",
            num_cpus=joblib.cpu_count(),  # Ray's own count ignores taskset and Slurm
            include_dashboard=False,
            object_store_memory=2**28,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": user_home, "USERPROFILE": user_home}},
        )
