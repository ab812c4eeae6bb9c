"""``wsod eval``: a stored model's metrics on one split."""

from copy import replace
from typing import Any

from wsod.config.components import reject_unread_settings
from wsod.config.recipes import flatten_settings, resolve_settings
from wsod.data.dataset import Dataset
from wsod.data.splits import choose_evaluation_split
from wsod.models.stored_model import StoredModel
from wsod.storage import Location
from wsod.workflows.pipeline import log_notes, open_pipeline


def evaluate_stored_model(
    directory: Location,
    dataset: Dataset,
    split: str | None,
    overrides: dict[str, Any],
    address: str | None,
) -> dict[str, Any]:
    model = StoredModel.from_directory(directory)
    architecture, provenance = model.settings.architecture, model.read_provenance()
    # The label sources only trained the model, so their proposals are not needed here.
    flat = flatten_settings(model.settings) | {"label_sources": ()} | overrides
    model = replace(model, settings=resolve_settings(None, flat))
    reject_unread_settings(overrides, {architecture}, f"a model with architecture={architecture}")
    with open_pipeline(dataset, address) as pipeline:
        dataset, split = choose_evaluation_split(
            pipeline.dataset, pipeline.files, provenance, split
        )
        metrics = (
            replace(pipeline, dataset=dataset).evaluate_model(model, split, provenance).metrics
        )
    log_notes(metrics.notes)
    return metrics.to_dict() | {"seconds": dict(pipeline.timer)}
