"""Seconds for the commands that drive a cluster. Each figure is a JSON line.

    sudo python tests/cluster.py python benchmarks/jobs.py DATA

That starts the tests' cluster. DATA is copied to its bucket, and the default recipe is run on it.
"""

import json
import sys
import tempfile
from pathlib import Path

import fsspec
from harness import print_duration, run_wsod


def time_command(title: str, *arguments: object) -> str:
    with print_duration(title):
        return run_wsod(*arguments)


def main() -> None:
    fsspec.filesystem("s3").put(f"{Path(sys.argv[1]).resolve()}/", "wsod/data/", recursive=True)
    with tempfile.TemporaryDirectory() as directory:
        (spec := Path(directory, "timed.yaml")).write_text(json.dumps({"data": "s3://wsod/data"}))
        job_id = time_command("submit --detach", "submit", spec, "--detach")
        time_command("the job", "jobs", "logs", job_id)
        time_command("jobs logs", "jobs", "logs", job_id)
        time_command("jobs list", "jobs", "list")
        time_command("submit again", "submit", spec)
        job_id = time_command("submit --detach", "submit", spec, "--detach", "seed=1")
        time_command("jobs stop", "jobs", "stop", job_id)


if __name__ == "__main__":
    main()
