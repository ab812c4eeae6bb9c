"""Box voting, and prediction at another resolution than training's."""

import pytest
import torch
from architecture_helpers import list_image_paths, plan_job, train_model
from conftest import DENSE_SETTINGS

import wsod
from wsod.data.images import load_image
from wsod.models.dense.predictor import merge_boxes
from wsod.models.predictor import ImageInput
from wsod.models.stage import detect_objects
from wsod.stages.base import read_box_tables
from wsod.structures.box_tables import ScoredBoxes


def test_box_voting_averages_within_a_class_and_drops_zero_scores():
    boxes = torch.tensor([[0, 0, 0.5, 0.5], [0, 0, 0.6, 0.5], [0.6, 0.6, 1, 1]])[:, None]
    merged, scores, class_ids = merge_boxes(
        torch.tensor([[0.8, 0], [0.4, 0.3], [0, 0]]), boxes, 0.45
    )
    torch.testing.assert_close(merged, torch.tensor([[0, 0, 0.52, 0.5], [0, 0, 0.6, 0.5]]))
    assert scores.tolist() == pytest.approx([0.8, 0.3])
    assert class_ids.tolist() == [0, 1]


def test_zoom_applies_the_same_head_to_a_finer_grid(scenes, tmp_path):
    settings = DENSE_SETTINGS | {"retrain.rounds": 1, "train.steps": 3}
    plain = train_model(*plan_job(scenes, tmp_path / "plain", settings))
    context, job = plan_job(scenes, tmp_path / "zoomed", settings | {"predict.zoom": 1.5})
    zoomed = train_model(context, job)
    assert zoomed.head_digest == plain.head_digest

    detector, path = wsod.load(zoomed.directory), list_image_paths(scenes)[0]
    [(_, candidates)] = detector.predictor.score_images([ImageInput(lambda: load_image(path))])
    assert len(candidates.scores) == 48 * 1.5**2
    stored = read_box_tables(detect_objects(context, zoomed), ScoredBoxes)[0]
    assert detector.predict(path, 0).scores == pytest.approx(stored.scores, abs=1e-4)
