"""The Python API. Each function validates its input before it imports torch or Ray."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from upath import UPath

from wsod.config.components import COMMAND_COMPONENTS
from wsod.config.job_file import find_job_file, read_job
from wsod.config.recipes import flatten_settings, resolve_settings
from wsod.config.settings import Settings
from wsod.config.sweep import Sweep
from wsod.data.dataset import Dataset
from wsod.data.exports import LabelExport
from wsod.data.image_files import scan_image_files, try_scan_image_files
from wsod.data.images import OVERLAY_SUFFIX, ImageSource, load_image
from wsod.data.inspection import describe_dataset
from wsod.data.layouts import list_images, read_dataset, read_untagged_dataset
from wsod.data.splits import SplitSelection, choose_run_splits, choose_sweep_splits
from wsod.errors import WsodError, raise_input_errors
from wsod.progress import log_notice
from wsod.storage import Location, derive_file_name, resolve_path
from wsod.storage.outputs import Outputs, choose_run_directory, claim_outputs

if TYPE_CHECKING:
    from wsod.models.detector import Detector
    from wsod.workflows.pipeline import Pipeline

type Overrides = Mapping[str, Any] | None
OUTPUT_PATTERNS = {
    "run": ["model/", "wstdn/", "metrics.json", "report.html", "detections/"],
    "tune": ["model/", "results.csv", "report.html"],
    "localize": ["boxes.json", "overlays/", "metrics.json"],
    "pretrain": ["encoder/", "first/", "metrics.json"],
}
DIRECTORY_SUFFIXES = {"localize": "-objects", "pretrain": "-encoder"}  # of the default ``out``


@dataclass(frozen=True)
class Run:
    """A finished run's directory, and the content of its ``metrics.json``."""

    out: UPath
    metrics: dict[str, Any]

    def __repr__(self) -> str:
        names = "map_50", "corloc", "tag_map"
        scores = (f", {name}={self.metrics[name]}" for name in names if self.metrics.get(name))
        return f"Run({str(self.out)!r}{''.join(scores)})"

    @cached_property
    def detector(self) -> Detector:
        return load(self.out / "model")

    @property
    def report(self) -> UPath:
        return self.out / "report.html"


@contextmanager
def _open_command(
    command: str,
    dataset: Dataset,
    data: Location,
    out: Location | None,
    address: str | None,
    workers: int | None = None,
) -> Iterator[tuple[Pipeline, Outputs]]:
    if workers is not None and workers < 1:
        raise WsodError(f"workers must be at least 1, not {workers}")
    path = resolve_path(out or choose_run_directory(data, DIRECTORY_SUFFIXES.get(command, "")))
    with claim_outputs(path, OUTPUT_PATTERNS[command], command=command, source=data) as outputs:
        from wsod.workflows.pipeline import open_pipeline

        with open_pipeline(dataset, address, workers, path) as pipeline:
            yield pipeline, outputs


def _choose_splits(data: Location, settings: Settings) -> SplitSelection:
    return choose_run_splits(
        read_dataset(data), settings.data.train_split, settings.data.test_split
    )


def run(
    data: Location,
    out: Location | None = None,
    *,
    recipe: str | None = None,
    settings: Overrides = None,
    workers: int | None = None,
    address: str | None = None,
    score: bool = True,
) -> Run:
    """Train a detector from tagged images, then score it and write the report.

    ``settings`` overrides the recipe, as in ``{"train.epochs": 3}``. ``out`` defaults to
    ``runs/NAME``. With ``score=False`` it stops once the model is written.
    """
    resolved = resolve_settings(recipe, settings)
    splits = _choose_splits(data, resolved)
    with _open_command("run", splits.dataset, data, out, address, workers) as (pipeline, outputs):
        from wsod.workflows.run import run_recipe

        return Run(outputs.directory, run_recipe(pipeline, splits, resolved, outputs, score))


