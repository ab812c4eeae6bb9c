import shutil
import subprocess
import sys
from copy import replace

import numpy as np
import pytest
from conftest import DENSE_SETTINGS, ROOT, WSTDN_SETTINGS
from stage_helpers import create_context

from wsod.labeling import cams
from wsod.labeling.cams import compute_size_plausibility
from wsod.labeling.self_training import compute_loss_weights, select_tagged_boxes
from wsod.structures.box_tables import ScoredBoxes
from wsod.workflows.training import plan_training

SETTINGS = DENSE_SETTINGS | {"trunk.cells": 16, "train.steps": 2}
CENTER_SOURCE = """
import numpy as np
from wsod.structures.box_tables import ScoredBoxes
from wsod.structures.labels import BoxLabels

def create_labels(context, earlier):
    table = ScoredBoxes(np.float32([[0.25, 0.25, 0.75, 0.75]]), np.zeros(1, int), np.ones(1))
    count = len(context.images)
    return BoxLabels.from_images([table] * count, np.ones(count), "center")
"""


@pytest.fixture(autouse=True)
def short_teachers(monkeypatch):
    monkeypatch.setattr("wsod.models.dense.architecture.MAX_TEACHER_STEPS", 1)


def create_boxes(*rows):
    boxes, class_ids, scores = zip(*rows, strict=True)
    return ScoredBoxes(np.float32(boxes), np.array(class_ids), np.float32(scores))


@pytest.mark.parametrize("max_fitted_regions", [20_000, 1500])
def test_regions_of_the_wrong_size_are_less_plausible(monkeypatch, max_fitted_regions):
    monkeypatch.setattr(cams, "MAX_FITTED_REGIONS", max_fitted_regions)
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(4000, 4))
    sizes = np.exp(2 + 0.5 * embeddings[:, :2] + 0.1 * rng.normal(size=(4000, 2)))
    sizes[:20] *= 2, 1  # two merged objects
    sizes[20:40] *= 0.5  # a part
    merged, part, correct = np.split(compute_size_plausibility(embeddings, sizes), [20, 40])
    assert correct.mean() > 0.6 > 0.1 > max(merged.mean(), part.mean())
    assert part.min() > 0


def test_selection_keeps_the_strong_and_separate_boxes_of_each_tag():
    detections = create_boxes(
        ([0, 0, 0.5, 0.5], 2, 0.9),  # not tagged
        ([0.2, 0.2, 0.2, 0.5], 0, 0.8),  # no area
        ([0, 0, 0.5, 0.5], 0, 0.4),
        ([0, 0, 0.2, 0.2], 0, 0.35),  # inside a stronger box
        ([0, 0, 1, 1], 0, 0.32),  # around a stronger box
        ([0.5, 0.5, 1, 1], 0, 0.3),
        ([0, 0.5, 0.5, 1], 0, 0.1),  # weak for its class
        ([0, 0, 0.5, 0.5], 1, 0.05),
    )
    selected = select_tagged_boxes(detections, np.array([True, True, False]))
    assert selected.scores == pytest.approx([0.4, 0.3, 0.05])
    assert selected.boxes.tolist() == detections.boxes[[2, 5, 7]].tolist()
    assert len(select_tagged_boxes(detections, np.zeros(3, bool))) == 0


def test_loss_weights_do_not_depend_on_the_scale_of_a_class():
    scores = np.arange(11) / 10
    boxes = ScoredBoxes(np.zeros((22, 4)), np.repeat([0, 2], 11), np.r_[scores, scores / 50])
    first, second = compute_loss_weights(boxes).reshape(2, 11)
    assert first == pytest.approx(second)
    assert first[[5, 9, 10]] == pytest.approx([(5 / 9) ** 3, 1, 1])


