"""Evaluation of a model's detections on one split."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import compress

import numpy as np

from wsod.data.dataset import (
    TRAINING_SPLITS,
    Dataset,
    GroundTruth,
    build_tag_matrix,
    format_names,
    match_class_names,
)
from wsod.data.image_files import ImageFile
from wsod.data.provenance import TrainingProvenance
from wsod.evaluation import voc
from wsod.evaluation.coco import compute_coco_ap
from wsod.evaluation.error_analysis import count_errors
from wsod.evaluation.metrics import ClassMetrics, SplitMetrics
from wsod.structures.detections import Detections

# Of the tagged images. If more lack boxes, the others may not represent the split.
MAX_FRACTION_WITHOUT_BOXES = 0.1


def evaluate_split(
    dataset: Dataset,
    split: str,
    files: Sequence[ImageFile],
    predictions: Sequence[Detections],
    *,
    provenance: TrainingProvenance | None,
    min_score: float,
    proposals: Iterable[np.ndarray] | None = None,
) -> SplitMetrics:
    """Score ``predictions``, which has one entry for each image of ``split``.

    ``files`` covers all of ``dataset``, whose ground truth must be aligned with them. ``proposals``
    are in pixels. ``min_score`` applies only to the error counts. ``provenance=None`` skips the
    check for seen images, as for a run's own training split.
    """
    images, classes = dataset.get_split_images(split), predictions[0].classes
    tags, notes, seen_count = dataset.get_classes(split), [], None
    if provenance:
        count = len(provenance.find_seen_images(dataset, files, split))
        message = f"{count} of the {len(images)} images of split '{split}' or near-copies of them"
        if not provenance.fingerprints:
            notes.append(
                "the model does not record its training images: if it was trained on the "
                f"training split of this data, it has seen {message}"
            )
        elif seen_count := count:
            notes.append(f"the model was trained on {message}, which can inflate the scores")

    aliases = provenance.class_aliases if provenance else {}
    class_ids = match_class_names(dataset.get_classes(), classes, aliases)
    if unknown := [tag for tag in tags if tag not in class_ids]:
        notes.append(_describe_unknown_classes(unknown, classes, split))
    if not tags:
        notes.append(f"no image of split '{split}' has a tag, so there is nothing to score")
    is_tagged = build_tag_matrix(images, class_ids, len(classes))
    class_metrics = _score_tags(predictions, is_tagged)

    has_boxes = [image.name in dataset.ground_truth for image in images]
    names = {tag: classes[class_id] for tag, class_id in class_ids.items()}
    truths = [
        _rename_labels(dataset.ground_truth[i.name], names) for i in compress(images, has_boxes)
    ]
    if missing_count := has_boxes.count(False):
        is_minor = missing_count <= MAX_FRACTION_WITHOUT_BOXES * sum(bool(i.tags) for i in images)
        if any(truth.labels for truth in truths):
            outcome = "they are left out of the box metrics" if is_minor else "only tags are scored"
            notes.append(f"{missing_count} images of split '{split}' lack usable boxes: {outcome}")
        truths = truths if is_minor else []

    errors = map_coco = recall = None
    if truths:
        predictions = list(compress(predictions, has_boxes))
        class_metrics |= _score_boxes(predictions, truths, class_metrics)
        errors = count_errors(predictions, truths, min_score)
        if dataset.layout == "COCO" and split not in TRAINING_SPLITS:
            map_coco = compute_coco_ap(predictions, truths)
        if proposals is not None:
            recall = voc.compute_proposal_recall(compress(proposals, has_boxes), truths)
    if ignored := [name for name, metrics in class_metrics.items() if metrics.objects == 0]:
        notes.append(
            f"split '{split}' has only difficult or crowd objects of {format_names(ignored, 9)}, "
            "which mAP leaves out"
        )
    return SplitMetrics(
        split=split,
        images=len(images),
        seen_images=seen_count,
        map_50=voc.compute_mean(metrics.ap_50 for metrics in class_metrics.values()),
        map_50_voc12=voc.compute_mean(metrics.ap_50_voc12 for metrics in class_metrics.values()),
        corloc=voc.compute_mean(metrics.corloc for metrics in class_metrics.values()),
        tag_map=voc.compute_mean(metrics.tag_ap for metrics in class_metrics.values()),
        proposal_recall=recall,
        map_coco=map_coco,
        errors=errors,
        classes=class_metrics,
        unknown_classes=unknown,
        notes=notes,
    )


def _describe_unknown_classes(unknown: Sequence[str], classes: Sequence[str], split: str) -> str:
    nearest = {name: get_close_matches(name, classes, n=1) for name in unknown}
    # Probable misspellings come first, so that a long list does not hide them.
    entries = [f"'{name}' (nearest: '{match[0]}')" for name, match in nearest.items() if match]
    if others := [f"'{name}'" for name, match in nearest.items() if not match]:
        entries.append(format_names(others, 9))
    return (
        f"the scores leave out {len(unknown)} classes of split '{split}' that the model does not "
        f"have: {', '.join(entries)}"
    )


def _rename_labels(truth: GroundTruth, names: Mapping[str, str]) -> GroundTruth:
    """Use the model's class names. Other objects are marked difficult, so none counts as missed."""
    labels = tuple(names.get(label, "") for label in truth.labels)
    return truth._replace(labels=labels, difficult=truth.difficult | (np.array(labels, str) == ""))


def _score_tags(
    predictions: Sequence[Detections], is_tagged: np.ndarray
) -> dict[str, ClassMetrics]:
    """Compute the AP of ranking images by their top score for a class. ``is_tagged`` is [I,C]."""
    top_scores, results = np.zeros(is_tagged.shape), {}
    for row, detections in zip(top_scores, predictions, strict=True):
        np.maximum.at(row, detections.class_ids, detections.scores)
    for name, scores, flags in zip(predictions[0].classes, top_scores.T, is_tagged.T, strict=True):
        if image_count := int(flags.sum()):
            ap = voc.compute_average_precision(scores[scores > 0], flags[scores > 0], image_count)
            results[name] = ClassMetrics(images=image_count, tag_ap=ap.voc12)
    return results


def _score_boxes(
    predictions: Sequence[Detections],
    truths: Sequence[GroundTruth],
    tag_metrics: Mapping[str, ClassMetrics],
) -> dict[str, ClassMetrics]:
    """Add CorLoc and AP to ``tag_metrics``, for each class that has a ground-truth box."""
    image_matches = list(map(voc.match_detections, predictions, truths, strict=True))
    matches = voc.Matches._make(map(np.concatenate, zip(*image_matches, strict=True)))
    counts = Counter(
        label for truth in truths for label in compress(truth.labels, ~truth.difficult)
    )
    results = {}
    for class_id, name in enumerate(predictions[0].classes):
        corloc = voc.compute_mean(
            100 * image.is_matched[image.class_ids == class_id][:1].any()
            for image, truth in zip(image_matches, truths, strict=True)
            if name in truth.labels
        )
        if corloc is not None:
            results[name] = replace(tag_metrics[name], objects=counts[name], corloc=corloc)
        if counts[name]:
            selected = (matches.class_ids == class_id) & ~matches.is_ignored
            ap = voc.compute_average_precision(
                matches.scores[selected], matches.is_correct[selected], counts[name]
            )
            results[name] = replace(results[name], ap_50=ap.voc07, ap_50_voc12=ap.voc12)
    return results
