"""Prediction with the WSTDN head."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from wsod.backbones.grids import reshape_to_grid
from wsod.backbones.precision import create_autocast
from wsod.models.predictor import Candidates, ImageInput, Predictor
from wsod.models.stored_model import StoredModel
from wsod.models.wstdn.agreement import apply_cam_agreement
from wsod.models.wstdn.head import WstdnHead
from wsod.models.wstdn.network import WstdnNetwork
from wsod.models.wstdn.nms import apply_nms
from wsod.models.wstdn.views import (
    View,
    build_pixel_view,
    build_token_view,
    compute_canvas_size,
    compute_input_size,
)
from wsod.structures.boxes import decode_offsets, flip_boxes
from wsod.structures.tensors import move_to_device


class WstdnPredictor(Predictor):
    token_arrays = "tokens", "summary"
    suppress_duplicates = staticmethod(apply_nms)

    def __init__(self, model: StoredModel, device: torch.device) -> None:
        super().__init__(model, device)
        head = model.load_head(WstdnHead(model.backbone.width, len(model.classes), self.settings))
        backbone = None if self.settings.trunk.is_cached else model.backbone.load_network()
        self.network = WstdnNetwork(backbone, head, self.settings).to_device(device).eval()

    def prefetch_input(self, item: ImageInput) -> ImageInput:
        if item.proposals is None:
            from wsod.proposals.search import generate_proposals  # Numba is slow to import

            boxes = generate_proposals(item.image, self.settings.proposals.limit)
            item.proposals = boxes / np.array(item.size * 2, np.float32)
        return super().prefetch_input(item)

    def score_batch(self, inputs: Sequence[ImageInput]) -> Iterator[Candidates]:
        head, weight = self.network.head, self.settings.predict.agreement
        if self.settings.trunk.is_cached:
            self.encode_uncached(inputs)
        on_device = [self._score_image(item) for item in inputs]  # a GPU is synchronized once
        for item, (scores, boxes) in zip(inputs, on_device, strict=True):
            candidates = Candidates(scores.cpu(), boxes.cpu())
            if head.class_maps and weight:
                grid = reshape_to_grid(item.tokens["tokens"].to(self.device).float(), item.size)
                candidates = apply_cam_agreement(head.class_maps, grid, candidates, weight)
            yield candidates

    def _score_image(self, item: ImageInput) -> tuple[Tensor, Tensor]:
        """Return the fields of ``Candidates`` on the device, averaged over scales and flips."""
        settings, head = self.settings, self.network.head
        proposals = torch.as_tensor(item.proposals)[: settings.predict.proposals]
        proposals = move_to_device(proposals, self.device)
        last_stages = slice(-settings.refine.stages, None)
        stages = {"first": slice(1), "last": last_stages, "all": slice(None)}
        flips = [False, True] if settings.predict.flip else [False]
        view_scores, view_boxes = [], []
        for scale, is_flipped in product(settings.trunk.scales or [None], flips):
            view = move_to_device(self._build_view(item, scale, is_flipped), self.device)
            boxes = flip_boxes(proposals) if is_flipped else proposals
            with create_autocast(settings.precision, self.device):
                if not (item.tokens and is_flipped):  # a flip only reorders cached tokens
                    features = self.network.extract_features(view)
                pooled = head.pool_proposals(features, view, boxes[None])
                [scores], [logits], [offsets] = head(pooled, boxes[None])
            if logits.numel():
                scores = logits[:, stages[settings.predict.stages]].softmax(-1).mean(1)[:, :-1]
            boxes = boxes[:, None]
            if offsets.numel():
                boxes = decode_offsets(boxes, offsets)
            view_scores.append(scores)
            view_boxes.append(flip_boxes(boxes) if is_flipped else boxes)
        scores = torch.stack(view_scores).mean(0)
        if head.tagger:
            scores *= head.tagger(item.tokens["summary"].to(self.device)).sigmoid().sqrt()
        return scores, torch.stack(view_boxes).mean(0).clamp(0, 1)

    def _build_view(self, item: ImageInput, scale: int | None, flip: bool) -> View:
        if item.tokens:
            return build_token_view(item.tokens["tokens"][None].cpu().numpy(), [item.size], [flip])
        stride = self.model.backbone.stride
        sizes = [compute_input_size(item.size, scale, self.patch_count, stride)]
        canvas_size = compute_canvas_size(sizes, stride)
        return build_pixel_view([item.image.rgb], sizes, [flip], canvas_size, stride)
