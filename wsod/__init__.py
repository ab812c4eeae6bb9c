"""Weakly supervised object detection: images and tags in, a detector out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsod.errors import WsodError

if TYPE_CHECKING:
    from wsod.api import (
        Run,
        evaluate,
        export,
        inspect,
        label,
        load,
        localize,
        predict,
        prepare,
        pretrain,
        probe,
        propose,
        run,
        tune,
    )
    from wsod.models.detector import Detector
    from wsod.structures.detections import Detections

__version__ = "0.6.0"
__all__ = [
    "Detections",
    "Detector",
    "Run",
    "WsodError",
    "evaluate",
    "export",
    "inspect",
    "label",
    "load",
    "localize",
    "predict",
    "prepare",
    "pretrain",
    "probe",
    "propose",
    "run",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that importing the package is fast."""
    if name not in __all__:
        raise AttributeError(f"module 'wsod' has no attribute '{name}'")
    module = {"Detector": "models.detector", "Detections": "structures.detections"}.get(name, "api")
    return getattr(import_module(f"wsod.{module}"), name)


def __dir__() -> list[str]:
    return __all__
