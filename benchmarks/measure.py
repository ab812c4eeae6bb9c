"""Run a command, and report its wall time and the peak memory of all its processes.

    python benchmarks/measure.py wsod run voc2007

Memory is the sum of proportional set sizes, which counts a shared library's pages once.
"""

import contextlib
import json
import subprocess
import sys
import time

import psutil


def measure_memory(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
    return total


def main() -> None:
    start, peak, process = time.perf_counter(), 0, subprocess.Popen(sys.argv[1:])
    root = psutil.Process(process.pid)
    while process.returncode is None:
        peak = max(peak, measure_memory(root))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
    seconds = round(time.perf_counter() - start, 1)
    print(json.dumps({"seconds": seconds, "peak_gb": round(peak / 1e9, 2)}))
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
