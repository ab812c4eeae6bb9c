"""The resources of a Ray cluster, and their allocation to workers."""

import os
from typing import NamedTuple

import ray
from upath import UPath

from wsod.errors import WsodError, raise_input_errors
from wsod.runtime.ray_internals import list_autoscaler_resources
from wsod.storage import find_bundled_files, get_cache_directory, is_remote, resolve_path

MIN_WORKER_CPUS = 0.1


class ResourceAllocation(NamedTuple):
    """The number of workers to start, and the CPUs and GPUs of each."""

    workers: int
    cpus: float
    gpus: float

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})


def list_node_resources() -> list[dict[str, float]]:
    """Return the resources of each node that the autoscaler can start, or of each live node."""
    return list_autoscaler_resources() or [
        node["Resources"] for node in ray.nodes() if node["Alive"]
    ]


def count_gpus() -> float:
    return sum(node.get("GPU", 0) for node in list_node_resources())


def allocate_resources(
    workers: int | None = None,
    *,
    gpu: bool = False,
    max_workers: int | None = None,
    workers_per_gpu: int = 1,
) -> ResourceAllocation:
    """Divide the cluster among ``workers``, by default one per GPU or CPU up to ``max_workers``.

    With ``gpu``, up to ``workers_per_gpu`` workers share a GPU, provided that each has a CPU.
    """
    use_gpu = gpu and count_gpus() > 0
    resource = "GPU" if use_gpu else "CPU"
    nodes = [node for node in list_node_resources() if node.get(resource) and node.get("CPU")]
    if not nodes:
        raise WsodError("cannot schedule a worker: the Ray cluster has 0 CPUs; add a worker node")
    total = sum(node[resource] for node in nodes)
    cpus_per_device = min(node["CPU"] / node[resource] for node in nodes)
    workers_per_device = max(min(workers_per_gpu, int(cpus_per_device)), 1)
    slot_count = int(total * workers_per_device)
    workers = workers or max(min(slot_count, max_workers or slot_count), 1)
    if workers > (slot_count if use_gpu else total / MIN_WORKER_CPUS):
        raise WsodError(f"cannot schedule workers={workers}: Ray has only {total:g} {resource}s")
    if use_gpu:
        cpus, gpus = cpus_per_device / workers_per_device, 100 // workers_per_device / 100
    else:  # the largest CPU count with which all workers fit, as in the D'Hondt method
        quotients = sorted(node["CPU"] / (index + 1) for node in nodes for index in range(workers))
        cpus, gpus = quotients[-workers], 0
    # Ray accepts a fractional quantity only below 1.
    return ResourceAllocation(workers, int(cpus) or int(cpus * 100) / 100, gpus)


def check_job_requirements(
    *, gpus: int, workers: int | None, data: str, output_directory: str
) -> None:
    """Reject a job that the cluster cannot run, before any data is downloaded."""
    if data in find_bundled_files("datasets"):
        data = str(get_cache_directory())
    problems = find_storage_problems(data, resolve_path(output_directory))
    if gpus > count_gpus():
        problems.append(f"the job needs {gpus} GPUs, but Ray has only {count_gpus():g}")
    raise_input_errors(problems)
    allocate_resources(workers, gpu=True)


def find_storage_problems(data: str, output_directory: UPath | None) -> list[str]:
    """Describe each location that the other nodes of a multi-node cluster cannot access."""
    if len(list_node_resources()) < 2:
        return []
    paths = {"DATA": UPath(data), "WSOD_HOME": get_cache_directory(), "--out": output_directory}
    problems = [
        f"{name} is on one node's disk, and the cluster has several: set it to a URL, such as s3://"
        for name, path in paths.items()
        if path and not is_remote(path) and not os.environ.get("WSOD_SHARED_DISK")
    ]
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if output_directory and not tracking_uri.startswith(("http", "databricks")):
        problems.append("SQLite cannot span nodes: set MLFLOW_TRACKING_URI to an MLflow server")
    return problems
