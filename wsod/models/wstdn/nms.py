"""Per-class non-maximum suppression of the WSTDN head's candidates."""

from torch import Tensor
from torchvision.ops import batched_nms

from wsod.models.predictor import MAX_DETECTIONS
from wsod.structures.boxes import compute_areas


def apply_nms(scores: Tensor, boxes: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return (boxes [K,4], scores [K], class_ids [K]) after per-class NMS, by descending score.

    The inputs are the fields of ``Candidates``. Empty boxes and zero scores are dropped.
    NMS runs on the top candidates, and on more if too few remain, which equals NMS on them all.
    """
    class_count = scores.shape[1]
    boxes = boxes.expand(-1, class_count, -1)
    scores = (scores * (compute_areas(boxes) > 0)).flatten()
    candidate_count = 6 * MAX_DETECTIONS
    while True:
        top_scores, indices = scores.topk(min(candidate_count, len(scores)))
        class_ids = indices % class_count
        top_boxes = boxes[indices // class_count, class_ids]
        keep = batched_nms(top_boxes, top_scores, class_ids, iou_threshold)[:MAX_DETECTIONS]
        if len(keep) == MAX_DETECTIONS or candidate_count >= len(scores):
            keep = keep[top_scores[keep] > 0]
            return top_boxes[keep], top_scores[keep], class_ids[keep]
        candidate_count *= 3
