import json
from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from scoring_helpers import create_detections, create_ground_truth, independent_scores

from wsod.data.dataset import Dataset, ImageRecord
from wsod.data.duplicates import FINGERPRINT_LENGTH
from wsod.data.image_files import ImageFile
from wsod.data.layouts import read_dataset
from wsod.data.provenance import TrainingProvenance
from wsod.data.writers import format_detections
from wsod.evaluation.scoring import evaluate_split
from wsod.evaluation.voc import compute_average_precision

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


def create_fingerprint(seed):
    return np.random.default_rng(seed).bytes(FINGERPRINT_LENGTH)


def evaluate(truths, predictions, *, without_boxes=(), layout="VOC", provenance=None, **options):
    """Score a split ``test`` of one image for each of ``truths``."""
    indices = range(len(truths))
    images = [ImageRecord(str(i), "", tuple(sorted(set(truths[i].labels)))) for i in indices]
    ground_truth = {str(i): truths[i] for i in indices if i not in without_boxes}
    dataset = Dataset("data", layout, images, {"test": list(indices)}, ground_truth)
    files = [ImageFile("", "jpg", (100, 100), 1, create_fingerprint(i)) for i in indices]
    return evaluate_split(
        dataset, "test", files, predictions, provenance=provenance, min_score=0.3, **options
    )


def test_average_precision_matches_a_manual_computation():
    # Precision is 1 up to recall 1/4 and 2/3 up to 1/2; the other objects are not detected.
    ap = compute_average_precision(np.array([0.9, 0.8, 0.7]), np.array([1, 0, 1]), 4)
    assert ap == pytest.approx((100 * (3 + 3 * 2 / 3) / 11, 100 * (1 / 4 + 1 / 4 * 2 / 3)))
    assert compute_average_precision(np.zeros(0), np.zeros(0), 3) == (0, 0)


def test_duplicates_difficult_objects_and_the_iou_threshold():
    truths = [
        create_ground_truth((A, "cat"), (B, "cat"), difficult=[1]),
        create_ground_truth((A, "cat"), (C, "dog")),
        create_ground_truth(),
    ]
    predictions = [
        create_detections((B, 0.9, 0), (A, 0.8, 0), (A, 0.7, 0)),  # ignored, correct, duplicate
        create_detections(([0, 0, 10, 5], 0.6, 0), (A, 0.5, 0)),  # IoU exactly 0.5, correct
        create_detections(),
    ]
    metrics = evaluate(truths, predictions, proposals=iter([np.array([A])] * 3)).to_dict()
    assert metrics["classes"]["cat"] == pytest.approx(
        {"images": 2, "objects": 2, "ap_50": 77.27, "ap_50_voc12": 75, "corloc": 50, "tag_ap": 100}
    )
    assert (metrics["map_50_voc12"], metrics["corloc"]) == (37.5, 25)  # dog scores 0
    assert (metrics["proposal_recall"], metrics["tag_map"]) == (66.67, 50)
    assert json.loads(json.dumps(metrics, allow_nan=False)) == metrics

    tags_only = evaluate(truths, predictions, without_boxes=[0, 1])
    assert (tags_only.map_50, tags_only.corloc, tags_only.tag_map) == (None, None, 50)
    assert tags_only.notes == []


@pytest.mark.parametrize(
    ("missing_count", "expected_map", "outcome"), [(2, 100, "left out"), (3, None, "only tags")]
)
def test_box_metrics_need_boxes_on_nine_tenths_of_the_images(missing_count, expected_map, outcome):
    truths, predictions = [create_ground_truth((A, "cat"))], [create_detections((A, 0.9, 0))]
    metrics = evaluate(truths * 20, predictions * 20, without_boxes=range(missing_count))
    assert metrics.map_50 == expected_map
    assert f"{missing_count} images" in metrics.notes[0] and outcome in metrics.notes[0]


def test_a_class_with_only_difficult_objects_is_left_out_of_map():
    truth = create_ground_truth((A, "cat"), (B, "dog"), difficult=[1])
    metrics = evaluate([truth], [create_detections((A, 0.9, 0))], layout="COCO")
    assert (metrics.map_50, metrics.map_50_voc12) == (100, 100)
    assert metrics.map_coco == pytest.approx(100)
    assert (metrics.classes["dog"].objects, metrics.classes["dog"].ap_50) == (0, None)
    assert "only difficult or crowd objects of dog" in metrics.notes[0]


def test_a_class_that_the_model_lacks_is_named_and_left_out():
    truth = create_ground_truth((A, "cats"), (B, "DOG"), (C, "zebra"))
    detections = create_detections((A, 0.9, 0), (B, 0.8, 1))
    metrics = evaluate([truth], [detections], layout="COCO")
    assert (metrics.map_50, metrics.corloc, metrics.tag_map) == (100, 100, 100)
    assert metrics.map_coco == pytest.approx(100)
    assert (list(metrics.classes), metrics.unknown_classes) == (["dog"], ["cats", "zebra"])
    assert metrics.errors["missed"] == 0
    assert metrics.notes[0].endswith("'cats' (nearest: 'cat'), 'zebra'")


