"""Device transfers for tensors nested in tuples, named tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """Apply ``function`` to every tensor in ``nested``. Other values pass through."""
    if isinstance(nested, dict):
        return {key: map_tensors(function, value) for key, value in nested.items()}
    if isinstance(nested, tuple | list):
        constructor = getattr(nested, "_make", type(nested))
        return constructor(map_tensors(function, item) for item in nested)
    return function(nested) if isinstance(nested, Tensor) else nested


def pin_tensors[T](nested: T) -> T:
    return map_tensors(Tensor.pin_memory, nested)


def move_to_device[T](nested: T, device: torch.device) -> T:
    """Copy ``nested`` to ``device``. A copy from pinned memory is asynchronous."""
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), nested)
