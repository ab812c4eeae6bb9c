"""A script that cleans up a private Ray instance when its owner exits, even by SIGKILL.

The kernel kills the owner's direct children, but Ray's agents and workers are the raylet's. They
are identified by ``MARKER_VARIABLE``, which each inherits with the scratch directory as its value.
"""

import shutil
import sys
import time
from contextlib import suppress

import psutil

MARKER_VARIABLE = "WSOD_RAY_INSTANCE"


def kill_ray_processes(scratch_directory: str) -> bool:
    """Kill the processes of one Ray instance. Return True if there were any."""
    start_time, killed = psutil.Process().create_time(), False
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_newer = process.create_time() >= start_time
            if is_newer and process.environ().get(MARKER_VARIABLE) == scratch_directory:
                process.kill()
                killed = True
    return killed


if __name__ == "__main__":
    sys.stdin.read(1)  # returns when the owner writes to the pipe, or exits
    while kill_ray_processes(sys.argv[1]):
        time.sleep(0.05)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
