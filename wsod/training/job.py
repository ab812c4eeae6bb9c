"""A training job: all that a worker needs, with or without a process group."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from upath import UPath

from wsod.storage.stage import Stage
from wsod.training.checkpoint import History
from wsod.training.loop import get_rank_and_world_size, run_training_loop
from wsod.training.prefetch import prefetch_batches
from wsod.training.trainer import OptimizerConfig


class TrainingJob(Stage, ABC):
    """Its fields are all that decides the weights, and its key names its checkpoint."""

    @property
    @abstractmethod
    def optimizer_config(self) -> OptimizerConfig: ...

    @property
    @abstractmethod
    def max_workers(self) -> int: ...

    @abstractmethod
    def build_network(self, device: torch.device) -> nn.Module:
        """Return a module that maps a batch to its loss terms by name."""

    @abstractmethod
    def load_batch(self, step: int, rank: int = 0, world_size: int = 1) -> tuple[Any, ...]:
        """Return a rank's part of a step's batch. It must depend on the arguments alone."""

    @property
    def is_short(self) -> bool:
        """Whether one process would finish before workers had made up for their start-up."""
        return False

    def get_checkpoint_path(self, run_directory: UPath) -> UPath:
        return run_directory / "checkpoints" / f"{self.key}.safetensors"

    def train_on_device(
        self, device: torch.device, report: Callable[[History], None], **loop_options: Any
    ) -> None:
        rank, world_size = get_rank_and_world_size()
        load_batch = partial(self.load_batch, rank=rank, world_size=world_size)
        load_batch.__module__ = self.__module__  # for loader processes to preload
        # A short job may run in a user's script, which loader processes would execute again.
        load_batches = partial(
            prefetch_batches, load_batch, device=device, allow_processes=not self.is_short
        )
        network = self.build_network(device)
        run_training_loop(network, load_batches, self.optimizer_config, report, **loop_options)
