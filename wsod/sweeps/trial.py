"""One trial: a training job that pauses to be evaluated, and the record of its progress."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, Field
from upath import UPath

from wsod.config.settings import Settings
from wsod.config.sweep import Sweep, Variant
from wsod.data.dataset import GroundTruth
from wsod.data.images import OVERLAY_SUFFIX
from wsod.errors import WsodError
from wsod.evaluation.metrics import RunMetrics
from wsod.evaluation.scoring import evaluate_split
from wsod.evaluation.visualization import draw_detection_samples, render_contact_sheet
from wsod.models.stored_model import StoredModel
from wsod.runtime.tracking import Tracker
from wsod.stages.context import PhaseTimer, StageContext, WorkingDirectory
from wsod.stages.executor import LocalExecutor
from wsod.storage import compute_hash, read_text, write_atomic
from wsod.structures.executor import WorkerGroup
from wsod.workflows.pipeline import Pipeline
from wsod.workflows.tracking import track_training
from wsod.workflows.training import plan_training

type Point = dict[str, Any]  # a step, and each of METRIC_TITLES at that step
METRIC_TITLES = {
    "map_50": "mAP",
    "corloc": "CorLoc",
    "region_map": "Region mAP",
    "tag_map": "Tag mAP",
}
SAMPLE_SUFFIX = " sample"  # names the part of a split that is scored before training ends
SAMPLES_FILE = f"detections{OVERLAY_SUFFIX}"


class Trial(BaseModel, arbitrary_types_allowed=True):
    """One variant with one seed. The fields that are not excluded are its ``trial.json``."""

    settings: Settings = Field(exclude=True)
    directory: UPath = Field(exclude=True)
    name: str
    changes: dict[str, Any]
    seed: int
    status: str = "waiting"  # then running, and finished, stopped or failed
    points: list[Point] = []
    seconds: float = 0
    mlflow_run: str | None = None
    error: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.status in ("finished", "stopped")

    def update_record(self, **fields: Any) -> None:
        vars(self).update(fields)
        write_atomic(self.directory / "trial.json", json.dumps(self.model_dump(), indent=2))


@dataclass(frozen=True)
class TrialRunner:
    """All that a sweep's trials have in common. It is sent to Tune's processes."""

    sweep: Sweep
    metric: str
    pipeline: Pipeline  # without an executor
    train_split: str
    validation_split: str
    directory: UPath
    regions: dict[str, GroundTruth]  # the CAM regions of the validation images, given their tags
    parent_run_id: str | None

    @cached_property
    def _data_hash(self) -> str:
        dataset = self.pipeline.dataset
        tags = [(image.tags, image.difficult) for image in dataset.images]
        truths = [(truth.boxes.tolist(), truth.labels) for truth in dataset.ground_truth.values()]
        digests = [file.digest for file in self.pipeline.files]
        return compute_hash(tags, digests, truths, dataset.splits, bool(self.regions))

    def open_trial(self, variant: Variant, seed: int | None) -> Trial:
        """A trial whose record is missing or damaged restarts from its checkpoint."""
        overrides = variant.overrides if seed is None else variant.overrides | {"seed": seed}
        settings = self.sweep.resolve_trial_settings(overrides)
        directory = self.directory / compute_hash(settings.model_dump(), self._data_hash)[:12]
        identity: dict[str, Any] = {
            "settings": settings,
            "directory": directory,
            "name": variant.name,
            "changes": variant.overrides,
            "seed": settings.seed,
        }
        with suppress(WsodError, ValueError, TypeError):
            return Trial(**json.loads(read_text(directory / "trial.json")) | identity)
        return Trial(**identity)

    def create_context(self, pipeline: Pipeline, trial: Trial) -> StageContext:
        outputs = WorkingDirectory(trial.directory)
        return pipeline.create_context(self.train_split, trial.settings, outputs)

    def run_trial(
        self, trial: Trial, worker_group: WorkerGroup | None, report: Callable[[], None]
    ) -> None:
        """Train in this process, or on ``worker_group``. Call ``report`` after each new point."""
        trial.update_record(status="running", error=None)
        start_time = time.monotonic() - trial.seconds
        pipeline = replace(self.pipeline, executor=LocalExecutor(worker_group), timer=PhaseTimer())
        name = f"{trial.name}, seed {trial.seed}" if len(self.sweep.seeds) > 1 else trial.name
        context = self.create_context(pipeline, trial)
        tracking = track_training(context, pipeline.dataset.source, name, self.parent_run_id)
        with tracking as (context, tracker):
            context, job = plan_training(context)
            tracker.log_params(context.settings)
            step_count, count = job.optimizer_config.step_count, self.sweep.evaluation_count
            steps = {math.ceil(step_count * n / count) for n in range(1, count + 1)}
            for step in sorted(steps - {point["step"] for point in trial.points}):
                checkpoint = context.run_training(job, stop_step=step)
                if checkpoint.step > step:  # the record of this point was lost
                    continue
                model = job.save_model(context, checkpoint.model, "model", standalone=False)
                point = self._evaluate_model(pipeline, model, tracker, is_final=step == step_count)
                trial.update_record(
                    status="finished" if step == step_count else "running",
                    points=[*trial.points, point | {"step": step}],
                    seconds=round(time.monotonic() - start_time, 1),
                    mlflow_run=tracker.run_id,
                )
                if not trial.is_complete:
                    report()
        report()  # after the MLflow run has ended, since Tune may stop the process

    def _evaluate_model(
        self, pipeline: Pipeline, model: StoredModel, tracker: Tracker, is_final: bool
    ) -> Point:
        dataset, suffix = pipeline.dataset, "" if is_final else SAMPLE_SUFFIX
        split = self.validation_split + suffix
        predictions, metrics, min_score = train = pipeline.evaluate_model(model, split)
        if dataset.ground_truth:  # otherwise there is no CorLoc to compute
            train = pipeline.evaluate_model(model, self.train_split + suffix)
        results = RunMetrics(train.metrics, metrics).to_dict() | {"seconds": pipeline.timer}
        if self.regions:
            reference = replace(dataset, ground_truth=self.regions, layout="regions")
            metrics = evaluate_split(
                reference, split, pipeline.files, predictions, provenance=None, min_score=1
            )
            results["region_map"] = round(metrics.map_50 or 0.0, 2)
        point = {key: results.get(key) for key in METRIC_TITLES}
        if is_final:
            thumbnails = draw_detection_samples(dataset, split, predictions, min_score)
            path = model.directory.with_name(SAMPLES_FILE)
            write_atomic(path, render_contact_sheet(list(thumbnails.values())))
            tracker.log_results(results)
            tracker.log_artifacts(path)
        else:
            tracker.log_scores(point)
        return point
