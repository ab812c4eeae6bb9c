"""A scanned data set and an executor, from which workflows create stage contexts."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from wsod.config.components import list_components
from wsod.config.settings import Settings
from wsod.data.alignment import align_ground_truth
from wsod.data.dataset import Dataset
from wsod.data.image_files import ImageFile, scan_image_files
from wsod.data.provenance import TrainingProvenance
from wsod.errors import raise_input_errors
from wsod.evaluation.metrics import SplitMetrics
from wsod.evaluation.scoring import evaluate_split
from wsod.models.architecture import load_architecture
from wsod.models.job import DetectorJob
from wsod.models.stage import detect_objects
from wsod.models.stored_model import PROVENANCE_FILE, StoredModel
from wsod.progress import log_notice
from wsod.runtime.capacity import find_storage_problems
from wsod.runtime.executor import RayExecutor
from wsod.stages.base import read_box_tables
from wsod.stages.context import PhaseTimer, StageContext, WorkingDirectory
from wsod.stages.image_set import ImageSet
from wsod.stages.sharding import ensure_shards
from wsod.storage import get_cache_directory
from wsod.storage.outputs import Outputs
from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.detections import Detections
from wsod.structures.executor import Executor
from wsod.training.checkpoint import Checkpoint


class Evaluation(NamedTuple):
    predictions: list[Detections]
    metrics: SplitMetrics
    min_score: float  # the model's default threshold


@dataclass(frozen=True)
class Pipeline:
    """It holds the ground truth, which it passes to evaluation and never to a stage."""

    dataset: Dataset
    files: list[ImageFile]
    executor: Executor
    cache_directory: UPath = field(default_factory=get_cache_directory)
    timer: PhaseTimer = field(default_factory=PhaseTimer)

    def create_context(
        self,
        split: str | None,
        settings: Settings,
        outputs: Outputs | WorkingDirectory | None = None,
        classes: list[str] | None = None,
    ) -> StageContext:
        """Write the shards, and return a context for ``split``, or for all images if it is None."""
        dataset, cache_directory = self.dataset, self.cache_directory
        proposals = settings.proposals if "wstdn" in list_components(settings) else None
        with self.timer.measure_phase("prepare"):
            shards = ensure_shards(
                dataset.images, self.files, proposals, cache_directory, self.executor
            )
        images = ImageSet.from_dataset(
            dataset,
            self.files,
            shards,
            rows=dataset.get_split_indices(split) if split else list(range(len(self.files))),
            classes=classes,
            include_difficult=settings.data.difficult,
        )
        outputs = outputs or WorkingDirectory(cache_directory)
        return StageContext(images, settings, self.executor, cache_directory, self.timer, outputs)

    def save_model(
        self,
        context: StageContext,
        job: DetectorJob,
        checkpoint: Checkpoint,
        train_split: str,
        test_split: str | None,
    ) -> StoredModel:
        """Write ``model/`` to the context's outputs, with the record of its training images."""
        provenance = TrainingProvenance.from_dataset(
            self.dataset, self.files, train_split, test_split
        )
        context.outputs.write_files({f"model/{PROVENANCE_FILE}": provenance.to_bytes()})
        return job.save_model(context, checkpoint.model, "model")

    def write_metrics(self, outputs: Outputs, metrics: dict[str, Any]) -> dict[str, Any]:
        """Add the seconds of each phase, and write ``metrics.json``."""
        metrics["seconds"] = dict(self.timer)
        outputs.write_file("metrics.json", json.dumps(metrics, indent=2) + "\n")
        return metrics

    def evaluate_model(
        self, model: StoredModel, split: str, provenance: TrainingProvenance | None = None
    ) -> Evaluation:
        """With ``provenance``, the metrics count the images that the model was trained on."""
        context = self.create_context(split, model.settings)
        architecture = load_architecture(model.settings)
        min_score = architecture.get_min_score(model.settings)
        images, store = context.images, detect_objects(context, model)
        with self.timer.measure_phase("evaluate"):
            sizes = list(map(images.get_size, range(len(images))))
            tables = zip(read_box_tables(store, ScoredBoxes), sizes, strict=True)
            predictions = [table.to_detections(model.classes, size) for table, size in tables]
            proposals = (
                images.read_proposals(i) * np.tile(size, 2) for i, size in enumerate(sizes)
            )
            metrics = evaluate_split(
                self.dataset,
                split,
                self.files,
                predictions,
                provenance=provenance,
                min_score=min_score,
                proposals=proposals if architecture.uses_proposals else None,
            )
        return Evaluation(predictions, metrics, min_score)


def log_notes(notes: list[str]) -> None:
    for note in dict.fromkeys(notes):
        log_notice(f"note: {note}")


@contextmanager
def open_pipeline(
    dataset: Dataset,
    address: str | None = None,
    workers: int | None = None,
    output_directory: UPath | None = None,
) -> Iterator[Pipeline]:
    """A private Ray starts only if a stage has work to do."""
    with ExitStack() as stack:
        executor, timer = RayExecutor(stack, address, workers), PhaseTimer()
        with timer.measure_phase("read"):
            if not executor.is_private:
                executor.reserve_cluster()
                raise_input_errors(find_storage_problems(dataset.images[0].url, output_directory))
            files = scan_image_files(dataset.images)
            dataset = align_ground_truth(dataset, files)
        log_notes(dataset.notes)
        yield Pipeline(dataset, files, executor, timer=timer)
