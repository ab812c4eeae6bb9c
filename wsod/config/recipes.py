"""Recipes, and how a recipe and the user's overrides become validated settings."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from wsod.config.components import list_components, reject_unread_settings
from wsod.config.settings import Settings
from wsod.errors import WsodError, raise_input_errors, reject_url_secrets

RECIPES: dict[str, dict[str, Any]] = {
    "fast": {"architecture": "dense", "label_sources": ["cams"]},
    "best": {
        "architecture": "dense",
        "label_sources": ["cams"],
        "retrain": {"rounds": 3},
        "predict": {"zoom": 1.35},
    },
    "wstdn": {"architecture": "wstdn"},
    "paper": {
        "architecture": "wstdn",
        "data": {"difficult": False},
        "proposals": {"limit": 2000},
        "trunk": {"name": "vgg16.tv_in1k", "frozen": False, "scales": [480, 576, 688, 864, 1200]},
        "head": {
            "pooling": "roi",
            "width": 4096,
            "encoders": 2,
            "encoder_width": 512,
            "attention_heads": 8,
            "mlp_ratio": 4,
            "tagger": False,
        },
        "refine": {
            "teacher": "mil",
            "stages": 3,
            "clusters": 3,
            "ignore": 0.1,
            "labels": "hard",
            "seeds": 1,
            "floor": 0,
            "regression": "smooth_l1",
        },
        "train": {
            "steps": 90_000,
            "batch": 2,
            "proposals": 2000,
            "optimizer": "sgd",
            "lr": 1e-3,
            "trunk_lr": 1,
            "weight_decay": 5e-4,
            "schedule": "step",
            "clip": None,
        },
        "predict": {"proposals": 2000, "stages": "last", "nms": 0.3},
    },
}
# The values of retrain.boxes, a shorthand for an architecture with its label sources.
BOXES_SHORTHAND: dict[str, dict[str, Any]] = {
    "regions": {"architecture": "dense", "label_sources": ["cams"]},
    "head": {"architecture": "dense", "label_sources": ["wstdn"]},
    "none": {"architecture": "wstdn", "label_sources": []},
}


def flatten_settings(tree: Mapping[str, Any] | BaseModel, prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in dict(tree).items():
        if isinstance(value, Mapping | BaseModel):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


DEFAULTS = flatten_settings(Settings())


def parse_overrides(assignments: Iterable[str] | None) -> dict[str, Any]:
    """Parse ``key=value`` arguments. A list is ``a,b`` or ``[a,b]``, and ``null`` unsets."""
    overrides: dict[str, Any] = {}
    for assignment in assignments or ():
        reject_url_secrets(assignment)
        key, equals, text = assignment.partition("=")
        if not equals:
            raise WsodError(f"'{assignment}' is not a setting: write key=value")
        if isinstance(DEFAULTS.get(key), tuple):
            overrides[key] = [item.strip() for item in text.strip("[]").split(",") if item.strip()]
        else:
            overrides[key] = None if text == "null" else text
    return overrides


def format_override(value: Any) -> str:
    """Format a value as ``parse_overrides`` reads it."""
    if isinstance(value, tuple | list):
        return f"[{','.join(map(str, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def resolve_settings(
    recipe: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    extra_components: Iterable[str] = (),
) -> Settings:
    """Return a recipe's settings with ``overrides``, which are nested or have dotted keys.

    An override is refused unless the model, a label source or one of ``extra_components`` reads it.
    """
    given = _expand_boxes_shorthand(flatten_settings(overrides or {}))
    recipe = recipe or given.get("recipe", "fast")
    if recipe not in RECIPES:
        raise WsodError(f"there is no recipe '{recipe}': choose one of {', '.join(RECIPES)}")
    reject_url_secrets(" ".join(map(str, given.values())))
    raise_input_errors([_describe_unknown_key(key) for key in given if key not in DEFAULTS])

    flat = flatten_settings(RECIPES[recipe]) | given | {"recipe": recipe}
    if "trunk.cells" in given:
        flat.setdefault("retrain.small_cells", None)
    if flat["architecture"] == "wstdn":  # it trains on tags, not on boxes
        flat["label_sources"] = ()
    elif "wstdn" not in (flat.get("label_sources") or ()):  # train.* configures WSTDN if it runs
        for name in ("lr", "batch"):
            if f"train.{name}" in given:
                flat.setdefault(f"retrain.{name}", given[f"train.{name}"])
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        group, _, name = key.rpartition(".")
        (tree.setdefault(group, {}) if group else tree)[name] = value
    settings = validate_model(Settings, tree)

    # A record of all settings, such as an MLflow run's parameters, has unread ones by design.
    if {key.partition(".")[0] for key in given} != Settings.model_fields.keys():
        components = list_components(settings) | set(extra_components)
        keys = [key for key, value in given.items() if key != "label_sources" or value]
        reject_unread_settings(keys, components, f"architecture={settings.architecture}")
    return settings


def _expand_boxes_shorthand(flat: dict[str, Any]) -> dict[str, Any]:
    if "retrain.boxes" not in flat:
        return flat
    if (value := str(flat.pop("retrain.boxes"))) not in BOXES_SHORTHAND:
        raise WsodError(f"retrain.boxes={value}: choose one of {', '.join(BOXES_SHORTHAND)}")
    if flat.keys() & BOXES_SHORTHAND[value]:
        raise WsodError("retrain.boxes sets architecture and label_sources: give it, or them")
    return flat | BOXES_SHORTHAND[value]


def validate_model[Model: BaseModel](
    model: type[Model], content: Mapping[str, Any], file: object = None
) -> Model:
    """Validate settings or the content of ``file``, and name every invalid key."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        prefix = f"{file}: " if file else ""
        raise_input_errors([prefix + _describe_error(item, model) for item in error.errors()])
        raise


def _describe_unknown_key(key: str, known_keys: dict[str, Any] = DEFAULTS) -> str:
    by_name = {known.rpartition(".")[2]: known for known in reversed(known_keys)}
    [match] = difflib.get_close_matches(key, [*known_keys, *by_name], n=1, cutoff=0)
    nearest = by_name.get(match, match)
    return f"there is no setting '{key}'; the nearest is '{nearest}'"


def _describe_error(error: Mapping[str, Any], model: type[BaseModel]) -> str:
    key = ".".join(map(str, error["loc"][: 2 if model is Settings else 4]))
    match error["type"]:
        case "extra_forbidden":
            return _describe_unknown_key(key, model.model_fields)
        case "missing":
            return f"{key} is missing"
        case "value_error":
            return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"{key}={error['input']}: {error['msg'][0].lower()}{error['msg'][1:]}"
