"""Prediction with the dense detector."""

from collections.abc import Iterator, Sequence
from itertools import batched

import torch
from torch import Tensor
from torchvision.ops import nms

from wsod.backbones.encoder import choose_batch_size
from wsod.backbones.grids import compute_grid_size
from wsod.models.dense.head import DenseHead
from wsod.models.predictor import MAX_DETECTIONS, Candidates, ImageInput, Predictor
from wsod.models.stored_model import StoredModel
from wsod.structures.boxes import EPSILON, compute_pairwise_iou

NMS_CANDIDATES = 1500
VOTING_IOU = 0.6  # a candidate votes for a kept box of its class above this IoU


def merge_boxes(
    scores: Tensor, boxes: Tensor, iou_threshold: float
) -> tuple[Tensor, Tensor, Tensor]:
    """NMS with box voting, in operators that ONNX has. Return boxes, scores and class ids."""
    class_count = scores.shape[1]
    scores, indices = scores.flatten().topk(torch.sym_min(NMS_CANDIDATES, scores.numel()))
    class_ids, boxes = indices % class_count, boxes[indices // class_count, 0]
    shifted = boxes + 2 * class_ids[:, None].float()  # so that different classes never overlap
    keep = nms(shifted, scores, iou_threshold)[:MAX_DETECTIONS]
    is_voter = compute_pairwise_iou(shifted[keep], shifted) > VOTING_IOU
    votes = is_voter * scores.square() + EPSILON * EPSILON
    merged, is_positive = votes @ boxes / votes.sum(1, keepdim=True), scores[keep] > 0
    return merged[is_positive], scores[keep][is_positive], class_ids[keep][is_positive]


class DensePredictor(Predictor):
    suppress_duplicates = staticmethod(merge_boxes)

    def __init__(self, model: StoredModel, device: torch.device) -> None:
        super().__init__(model, device)
        self.patch_count = round(self.patch_count * model.settings.predict.zoom**2)
        self.token_arrays = ["tokens"] if model.format == 2 else model.backbone.token_arrays
        self.channels = len(self.token_arrays) * model.backbone.width
        self.head = model.load_head(DenseHead(self.channels, len(model.classes))).to(device)

    def score_batch(self, inputs: Sequence[ImageInput]) -> Iterator[Candidates]:
        self.encode_uncached(inputs)
        batch_size = choose_batch_size(self.patch_count * self.channels, self.device)
        for batch in batched(inputs, batch_size, strict=False):
            tokens = [torch.cat([*item.tokens.values()], -1).to(self.device) for item in batch]
            grids = torch.tensor([compute_grid_size(item.size, self.patch_count) for item in batch])
            scores, boxes = self.head.predict_candidates(
                torch.stack(tokens), grids.to(self.device), int(grids.max())
            )
            yield from map(Candidates, scores.cpu(), boxes.cpu(), strict=True)
