"""``wsod pretrain``: self-supervised training of an encoder."""

from typing import Any

from wsod.backbones.backbone import create_network
from wsod.backbones.fetch import open_encoder
from wsod.config.settings import Settings
from wsod.contracam.encoder_directory import serialize_encoder
from wsod.contracam.pretraining import PretrainingJob
from wsod.contracam.stage import find_objects
from wsod.data.splits import choose_train_split
from wsod.data.store import Store
from wsod.storage.outputs import Outputs
from wsod.workflows.pipeline import Pipeline
from wsod.workflows.tracking import migrate_checkpoint, track_training


def pretrain_encoder(pipeline: Pipeline, settings: Settings, outputs: Outputs) -> dict[str, Any]:
    """With ``debias=cycle``: train, localize objects with that encoder, and train again."""
    create_network(settings.pretrain.trunk, dense=False)  # an unknown name fails before any work
    split = choose_train_split(pipeline.dataset, settings.data.train_split)
    context = pipeline.create_context(split, settings, outputs)
    with track_training(context, pipeline.dataset.source) as (context, tracker):
        tracker.log_params(settings)

        def train_encoder(name: str, objects: Store | None, label: str = "") -> dict[str, Any]:
            job = PretrainingJob.from_settings(context.images, objects, settings)
            migrate_checkpoint(context, job)
            checkpoint = context.run_training(job, label)
            files = serialize_encoder(
                settings.pretrain.trunk, checkpoint.model, settings.model_dump(mode="json")
            )
            outputs.write_files({f"{name}/{file}": content for file, content in files.items()})
            directory = outputs.directory / name
            tracker.log_artifacts(*(directory / file for file in files), artifact_path=name)
            return {
                "encoder": str(directory),
                "last": checkpoint.history[-1],
                "mlflow_run": tracker.run_id,
            }

        metrics: dict[str, Any] = {}
        objects = find_objects(context) if settings.pretrain.debias == "encoder" else None
        if settings.pretrain.debias == "cycle":
            metrics["first"] = train_encoder("first", None, label="first")
            objects = find_objects(context, open_encoder(outputs.directory / "first"))
        return pipeline.write_metrics(outputs, metrics | train_encoder("encoder", objects))
