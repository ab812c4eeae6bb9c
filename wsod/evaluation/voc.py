"""PASCAL VOC metrics: average precision, CorLoc and proposal recall.

A detection matches a ground-truth box above IoU 0.5. AP and recall ignore difficult objects, and
CorLoc includes them. Ground-truth labels must be spelled as the detector's classes.
"""

from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from wsod.data.dataset import GroundTruth
from wsod.structures.boxes import compute_pairwise_iou
from wsod.structures.detections import Detections

IOU_THRESHOLD = 0.5


class AveragePrecision(NamedTuple):
    """In percent."""

    voc07: float  # the mean of the precision envelope at 11 recalls
    voc12: float  # the area under the precision envelope


class Matches(NamedTuple):
    """The outcome of each detection: all fields are [N]."""

    class_ids: np.ndarray
    scores: np.ndarray
    is_matched: np.ndarray  # it matches an object of its class
    is_correct: np.ndarray  # and no detection with a higher score matches that object
    is_ignored: np.ndarray  # the object that it matches is difficult


def compute_iou_matrix(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the IoU [M,N] of boxes ``a`` [M,4] and ``b`` [N,4], in float64."""
    return compute_pairwise_iou(torch.tensor(a).double(), torch.tensor(b).double()).numpy()


def compute_same_class_mask(detections: Detections, truth: GroundTruth) -> np.ndarray:
    """Return [N,M]: whether each detection has the class of each object."""
    return np.array(detections.labels, str)[:, None] == np.array(truth.labels, str)


def match_detections(detections: Detections, truth: GroundTruth) -> Matches:
    """Assign each detection to the object of its class with which it has the highest IoU."""
    ious = compute_iou_matrix(detections.boxes, truth.boxes) * compute_same_class_mask(
        detections, truth
    )
    # Column 0 stands for no object. It wins ties, so an IoU of exactly 0.5 is not a match.
    columns = np.c_[np.full(len(detections), IOU_THRESHOLD), ious].argmax(1)
    is_first = np.zeros(len(detections), bool)
    is_first[np.unique(columns, return_index=True)[1]] = True
    return Matches(
        class_ids=detections.class_ids,
        scores=detections.scores,
        is_matched=columns > 0,
        is_correct=is_first & (columns > 0),
        is_ignored=np.append(False, truth.difficult)[columns],
    )


def compute_average_precision(
    scores: np.ndarray, is_correct: np.ndarray, positive_count: int
) -> AveragePrecision:
    true_positives = is_correct[np.argsort(-scores, kind="stable")].cumsum()
    recall = true_positives / positive_count
    precision = 100 * true_positives / np.arange(1, len(scores) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    samples = np.append(envelope, 0)[np.searchsorted(recall, np.arange(11) / 10)]
    return AveragePrecision(float(samples.mean()), float(np.diff(recall, prepend=0) @ envelope))


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def compute_proposal_recall(
    proposals: Iterable[np.ndarray], truths: Iterable[GroundTruth]
) -> float | None:
    """Return the percentage of objects that a proposal matches. Proposals are [P,4], in pixels."""
    return compute_mean(
        100 * (iou > IOU_THRESHOLD)
        for boxes, truth in zip(proposals, truths, strict=True)
        for iou in compute_iou_matrix(truth.boxes[~truth.difficult], boxes).max(1, initial=0)
    )
