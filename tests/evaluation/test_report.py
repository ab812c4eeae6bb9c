import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scoring_helpers import create_dataset, create_detections, create_ground_truth, save_textures

from wsod.data.image_files import scan_image_files
from wsod.data.provenance import TrainingProvenance
from wsod.evaluation.figures import plot_score_curves
from wsod.evaluation.metrics import RunMetrics
from wsod.evaluation.report import render_report
from wsod.evaluation.scoring import evaluate_split
from wsod.evaluation.visualization import (
    draw_detection_samples,
    render_contact_sheet,
    render_heatmap_overlay,
)

BOX, CLASS_NAME = [40, 30, 120, 90], "<b>\udce9"  # the surrogate is a Latin-1 byte of a file name
PREDICTIONS = [create_detections((BOX, 0.9, 0), classes=[CLASS_NAME], size=(160, 120))] * 3


@pytest.fixture
def dataset(tmp_path):
    """Three training images, and three test images of which one is a training image's file."""
    images = save_textures(tmp_path, [[CLASS_NAME]] * 5)
    images.append(images[0]._replace(name="copy.jpg"))
    ground_truth = {image.name: create_ground_truth((BOX, CLASS_NAME)) for image in images}
    dataset = create_dataset(images, train=range(3), test=range(3, 6))
    return replace(dataset, ground_truth=ground_truth)


@pytest.fixture
def metrics(dataset):
    files = scan_image_files(dataset.images)
    provenance = TrainingProvenance.from_dataset(dataset, files, "train", "test")
    return RunMetrics(
        train=evaluate_split(dataset, "train", files, PREDICTIONS, provenance=None, min_score=0.5),
        test=evaluate_split(
            dataset, "test", files, PREDICTIONS, provenance=provenance, min_score=0.5
        ),
    )


def render(dataset, metrics):
    return render_report(
        dataset,
        metrics,
        PREDICTIONS,
        name="birds",
        recipe="fast",
        settings={"train.lr": 0.001},
        min_score=0.5,
        history=[{"step": 1, "loss": 2.0}, {"step": 2, "loss": 1.0}],
        seconds={"encode": 1.5},
    )


def test_run_metrics_take_corloc_from_training_and_the_rest_from_test(metrics):
    metrics = replace(metrics, train=replace(metrics.train, corloc=12.345, map_50=1.0))
    values = metrics.to_dict()
    assert list(values.pop("splits")) == ["test", "train"]
    assert values == {
        "map_50": 100,
        "map_50_voc12": 100,
        "map_coco": None,
        "tag_map": 100,
        "proposal_recall": None,
        "seen_images": 1,
        "corloc": 12.35,
        "protocol": metrics.test.protocol,
        "train_split": "train",
        "test_split": "test",
    }
    values = replace(metrics, test=None).to_dict()
    assert (values["map_50"], values["test_split"], values["corloc"]) == (None, None, 12.35)


def test_the_report_shows_seen_images_and_escapes_names(dataset, metrics):
    html = render(dataset, metrics).encode().decode()
    assert "3 test images, of which 1 were seen in training" in html
    assert "trained on 1 of the 3 images" in html
    assert "<td>&lt;b&gt;\\udce9" in html and "<td><b>" not in html
    assert (html.count("data:image/jpeg"), html.count("data:image/svg")) == (3, 1)


def test_the_report_says_when_there_is_no_test_split(dataset, metrics):
    html = render(dataset, replace(metrics, test=None))
    assert "no score on unseen images" in html
    assert "</b>CorLoc" in html and "</b>mAP" not in html


def test_samples_show_ground_truth_in_white_and_only_confident_detections(dataset):
    confident, unconfident = (
        draw_detection_samples(dataset, "test", PREDICTIONS, min_score) for min_score in (0.5, 0.95)
    )
    left_edge = 100, 150
    assert unconfident[0].getpixel(left_edge) == (255, 255, 255)
    assert confident[0].getpixel(left_edge) == (250, 97, 66)
    sheet = Image.open(io.BytesIO(render_contact_sheet([*confident.values()] * 2)))
    assert sheet.size == (4 * 406, 2 * 306)


def test_an_overlay_darkens_the_image_where_the_heatmap_is_low():
    rgb, heatmap = np.full((64, 64, 3), 200, np.uint8), np.repeat([[0, 0, 1, 1]], 4, axis=0)
    without_boxes, with_box = (
        Image.open(io.BytesIO(render_heatmap_overlay(rgb, heatmap, boxes))).convert("L")
        for boxes in (np.zeros((0, 4)), np.array([[0, 0, 0.5, 1]]))
    )
    assert [without_boxes.getpixel((x, 32)) for x in (0, 60)] == pytest.approx([50, 200], abs=3)
    assert with_box.getpixel((0, 32)) > 180


def test_score_curves_accept_dollar_signs_in_names():
    curves = {r"$\invalid$": {1: 10.0, 2: 20.0}}
    assert plot_score_curves({"mAP": curves, "CorLoc": curves}).startswith("data:image/svg+xml")
