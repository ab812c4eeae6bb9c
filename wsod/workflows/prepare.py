"""``wsod prepare``: the shards, and the tokens of the splits that a run would use."""

from typing import Any

from wsod.config.settings import Settings
from wsod.data.splits import SplitSelection
from wsod.workflows.pipeline import Pipeline


def fill_cache(pipeline: Pipeline, splits: SplitSelection, settings: Settings) -> dict[str, Any]:
    token_store = None
    for split in filter(None, (splits.test_split, splits.train_split)):
        context = pipeline.create_context(split, settings)
        if settings.trunk.is_cached or settings.refine.uses_cams:
            token_store = str(context.encode_images().locations[0].store.directory)
    return {
        "images": len(pipeline.files),
        "manifest": str(context.images.shards.manifest),
        "tokens": token_store,
        "seconds": dict(pipeline.timer),
    }