def test_image_with_more_than_48_boxes_keeps_them_all(scenes, tmp_path, monkeypatch):
    corners = np.indices((8, 8)).reshape(2, -1).T / 8

    def create_grid_regions(maps, class_ids):
        boxes = np.float32(np.c_[corners, corners + 0.1])
        return ScoredBoxes(boxes, np.full(64, class_ids[0]), np.ones(64, np.float32))

    assert len(select_tagged_boxes(create_grid_regions(None, [0]), np.ones(1, bool))) == 64
    monkeypatch.setattr("wsod.cam.stage.extract_regions", create_grid_regions)
    overrides = SETTINGS | {"retrain.rounds": 1, "retrain.collages": 0}
    _, job = plan_training(create_context(scenes, overrides, cache_directory=tmp_path))
    assert np.bincount(job.labels.image_indices).tolist() == [64] * 17
    _, targets = job.load_batch(0)
    assert (targets.box_weights > 0).sum(1).tolist() == [64] * 6


def test_training_completes_without_any_region(scenes, tmp_path, monkeypatch):
    no_regions = create_boxes(([0, 0, 1, 1], 0, 1))[:0]
    monkeypatch.setattr("wsod.cam.stage.extract_regions", lambda *arguments: no_regions)
    overrides = SETTINGS | {"retrain.small_cells": 48}
    context = create_context(scenes, overrides, cache_directory=tmp_path)
    assert cams.create_labels(context, []).boxes.shape == (0, 4)
    context, job = plan_training(context)
    assert (context.settings.trunk.cells, context.run_training(job).step) == (16, 2)


@pytest.mark.parametrize(
    ("overrides", "source"),
    [
        (SETTINGS | {"retrain.rounds": 1}, "cams"),
        (SETTINGS, "self_training"),
        (
            WSTDN_SETTINGS
            | SETTINGS
            | {"architecture": "dense", "label_sources": ["wstdn"], "retrain.rounds": 1},
            "wstdn",
        ),
    ],
)
def test_source_labels_each_image_with_its_own_tags_only(scenes, overrides, source):
    context = create_context(scenes, overrides)
    tags = context.images.tags.copy()
    tags[[0, 8, 16]] = False
    context, job = plan_training(replace(context, images=replace(context.images, tags=tags)))
    labels = job.labels
    assert set(labels.sources) == {source}
    assert tags[labels.image_indices, labels.class_ids].all()
    assert set(labels.image_indices) == set(np.flatnonzero(tags.any(1)))
    assert ((labels.loss_weights > 0) & (labels.loss_weights <= 1)).all()
    assert ((labels.boxes >= 0) & (labels.boxes <= 1)).all()
    assert (labels.patch_targets.read_row("class_ids", 0) == -1).all()
    assert context.run_training(job, stop_step=2).step == 2


def test_runs_share_their_teachers_and_collages(scenes, tmp_path):
    def plan_job(overrides):
        return plan_training(
            create_context(scenes, SETTINGS | overrides, cache_directory=tmp_path)
        )[1]

    first = plan_job({"retrain.rounds": 3})
    second = plan_job({"recipe": "best", "train.lr": 0.1, "train.steps": 0, "train.batch": 2})
    assert np.array_equal(first.labels.boxes, second.labels.boxes)
    assert len(list(tmp_path.glob("teachers/checkpoints/*"))) == 2
    assert len(list(tmp_path.glob("collages/*"))) == 1


def test_new_label_source_is_one_file_and_one_name(scenes, tmp_path):
    package = shutil.copytree(ROOT / "wsod", tmp_path / "wsod")
    (package / "labeling" / "center.py").write_text(CENTER_SOURCE)
    overrides = SETTINGS | {"label_sources": ["center"], "retrain.rounds": 1}
    script = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from stage_helpers import create_context
from wsod.workflows.training import plan_training

context, job = plan_training(create_context({str(scenes)!r}, {overrides}))
print(*set(job.labels.sources), len(job.labels.boxes), context.run_training(job).step)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "center 17 2\n"
