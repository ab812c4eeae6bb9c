"""``wsod run`` and ``wsod train``: the model, its scores and its report."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from wsod.config.recipes import flatten_settings
from wsod.config.settings import Settings
from wsod.data.splits import SplitSelection
from wsod.data.writers import format_detections
from wsod.evaluation.metrics import RunMetrics
from wsod.models.stored_model import METADATA_FILE, StoredModel
from wsod.storage import derive_file_name
from wsod.storage.outputs import Outputs
from wsod.training.checkpoint import History
from wsod.workflows.pipeline import Pipeline, log_notes
from wsod.workflows.tracking import migrate_checkpoint, track_training
from wsod.workflows.training import plan_training


def run_recipe(
    pipeline: Pipeline, splits: SplitSelection, settings: Settings, outputs: Outputs, score: bool
) -> dict[str, Any]:
    """Return the content of ``metrics.json``; without ``score``, only its ``seconds``."""
    context = pipeline.create_context(splits.train_split, settings, outputs)
    with track_training(context, pipeline.dataset.source) as (context, tracker):
        context, job = plan_training(context)
        tracker.log_params(context.settings)
        migrate_checkpoint(context, job)
        checkpoint = context.run_training(job)
        with _remove_stale_results(outputs):
            model = pipeline.save_model(
                context, job, checkpoint, splits.train_split, splits.test_split
            )
        with pipeline.timer.measure_phase("track"):
            tracker.log_model(model.directory)
        if not score:
            return {"seconds": dict(pipeline.timer)}
        metrics = _write_results(pipeline, splits, model, checkpoint.history, outputs)
        metrics = pipeline.write_metrics(outputs, metrics | {"mlflow_run": tracker.run_id})
        tracker.log_results(metrics)
        tracker.log_artifacts(outputs.directory / "metrics.json", outputs.directory / "report.html")
    return metrics


@contextmanager
def _remove_stale_results(outputs: Outputs) -> Iterator[None]:
    """Remove the scores and the report of a model that the block replaces by a different one."""
    path = outputs.directory / "model" / METADATA_FILE
    previous_metadata = path.exists() and path.read_bytes()
    yield
    if path.read_bytes() != previous_metadata:
        outputs.remove_files("metrics.json", "report.html", "detections/")


def _write_results(
    pipeline: Pipeline,
    splits: SplitSelection,
    model: StoredModel,
    history: History,
    outputs: Outputs,
) -> dict[str, Any]:
    train, test = pipeline.evaluate_model(model, splits.train_split), None
    if splits.test_split:
        test = pipeline.evaluate_model(model, splits.test_split, model.read_provenance())
    metrics = RunMetrics(train.metrics, test.metrics if test else None)
    log_notes(metrics.notes)
    with pipeline.timer.measure_phase("report"):
        from wsod.evaluation.report import render_report  # Matplotlib is slow to import

        for predictions, split_metrics, _ in filter(None, (train, test)):
            names = (image.name for image in pipeline.dataset.get_split_images(split_metrics.split))
            outputs.write_file(
                derive_file_name(f"detections/{quote(split_metrics.split, safe='')}", ".json"),
                format_detections(model.classes, zip(names, predictions, strict=True)),
            )
        report = render_report(
            pipeline.dataset,
            metrics,
            (test or train).predictions,
            name=outputs.directory.name,
            recipe=model.settings.recipe,
            settings=flatten_settings(model.settings),
            min_score=train.min_score,
            history=history,
            seconds=pipeline.timer,
        )
        outputs.write_file("report.html", report)
    return metrics.to_dict()
