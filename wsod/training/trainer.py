"""One optimizer step, for any module that returns its loss terms by name."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from wsod.backbones.backbone import Backbone
from wsod.config.settings import TrainSettings


def compute_learning_rate(settings: TrainSettings, step_count: int, step: int) -> float:
    """Return the learning rate at ``step``, which counts from 0."""
    if settings.schedule == "cosine":
        warmup = min(1, (step + 1) / (0.05 * step_count))
        return settings.lr * (warmup * (1 + math.cos(math.pi * step / step_count)) / 2)
    warmup = min(1, step / min(500, 0.1 * step_count))
    return settings.lr * ((1 + 2 * warmup) / 3 * (1 if 3 * step < 2 * step_count else 0.1))


class OptimizerConfig(NamedTuple):
    step_count: int
    schedule: Callable[[int], float]  # from a step to its learning rate
    algorithm: str
    weight_decay: float
    bias_weight_decay: float = 0  # for normalization layers too
    bias_lr_factor: float = 1
    backbone_lr_factor: float = 1
    max_gradient_norm: float | None = None
    lr_setting: str = "train.lr"  # the key that the error names if training diverges

    @classmethod
    def from_settings(cls, settings: TrainSettings, step_count: int) -> OptimizerConfig:
        return cls(
            step_count=step_count,
            schedule=partial(compute_learning_rate, settings, step_count),
            algorithm=settings.optimizer,
            weight_decay=settings.weight_decay,
            bias_lr_factor=2 if settings.optimizer == "sgd" else 1,
            backbone_lr_factor=settings.trunk_lr,
            max_gradient_norm=settings.clip,
        )


class Trainer:
    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self.model, self.config = model, config
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        in_backbone = {
            p for m in model.modules() if isinstance(m, Backbone) for p in m.parameters()
        }
        grouped = defaultdict(list)
        for parameter in self.parameters:
            factor = config.backbone_lr_factor if parameter in in_backbone else 1
            if parameter.ndim > 1:
                grouped[config.weight_decay, factor].append(parameter)
            else:
                grouped[config.bias_weight_decay, factor * config.bias_lr_factor].append(parameter)
        groups = [
            {"params": parameters, "weight_decay": decay, "lr_factor": factor}
            for (decay, factor), parameters in grouped.items()
        ]
        self.optimizer = (
            torch.optim.SGD(groups, momentum=0.9, fused=True)
            if config.algorithm == "sgd"
            else torch.optim.AdamW(groups, fused=True)
        )

    def take_step(self, step: int, *inputs: Any) -> dict[str, Tensor]:
        """Return the loss terms on the device, without synchronizing with it."""
        for group in self.optimizer.param_groups:
            group["lr"] = self.config.schedule(step) * group["lr_factor"]
        self.optimizer.zero_grad()
        losses = self.model(*inputs)
        terms = torch.stack(list(losses.values()))
        terms.sum().backward()
        if self.config.max_gradient_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.config.max_gradient_norm, foreach=True)
        self.optimizer.step()
        return dict(zip(losses, terms.detach(), strict=True))

    def get_state(self) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": value
            for index, parameter in enumerate(self.parameters)
            for name, value in self.optimizer.state[parameter].items()
        }

    def load_state(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            index, _, name = key.partition(".")
            parameter = self.parameters[int(index)]
            # Fused optimizers need their state in the parameter's memory format.
            template = parameter if value.shape == parameter.shape else value
            buffer = torch.empty_like(template, device=parameter.device)
            self.optimizer.state[parameter][name] = buffer.copy_(value)