def localize(
    images: Location,
    out: Location | None = None,
    *,
    settings: Overrides = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Find objects with ContraCAM and no tags. Writes a Zarr store, overlays and ``boxes.json``."""
    resolved = resolve_settings(None, settings, COMMAND_COMPONENTS["localize"])
    dataset = read_untagged_dataset(images)
    with _open_command("localize", dataset, images, out, address) as (pipeline, outputs):
        from wsod.workflows.localize import localize_objects

        return localize_objects(pipeline, resolved, outputs) | {"out": str(outputs.directory)}


def pretrain(
    images: Location,
    out: Location | None = None,
    *,
    settings: Overrides = None,
    workers: int | None = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Train an encoder with no tags. ``trunk.name`` and ``contracam.encoder`` accept its path."""
    resolved = resolve_settings(None, settings, COMMAND_COMPONENTS["pretrain"])
    dataset = read_untagged_dataset(images)
    with _open_command("pretrain", dataset, images, out, address, workers) as (pipeline, outputs):
        from wsod.workflows.pretrain import pretrain_encoder

        return pretrain_encoder(pipeline, resolved, outputs)


def probe(
    encoder: Location, data: Location, *, settings: Overrides = None, address: str | None = None
) -> Mapping[str, Any]:
    """Return a linear probe's accuracy on each split of a data set that has one tag per image."""
    overrides = flatten_settings(settings or {}) | {"contracam.encoder": str(encoder)}
    resolved = resolve_settings(None, overrides, COMMAND_COMPONENTS["pretrain"])
    dataset = read_dataset(data)

    from wsod.workflows.pipeline import open_pipeline
    from wsod.workflows.probe import probe_encoder

    with open_pipeline(dataset, address) as pipeline:
        return probe_encoder(pipeline, resolved)


def prepare(
    data: Location,
    *,
    recipe: str | None = None,
    settings: Overrides = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Fill the cache with shards and, for a frozen backbone, tokens. Returns their locations."""
    resolved = resolve_settings(recipe, settings)
    splits = _choose_splits(data, resolved)

    from wsod.workflows.pipeline import open_pipeline
    from wsod.workflows.prepare import fill_cache

    with open_pipeline(splits.dataset, address) as pipeline:
        return fill_cache(pipeline, splits, resolved)


def tune(
    spec: Location,
    data: Location | None = None,
    out: Location | None = None,
    *,
    recipe: str | None = None,
    settings: Overrides = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Run a sweep. Writes ``results.csv``, ``report.html`` and the best ``model``."""
    sweep = read_job(spec, data, recipe, dict(settings or {}))
    if not isinstance(sweep, Sweep):
        raise WsodError(f"{spec} is not a sweep: it needs rows, grid, random or optuna")
    first_settings = sweep.resolve_trial_settings(next(sweep.generate_variants()).overrides)
    requested = first_settings.data
    splits = choose_sweep_splits(
        read_dataset(sweep.data), requested.train_split, requested.test_split
    )
    chosen = {"data.train_split": splits.train_split, "data.test_split": splits.test_split}
    sweep = replace(sweep, settings=sweep.settings | chosen)
    out = out or choose_run_directory(sweep.data, name=find_job_file(spec).stem)
    with _open_command("tune", splits.dataset, sweep.data, out, address) as (pipeline, outputs):
        from wsod.sweeps.workflow import run_sweep

        return run_sweep(pipeline, sweep, splits, first_settings, outputs)


def inspect(data: Location, strict: bool = True) -> dict[str, Any]:
    """Describe a data set. If ``strict`` it raises on problems; otherwise it lists them."""
    summary = describe_dataset(read_dataset(data, strict=False))
    if strict:
        raise_input_errors(summary["problems"])
    return summary


def evaluate(
    model: Location,
    data: Location,
    split: str | None = None,
    *,
    settings: Overrides = None,
    address: str | None = None,
) -> dict[str, Any]:
    """Return a model's metrics on one split: by default, one that it was not trained on."""
    overrides, dataset = flatten_settings(settings or {}), read_dataset(data)
    for key in overrides:
        if not key.startswith(("predict.", "proposals.", "precision")):
            raise WsodError(f"{key} cannot be changed here: only predict.*, proposals.*, precision")

    from wsod.workflows.evaluate import evaluate_stored_model

    return evaluate_stored_model(model, dataset, split, overrides, address)


def load(model: Location, device: str | None = None) -> Detector:
    """Open a model directory. It needs no network, no Ray and no MLflow."""
    from wsod.models.detector import Detector
    from wsod.models.stored_model import StoredModel

    return Detector(StoredModel.from_directory(model), device)


def predict(
    model: Location,
    images: Location,
    out: Location,
    min_score: float | None = None,
    draw: bool = False,
) -> int:
    """Write a COCO file of detections for a file, directory or glob. Returns the image count.

    With ``draw``, the drawn images go to a directory that has the file's stem as its name. If
    some images cannot be read, it writes the results of the others and then raises.
    """
    records, path = list_images(images), resolve_path(out)
    if path.suffix.lower() != ".json" or path.is_dir():
        raise WsodError(f"--out must name a .json file, not {out}")
    names = {
        r.name: derive_file_name(f"{path.stem}/{r.name}", OVERLAY_SUFFIX) for r in records if draw
    }
    with claim_outputs(path.parent, [path.name, *names.values()], command="predict") as outputs:
        files, problems = try_scan_image_files(records)
        if files:
            from wsod.workflows.predict import write_predictions

            valid = [records[index] for index in files]
            write_predictions(
                load(model),
                valid,
                outputs,
                file_name=path.name,
                drawing_names=names,
                min_score=min_score,
            )
            if problems:
                log_notice(f"note: {out} has the results of the {len(files)} readable images")
    raise_input_errors(problems)
    return len(records)


def label(
    model: Location,
    data: Location,
    out: Location,
    format: str = "coco",
    min_score: float | None = None,
) -> dict[str, Any]:
    """Write boxes for tagged images, of each one's own tags only, and a list for review."""
    export = LabelExport(read_dataset(data), resolve_path(out), format.lower())
    with claim_outputs(export.directory, export.patterns, command="label") as outputs:
        files = scan_image_files(export.dataset.images)

        from wsod.workflows.label import write_labels

        return write_labels(load(model), files, export, outputs, min_score)


def export(model: Location, out: Location, shape: tuple[int, int] = (4, 3)) -> tuple[int, int]:
    """Write a model as ONNX, for images of one shape. Returns its input's width and height."""
    if min(shape) <= 0:
        raise WsodError(f"a shape is a width and a height above 0, not {shape}")
    path = resolve_path(out)
    with claim_outputs(path.parent, [path.name], command="export") as outputs:
        from wsod.models.architecture import load_architecture
        from wsod.models.stored_model import StoredModel

        stored = StoredModel.from_directory(model)
        content, input_size = load_architecture(stored.settings).export_onnx(stored, shape)
        outputs.write_file(path.name, content)
    return input_size


def propose(image: ImageSource, limit: int = 2000) -> np.ndarray:
    """Run Selective Search alone. Returns boxes [N,4] in pixels, by descending rank."""
    from wsod.proposals.search import generate_proposals

    return generate_proposals(load_image(image), limit)
