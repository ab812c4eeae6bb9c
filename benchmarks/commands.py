"""Seconds for each command in turn, from an empty cache. Each figure is a JSON line.

    python benchmarks/commands.py DATA [--api]

DATA needs one tag per image, as in class directories. With --api they are calls in this
process. `ui` is timed until its page answers.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from harness import WSOD_COMMAND, print_duration, run_wsod

import wsod


def list_commands(data: str, directory: str) -> dict[str, tuple[list[str], dict[str, object]]]:
    """Return each command's arguments and options. A dotted option is a setting."""
    model, spec = f"{directory}/run/model", Path(directory, "sweep.yaml")
    spec.write_text(json.dumps({"data": data, "grid": {"train.lr": [0.001, 0.003]}}))
    short_schedule = {"pretrain.epochs": 2, "pretrain.batch": 16}
    return {
        "inspect": ([data], {}),
        "prepare": ([data], {}),
        "run": ([data], {"out": f"{directory}/run"}),
        "run again": ([data], {"out": f"{directory}/run"}),
        "eval": ([model, data], {}),
        "label": ([model, data], {"out": f"{directory}/labels.json"}),
        "predict": ([model, data], {"out": f"{directory}/detections.json"}),
        "export": ([model], {"out": f"{directory}/model.onnx"}),
        "tune": ([str(spec)], {"out": f"{directory}/sweep"}),
        "localize": ([data], {"out": f"{directory}/objects"}),
        "pretrain": ([data], {"out": f"{directory}/encoder"} | short_schedule),
        "probe": ([f"{directory}/encoder", data], {}),
    }


def call_function(name: str, arguments: list[str], options: dict[str, object]) -> None:
    settings = {key: options.pop(key) for key in list(options) if "." in key}
    function = getattr(wsod, {"eval": "evaluate"}.get(name, name))
    function(*arguments, **options, **({"settings": settings} if settings else {}))


def launch_command(name: str, arguments: list[str], options: dict[str, object]) -> None:
    flags = [
        f"{key}={value}" if "." in key else f"--{key}={value}" for key, value in options.items()
    ]
    run_wsod(name, *arguments, *flags)


def wait_for_ui() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*WSOD_COMMAND, "ui", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as server:
        while server.poll() is None:
            with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/")
                assert connection.getresponse().status == 200
                return os.killpg(server.pid, signal.SIGKILL)
            time.sleep(0.1)
    raise SystemExit("wsod ui ended")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--api", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["WSOD_HOME"] = f"{directory}/cache"
        for title, arguments in list_commands(os.path.abspath(args.data), directory).items():
            with print_duration(title):
                (call_function if args.api else launch_command)(title.split()[0], *arguments)
        with print_duration("ui"):
            wait_for_ui()


if __name__ == "__main__":
    main()
