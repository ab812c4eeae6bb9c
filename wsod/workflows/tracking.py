"""The MLflow run of a training command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import replace

from wsod.config.recipes import parse_overrides, resolve_settings
from wsod.runtime.tracking import Tracker, read_run_record, start_run
from wsod.stages.context import StageContext
from wsod.storage import compute_hash
from wsod.storage.files import list_files
from wsod.training.job import TrainingJob


def compute_data_identity(context: StageContext) -> str:
    return compute_hash(context.images.shards.manifest.name, context.images.shard_rows.tolist())


@contextmanager
def track_training(
    context: StageContext, data_source: str, name: str = "", parent_run_id: str | None = None
) -> Iterator[tuple[StageContext, Tracker]]:
    """Yield a context that logs its losses. The same settings and data continue the same run."""
    identity, directory = compute_data_identity(context), context.outputs.directory
    key = compute_hash(context.settings.model_dump(), identity)
    run_id_file = directory / "checkpoints" / f"{key}.mlflow"
    with ExitStack() as stack:
        with context.timer.measure_phase("track"):
            tracker = stack.enter_context(
                start_run(name or directory.name, run_id_file, parent_run_id)
            )
        tracker.log_tags({"data.source": data_source, "data.identity": identity})
        yield replace(context, log_losses=tracker.log_losses), tracker


def migrate_checkpoint(context: StageContext, job: TrainingJob) -> None:
    """Rename a checkpoint of release 0.5.0 that has the context's settings and data for ``job``.

    Its key cannot be recomputed, but the MLflow run whose id lies beside it recorded both.
    """
    target = job.get_checkpoint_path(context.outputs.directory)
    if target.exists():
        return
    run_id_files = [
        target.with_name(name) for name in list_files(target.parent) if name.endswith(".mlflow")
    ]
    # With pretrain.debias=cycle two jobs match, and the older checkpoint is the first job's.
    for run_id_file in sorted(run_id_files, key=lambda path: path.stat().st_mtime):
        checkpoint = run_id_file.with_suffix("").with_suffix(".safetensors")
        record = read_run_record(run_id_file) if checkpoint.exists() else None
        if record and record.tags.get("data.identity") == compute_data_identity(context):
            overrides = parse_overrides(map("=".join, record.params.items()))
            if resolve_settings(context.settings.recipe, overrides) == context.settings:
                checkpoint.rename(target)
                return
