"""``wsod tune``: the trials, the best model and the report."""

import math
from copy import replace
from typing import Any

from wsod.cam.stage import FindRegions, fit_cams
from wsod.config.settings import Settings
from wsod.config.sweep import Sweep
from wsod.data.dataset import GroundTruth, format_names
from wsod.data.splits import SplitSelection
from wsod.data.writers import format_csv
from wsod.errors import WsodError
from wsod.runtime.tracking import start_run
from wsod.stages.base import read_box_tables
from wsod.stages.executor import LocalExecutor
from wsod.storage import compute_hash
from wsod.storage.outputs import Outputs
from wsod.structures.box_tables import ScoredBoxes
from wsod.sweeps.report import VariantSummary, build_table_row, render_sweep_report
from wsod.sweeps.search import Search
from wsod.sweeps.trial import SAMPLE_SUFFIX
from wsod.workflows.pipeline import Pipeline
from wsod.workflows.training import plan_training

MAX_SAMPLE_SIZE = 500  # images of each split that are scored before training ends
MIN_REGION_SCORE = 0.5  # weaker regions count as difficult objects


def run_sweep(
    pipeline: Pipeline, sweep: Sweep, splits: SplitSelection, settings: Settings, outputs: Outputs
) -> dict[str, Any]:
    """``settings`` are those of one variant, and decide the CAMs for ``region_map``."""
    dataset, (_, train_split, validation_split) = pipeline.dataset, splits
    assert validation_split
    images = dataset.get_split_images(validation_split)
    has_boxes = all(image.name in dataset.ground_truth for image in images)
    metric = sweep.metric or ("map_50" if has_boxes else "region_map")
    if metric in ("map_50", "corloc") and not has_boxes:
        raise WsodError(f"metric: {metric} needs ground-truth boxes, so use region_map")
    uses_cams = metric == "region_map" or settings.refine.uses_cams
    samples = {
        split + SAMPLE_SUFFIX: rows[:: math.ceil(len(rows) / MAX_SAMPLE_SIZE)]
        for split, rows in dataset.splits.items()
    }
    sampled_dataset = replace(dataset, splits=dataset.splits | samples)
    directory, key = outputs.directory / "trials", compute_hash(settings.model_dump())
    with start_run(outputs.directory.name, directory / f"{key}.mlflow") as tracker:
        search = Search(
            sweep=sweep,
            metric=metric,
            pipeline=replace(pipeline, dataset=sampled_dataset, executor=LocalExecutor()),
            train_split=train_split,
            validation_split=validation_split,
            directory=directory,
            regions=_find_reference_regions(pipeline, settings, splits) if uses_cams else {},
            parent_run_id=tracker.run_id,
        )
        search.run_remaining(pipeline)
        trials = [trial for config in search.list_configs() for trial in search.open_trials(config)]
        table = list(map(build_table_row, trials))
        outputs.write_file("results.csv", format_csv(table))
        names = dict.fromkeys(trial.name for trial in trials)
        summaries = [VariantSummary(name, trials) for name in names]
        ranking = sorted(summaries, key=lambda summary: -summary.means.get(metric, -1))
        if not ranking or metric not in (best := ranking[0]).means:
            raise WsodError(f"no trial finished: {format_names({str(t.error) for t in trials})}")

        trial = best.finished[0]  # selecting among the seeds would bias the score
        context, job = plan_training(search.create_context(pipeline, trial))
        checkpoint, context = context.run_training(job), replace(context, outputs=outputs)
        # The validation split selected this model, so it is not recorded as a held-out split.
        model = pipeline.save_model(context, job, checkpoint, train_split, test_split=None)
        report = render_sweep_report(search, summaries, ranking, context, model)
        outputs.write_file("report.html", report)
        tracker.log_scores(best.means, prefix="best/")
        tracker.log_tags(
            {"data.source": dataset.source, "sweep.metric": metric, "sweep.best": best.name}
        )
        tracker.log_artifacts(outputs.directory / "results.csv", outputs.directory / "report.html")
        tracker.log_model(model.directory)
    return {
        "out": str(outputs.directory),
        "metric": metric,
        "best": best.name,
        "score": best.means[metric],
        "settings": trial.changes,
        "trials": table,
        "mlflow_run": tracker.run_id,
    }


def _find_reference_regions(
    pipeline: Pipeline, settings: Settings, splits: SplitSelection
) -> dict[str, GroundTruth]:
    """Return a substitute for the validation ground truth, by CAMs that never saw those images."""
    train = pipeline.create_context(splits.train_split, settings)
    context = pipeline.create_context(splits.test_split, settings, classes=train.images.classes)
    images, regions = context.images, {}
    store = context.run_block_stage(
        FindRegions(images, context.encode_images(), fit_cams(train)), "localize"
    )
    for index, table in enumerate(read_box_tables(store, ScoredBoxes)):
        detections = table.to_detections(images.classes, images.get_size(index))
        regions[pipeline.dataset.images[images.shard_rows[index]].name] = GroundTruth(
            detections.boxes, tuple(detections.labels), difficult=table.scores < MIN_REGION_SCORE
        )
    return regions