def test_no_shared_class_gives_no_score():
    truth = create_ground_truth((A, "cats"))
    metrics = evaluate([truth], [create_detections((A, 0.9, 0))], layout="COCO")
    assert {metrics.map_50, metrics.map_coco, metrics.corloc, metrics.tag_map} == {None}


def test_aliases_map_several_source_classes_to_one_model_class():
    truths = [create_ground_truth((A, "Kitten"), (B, "tabby")), create_ground_truth((A, "tabby"))]
    predictions = [create_detections((A, 0.9, 0), (B, 0.8, 0)), create_detections((A, 0.9, 0))]
    provenance = TrainingProvenance(class_aliases={"kitten": "cat", "tabby": "cat"})
    metrics = evaluate(truths, predictions, provenance=provenance)
    assert (metrics.map_50, metrics.unknown_classes) == (100, [])
    assert (metrics.classes["cat"].images, metrics.classes["cat"].objects) == (2, 3)


def test_classes_that_differ_only_in_case_are_scored_separately():
    truth = create_ground_truth((A, "K"), (B, "k"))
    detections = create_detections((A, 0.9, 0), (B, 0.8, 0), classes=("K", "k"))
    classes = evaluate([truth], [detections]).classes
    assert (classes["K"].ap_50, classes["k"].ap_50) == (100, 0)


@pytest.mark.parametrize(("seeds", "expected_count"), [([1, 2, 50], 2), ([50], 0)])
def test_seen_images_are_counted(seeds, expected_count):
    provenance = TrainingProvenance(fingerprints=list(map(create_fingerprint, seeds)))
    truths, predictions = [create_ground_truth((A, "cat"))] * 4, [create_detections()] * 4
    metrics = evaluate(truths, predictions, provenance=provenance)
    assert metrics.seen_images == expected_count
    assert ["2 of the 4 images" in note for note in metrics.notes] == [True] * bool(expected_count)


def test_the_seen_count_is_unknown_for_a_model_without_fingerprints():
    provenance = TrainingProvenance(train_split="test")
    metrics = evaluate(
        [create_ground_truth((A, "cat"))], [create_detections()], provenance=provenance
    )
    assert metrics.seen_images is None
    assert "does not record" in metrics.notes[0] and "1 of the 1 images" in metrics.notes[0]


def test_each_error_type_is_counted():
    truth = create_ground_truth(
        ([0, 0, 20, 20], "cat"),
        ([30, 0, 50, 20], "cat"),
        ([60, 60, 90, 90], "dog"),
        ([0, 80, 10, 90], "dog"),
        difficult=[3],
    )
    detections = create_detections(
        ([0, 0, 20, 20], 0.9, 0),  # correct
        ([0, 0, 20, 21], 0.9, 0),  # duplicate
        ([0, 0, 50, 20], 0.9, 0),  # merged
        ([60, 60, 70, 70], 0.9, 1),  # part
        ([40, 0, 60, 20], 0.9, 0),  # poorly_localised
        ([60, 60, 90, 90], 0.9, 0),  # wrong_class
        ([80, 0, 100, 20], 0.9, 0),  # background
        ([0, 80, 10, 90], 0.9, 1),  # matches the difficult object
        ([30, 0, 50, 20], 0.1, 0),  # below min_score
    )
    errors = evaluate([truth], [detections]).errors
    assert len(errors) == 8
    assert errors == dict.fromkeys(errors, 1) | {"missed": 2}


def test_coco_ap_averages_over_iou_thresholds_and_ignores_crowds():
    truth = create_ground_truth(([0, 0, 50, 50], "cat"), ([60, 60, 99, 99], "cat"), difficult=[1])
    detections = create_detections(([70, 70, 80, 80], 0.9, 0), ([0, 0, 50, 36], 0.8, 0))  # IoU 0.72
    assert evaluate([truth], [detections], layout="COCO").map_coco == pytest.approx(50)
    assert evaluate([truth], [detections]).map_coco is None


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_the_independent_scorer(shared, tmp_path, seed):
    dataset, random = read_dataset(shared / "data" / "voc-mini"), np.random.default_rng(seed)
    names = [image.name for image in dataset.get_split_images("test")]
    classes, predictions = dataset.get_classes("test"), []
    for truth in map(dataset.ground_truth.get, names):
        rows = [
            (box + random.normal(0, 0.15, 4) * np.tile(box[2:] - box[:2], 2), random.random(), i)
            for box, label in zip(truth.boxes, truth.labels, strict=True)
            for i in (classes.index(label), classes.index(label), random.integers(4))
        ]
        detections = create_detections(*sorted(rows, key=lambda row: -row[1]))
        predictions.append(replace(detections, classes=classes))
    path = tmp_path / "detections.json"
    path.write_text(format_detections(classes, zip(names, predictions, strict=True)))
    metrics = evaluate_split(dataset, "test", [], predictions, provenance=None, min_score=0.3)
    for key, expected in independent_scores(shared, "test", path).items():
        assert 10 < getattr(metrics, key) == pytest.approx(expected, abs=0.011)
    assert len(COCO(path).anns) == sum(map(len, predictions))
