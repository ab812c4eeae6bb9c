"""``wsod label``: boxes for each image's own tags, and a list for review."""

from collections.abc import Iterator
from copy import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from wsod.backbones.precision import resolve_precision
from wsod.data.dataset import Dataset, build_tag_matrix, format_names, match_class_names
from wsod.data.exports import LabelExport
from wsod.data.image_files import ImageFile
from wsod.data.images import load_image
from wsod.data.writers import format_csv
from wsod.errors import WsodError
from wsod.models.architecture import load_architecture
from wsod.models.detector import Detector
from wsod.models.predictor import ImageInput
from wsod.progress import log_notice, show_progress
from wsod.stages.tokens import TokenConfig
from wsod.storage import get_cache_directory
from wsod.storage.outputs import Outputs
from wsod.structures.box_tables import ScoredBoxes


def calibrate_threshold(top_scores: np.ndarray, is_tagged: np.ndarray, default: float) -> float:
    """Return the score that best separates images' own tags from the other classes, by F1.

    Both arrays are [images,classes]. A box at the threshold is about as likely to show its class
    as not, whatever the scale of the model's scores.
    """
    if is_tagged.all() or not is_tagged.any():
        return default
    order = np.argsort(-top_scores, axis=None, kind="stable")
    scores, true_positives = top_scores.ravel()[order], is_tagged.ravel()[order].cumsum()
    last = (true_positives / (np.arange(1, len(order) + 1) + true_positives[-1])).argmax()
    return round(float(scores[last : last + 2].mean()), 3)


def _create_inputs(
    detector: Detector, dataset: Dataset, files: list[ImageFile]
) -> Iterator[ImageInput]:
    """Images that a run has encoded are read from the token cache."""
    settings, locations = detector.settings, {}
    if load_architecture(settings).predicts_from_cached_tokens(settings):
        precision = resolve_precision(settings.precision, detector.device)
        config = TokenConfig(detector.model.backbone, settings.trunk.cells, precision)
        locations = config.find_cached(get_cache_directory())
    for image, file in zip(dataset.images, files, strict=True):
        location = locations.get(file.digest)
        yield ImageInput(
            partial(load_image, image.url), location.read_array if location else None, file.size
        )


def write_labels(
    detector: Detector,
    files: list[ImageFile],
    export: LabelExport,
    outputs: Outputs,
    min_score: float | None,
) -> dict[str, Any]:
    """Every tag gets its top box, and all others that reach the threshold."""
    aliases = detector.model.read_provenance().class_aliases
    export.dataset = dataset = replace(export.dataset, class_aliases=aliases)
    tags = {tag for image in dataset.images for tag in image.tags}
    if not (class_ids := match_class_names(tags, detector.classes, aliases)):
        classes = format_names(detector.classes, 9)
        raise WsodError(f"no tag of {dataset.source} is a class of the model: {classes}")
    if unknown := tags - class_ids.keys():
        log_notice(f"note: the model has no class {format_names(unknown)}, so those get no boxes")
    is_tagged = build_tag_matrix(dataset.images, class_ids, len(detector.classes))

    predictor, top_scores, tables = detector.predictor, [], []
    with show_progress("label", len(files)) as advance:
        scored = predictor.score_images(_create_inputs(detector, dataset, files))
        for (_, candidates), tag_flags in zip(scored, is_tagged, strict=True):
            top_scores.append(candidates.scores.amax(0).numpy())
            # Each tag alone, so that no class suppresses another. The zero mask gives no boxes.
            masks = list(torch.eye(len(tag_flags))[tag_flags]) or [torch.zeros(1)]
            masked = (candidates._replace(scores=candidates.scores * mask) for mask in masks)
            tables.append(list(map(predictor.select_detections, masked)))
            advance(1)
    if min_score is None:
        min_score = calibrate_threshold(np.stack(top_scores), is_tagged, detector.min_score)

    labels = []
    review: list[dict[str, Any]] = []
    for image, file, by_tag, scores in zip(dataset.images, files, tables, top_scores, strict=True):
        kept = ScoredBoxes.concatenate([t[: max((t.scores >= min_score).sum(), 1)] for t in by_tag])
        labels.append(kept[np.argsort(-kept.scores)].to_detections(detector.classes, file.size))
        tag_scores = (
            (scores[class_ids[tag]] if tag in class_ids else 0, tag) for tag in image.tags
        )
        score, tag = min(tag_scores, default=(1, ""))
        review.append(
            {
                "image": image.name,
                "certainty": round(float(score), 3),
                "tag": tag,
                "boxes": len(kept),
            }
        )
    review.sort(key=lambda row: row["certainty"])
    export.write_labels(outputs, labels, format_csv(review))
    return {
        "images": len(labels),
        "boxes": sum(map(len, labels)),
        "min_score": min_score,
        "review_file": str(export.directory / export.review_name),
        "review": review,
    }
