"""Label sources. ``label_sources=NAME`` selects the module ``wsod/labeling/NAME``."""

from collections.abc import Sequence
from importlib import import_module
from typing import Protocol, cast

from wsod.stages.context import StageContext
from wsod.structures.labels import BoxLabels


class LabelSource(Protocol):
    """A module of this package satisfies it by defining the function."""

    def create_labels(self, context: StageContext, earlier: Sequence[BoxLabels]) -> BoxLabels:
        """Label the context's images, or refine the last of the ``earlier`` sources' labels."""


def load_label_source(name: str) -> LabelSource:
    return cast(LabelSource, import_module(f"{__name__}.{name}"))
