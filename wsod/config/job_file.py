"""Job files: one command and its settings, to run here or on a cluster."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt
from upath import UPath

from wsod.config.components import COMMAND_COMPONENTS
from wsod.config.recipes import flatten_settings, resolve_settings, validate_model
from wsod.config.sweep import JobInputs, Sweep
from wsod.errors import WsodError, reject_url_secrets
from wsod.storage import Location, find_bundled_files, read_yaml, resolve_path, resolve_sibling_path

BUNDLED_JOBS = find_bundled_files("jobs")


class JobSpec(JobInputs):
    command: Literal["run", "pretrain", "localize"] = "run"
    workers: PositiveInt | None = None
    gpus: NonNegativeInt = 0  # the minimum that the cluster must be able to supply


def find_job_file(spec: Location) -> UPath:
    """Return the file at ``spec``, or the bundled job of that name."""
    if (path := resolve_path(spec)).is_file():
        return path
    if (name := str(spec).removeprefix("jobs/").removesuffix(".yaml")) not in BUNDLED_JOBS:
        raise WsodError(f"{spec} is not a file, nor one of {', '.join(BUNDLED_JOBS)}")
    return UPath(BUNDLED_JOBS[name])


def read_job(
    spec: Location,
    data: Location | None = None,
    recipe: str | None = None,
    overrides: dict[str, Any] | None = None,
) -> JobSpec | Sweep:
    """Read and validate a job or a sweep. The other arguments take precedence over the file."""
    content, overrides = read_yaml(file := find_job_file(spec)), flatten_settings(overrides or {})
    if not data and not content.get("data"):
        raise WsodError(f"{file} names no data: add it, or give --data")
    content["data"] = str(data or resolve_sibling_path(file, str(content["data"])))
    content["recipe"] = recipe or overrides.pop("recipe", None) or content.get("recipe")
    if isinstance(settings := content.get("settings") or {}, dict):
        content["settings"] = flatten_settings(settings) | overrides
    reject_url_secrets(str(content))
    if content.keys() & {"rows", "grid", "random", "optuna", "seeds"}:
        sweep = validate_model(Sweep, content, file)
        sweep.check_variants(file)
        return sweep
    job = validate_model(JobSpec, content, file)
    resolve_settings(job.recipe, job.settings, COMMAND_COMPONENTS.get(job.command, ()))
    return job
