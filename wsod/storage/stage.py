"""The base of every cached step."""

import json
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel
from upath import UPath

from wsod.storage import compute_hash


def exclude_from_key() -> Any:
    """Declare a field that cannot change the output, such as where another field's data is."""
    return field(compare=False)


@dataclass(frozen=True)
class Stage:
    """A step's inputs. Its output is named by a key that is derived from all of them."""

    name: ClassVar[str]  # of its directory in the cache, and of its progress bar
    version: ClassVar[int] = 1  # raise it when the same inputs would give another output

    @cached_property
    def key(self) -> str:
        return compute_hash(self.name, self.version, json.dumps(self, default=_describe_input))

    def __getstate__(self) -> dict[str, Any]:
        """Send the inputs to other processes, without whatever has been loaded from them."""
        return {item.name: getattr(self, item.name) for item in fields(self)}


def _describe_input(value: Any) -> Any:
    if isinstance(value, UPath):  # a cached file is named by its key, wherever the cache is
        return value.name
    if isinstance(value, np.ndarray):
        return compute_hash(value.tobytes(), value.shape, str(value.dtype))
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return {item.name: getattr(value, item.name) for item in fields(value) if item.compare}
    raise TypeError(f"a stage's input of type {type(value).__name__} has no cache key")
