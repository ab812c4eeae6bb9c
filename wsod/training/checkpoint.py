"""A checkpoint is one safetensors file, replaced atomically."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor
from upath import UPath

from wsod.backbones.weights import read_tensors, select_prefix, serialize_tensors
from wsod.errors import WsodError
from wsod.storage import write_atomic

FORMAT = 1
type History = list[dict[str, Any]]  # a step, and each loss term's mean since the previous entry


class Checkpoint(NamedTuple):
    step: int  # the number of completed steps
    model: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    history: History


def write_checkpoint(path: UPath, checkpoint: Checkpoint) -> None:
    record = json.dumps({"format": FORMAT, "step": checkpoint.step, "history": checkpoint.history})
    tensors = {"record": torch.frombuffer(bytearray(record, "utf-8"), dtype=torch.uint8)}
    tensors |= {f"model/{name}": value for name, value in checkpoint.model.items()}
    tensors |= {f"optimizer/{name}": value for name, value in checkpoint.optimizer.items()}
    write_atomic(path, serialize_tensors(tensors))


def read_checkpoint(path: UPath | None) -> Checkpoint | None:
    if not path or not path.exists():
        return None
    tensors = read_tensors(path)
    record = json.loads(tensors["record"].numpy().tobytes())
    if record["format"] > FORMAT:
        raise WsodError(f"{path} has format {record['format']}, above {FORMAT}: upgrade wsod")
    return Checkpoint(
        step=record["step"],
        model=select_prefix(tensors, "model/"),
        optimizer=select_prefix(tensors, "optimizer/"),
        history=record["history"],
    )
