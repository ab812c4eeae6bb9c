"""What label sources and architectures are handed to run their stages."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass
from functools import partial

from upath import UPath

from wsod.backbones.fetch import fetch_backbone
from wsod.backbones.precision import get_default_device, resolve_precision
from wsod.backbones.weights import BackboneFile
from wsod.config.recipes import flatten_settings, resolve_settings
from wsod.config.settings import Precision, Settings
from wsod.data.shards import choose_block_size
from wsod.data.store import Store
from wsod.stages.base import BlockStage, FileStage
from wsod.stages.image_set import ImageSet
from wsod.stages.tokens import EncodeImages, TokenConfig, TokenLocation, TokenSet
from wsod.stages.training import ensure_checkpoint
from wsod.storage import write_atomic
from wsod.storage.outputs import Outputs
from wsod.structures.executor import Executor
from wsod.training.checkpoint import Checkpoint, History
from wsod.training.job import TrainingJob


class PhaseTimer(dict[str, float]):
    """Seconds by phase of a command."""

    @contextmanager
    def measure_phase(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self[phase] = round(self.get(phase, 0) + time.perf_counter() - start_time, 1)


@dataclass(frozen=True)
class WorkingDirectory:
    """An output directory that only wsod uses, so its files need no protection."""

    directory: UPath

    def write_files(self, files: Mapping[str, bytes | str]) -> None:
        for name, content in files.items():
            write_atomic(self.directory / name, content)


@dataclass(frozen=True)
class StageContext:
    """The images of one split, under one set of settings."""

    images: ImageSet
    settings: Settings
    executor: Executor
    cache_directory: UPath
    timer: PhaseTimer
    outputs: Outputs | WorkingDirectory
    log_losses: Callable[[History, str], None] = lambda history, prefix: None

    def with_settings(self, overrides: dict[str, object]) -> StageContext:
        settings = resolve_settings(None, flatten_settings(self.settings) | overrides)
        return replace(self, settings=settings)

    def resolve_precision(self) -> Precision:
        precision = self.settings.precision
        return self.executor.call_on_worker(
            lambda: resolve_precision(precision, get_default_device())
        )

    def fetch_backbone(self, name: str | None = None) -> BackboneFile:
        settings = self.settings.trunk
        with self.timer.measure_phase("encode"):
            return fetch_backbone(name or settings.name, settings.pretrained, self.cache_directory)

    def encode_images(
        self, backbone: BackboneFile | None = None, patch_count: int | None = None
    ) -> TokenSet:
        """Encode what the cache lacks, by default for ``trunk.name`` and ``trunk.cells``."""
        config = TokenConfig(
            backbone=backbone or self.fetch_backbone(),
            patch_count=patch_count or self.settings.trunk.cells,
            precision=self.resolve_precision(),
        )
        digests, locations = self.images.digests, config.find_cached(self.cache_directory)
        if missing := {digest: i for i, digest in enumerate(digests) if digest not in locations}:
            stage = EncodeImages(config, list(missing), self.images, list(missing.values()))
            store = self.run_block_stage(stage, "encode")
            locations |= {digest: TokenLocation(store, row) for row, digest in enumerate(missing)}
        return TokenSet(config, digests, [locations[digest] for digest in digests])

    def run_file_stage(self, stage: FileStage, phase: str) -> UPath:
        """Return the stage's file in the cache, computing it if it is missing."""
        path = self.cache_directory / stage.name / stage.key
        with self.timer.measure_phase(phase):
            if not path.exists():
                write_atomic(path, stage.compute_content())
        return path

    def run_block_stage(
        self, stage: BlockStage, phase: str, directory: UPath | None = None
    ) -> Store:
        """Compute the missing blocks of the stage's store, in ``directory`` or in the cache."""
        directory = directory or self.cache_directory / stage.name
        store, row_count = Store(directory / f"{stage.name}-{stage.key}.zarr"), stage.row_count
        with self.timer.measure_phase(phase):
            store.create_arrays(row_count, choose_block_size(row_count), **stage.array_specs)
            if blocks := store.list_unfinished_blocks():
                stage.initialize_store(store)
                task = partial(stage.process_block, store)
                self.executor.map_blocks(stage.name, task, blocks, total=row_count)
        return store

    def run_training(
        self, job: TrainingJob, label: str = "", stop_step: int | None = None
    ) -> Checkpoint:
        """Train up to ``stop_step``, by default the job's last, from any checkpoint.

        A ``label`` names a job that precedes the model's own, in the progress bar and MLflow.
        """
        if stop_step is None:
            stop_step = job.optimizer_config.step_count
        with self.timer.measure_phase("train"):
            return ensure_checkpoint(self, job, label, stop_step)
