"""Which settings each component reads, so that a setting with no effect is refused.

A component is an architecture, a label source, ContraCAM or pretraining. A setting that is not
listed here is read by all of them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from wsod.config.settings import Settings
from wsod.errors import raise_input_errors


class Component(NamedTuple):
    key_prefixes: tuple[str, ...]
    remedy: str


COMPONENTS = {
    "dense": Component(
        ("label_sources", "retrain.", "predict.zoom"),
        "train the dense detector with architecture=dense",
    ),
    "wstdn": Component(
        (
            "proposals.",
            "head.",
            "refine.",
            "trunk.frozen",
            "trunk.scales",
            "train.proposals",
            "train.compile",
            "predict.proposals",
            "predict.flip",
            "predict.stages",
            "predict.agreement",
            "objects.proposals",
            "objects.mixup",
        ),
        "train the WSTDN head with --recipe wstdn, or add label_sources=wstdn to take "
        "pseudo-labels from it",
    ),
    "contracam": Component(("contracam.",), "add an objects.* setting, or use wsod localize"),
    "pretrain": Component(("pretrain.",), "use wsod pretrain"),
}
COMMAND_COMPONENTS = {"localize": ["contracam"], "pretrain": ["contracam", "pretrain"]}


def list_components(settings: Settings) -> set[str]:
    """Return the components that training a detector with ``settings`` runs."""
    components = {settings.architecture, *settings.label_sources}
    return components | {"contracam"} if settings.objects.is_enabled else components


def reject_unread_settings(keys: Iterable[str], components: set[str], model_name: str) -> None:
    """Raise for each of ``keys`` that belongs to a component outside ``components``."""
    raise_input_errors(
        [
            f"{key} has no effect on {model_name}: remove it, or {component.remedy}"
            for key in keys
            for name, component in COMPONENTS.items()
            if name not in components and key.startswith(component.key_prefixes)
        ]
    )
