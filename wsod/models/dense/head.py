"""The dense head.

A patch attends to the patches of its own object, and its box spans their columns and rows. Edges
so follow the backbone's features, which generalizes from few images better than regressed
distances do. Tokens are [B,T,D], row by row and then padding; boxes are in patches.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from wsod.structures.boxes import gather_rows

WIDTH, KEY_WIDTH = 96, 32
COSINE_SCALE = 14  # the logit of a cosine similarity of 1
INITIAL_COSINE_THRESHOLD = 0.7  # before training, such patches are grouped with probability 0.5
CPU_CHUNK_VALUES = 2**20  # processed at a time, so that they stay in the CPU's cache


def _split_for_cache(values_per_image: int, *batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = len(batches[0]) if batches[0].is_cuda else max(CPU_CHUNK_VALUES // values_per_image, 1)
    return zip(*(batch.split(size) for batch in batches), strict=True)


class Extents(NamedTuple):
    boxes: Tensor  # [B,P,4]
    distances: Tensor  # [B,P,4]: from the patch's center to the box's edges
    spans: Tensor  # [B,P,2,S]: how much of each column, and of each row, the object covers


class Grouping(NamedTuple):
    """The attention from P query patches to all T patches."""

    queries: Tensor  # [B,P,KEY_WIDTH]
    shape_parameters: Tensor  # [B,P,7]: four margins, a bias, and each axis's decay with distance
    centers: Tensor  # [B,P,2]
    keys: Tensor  # [B,T,KEY_WIDTH]
    positions: Tensor  # [B,T,2S]: each patch's column and row, one-hot

    def select_queries(self, indices: Tensor) -> Grouping:
        return self._replace(
            queries=gather_rows(self.queries, indices),
            shape_parameters=gather_rows(self.shape_parameters, indices),
            centers=gather_rows(self.centers, indices),
        )

    def compute_extents(self) -> Extents:
        pair_count = self.queries.shape[1] * self.keys.shape[1]
        chunks = _split_for_cache(pair_count, self.queries, self.keys, self.positions)
        sums = [(COSINE_SCALE * q @ k.mT).exp_() @ positions for q, k, positions in chunks]
        mass = torch.cat(sums).unflatten(-1, (2, -1))
        margins, bias, decay = self.shape_parameters.split([4, 1, 2], -1)
        offsets = torch.arange(mass.shape[-1], device=mass.device) + 0.5 - self.centers[..., None]
        logits = (mass + 1e-9).log() + (bias[..., None] - COSINE_SCALE * INITIAL_COSINE_THRESHOLD)
        spans = (logits - (decay[..., None] - 1).exp() * offsets.abs()).sigmoid()
        sides = [(spans * side.clamp(0, 1)).sum(-1) for side in (-offsets, offsets)]
        distances = torch.cat(sides, -1) + margins.sigmoid()
        corners = [self.centers - distances[..., :2], self.centers + distances[..., 2:]]
        return Extents(torch.cat(corners, -1), distances, spans)


class Predictions(NamedTuple):
    logits: Tensor  # [B,T,C]: of the class's probability times the box's IoU with the object
    boxes: Tensor  # [B,T,4], detached: the loss recomputes a sample of them from ``grouping``
    grouping: Grouping
    is_patch: Tensor  # [B,T]; False for padding


class DenseHead(nn.Module):
    """Its attributes' names are keys in stored models."""

    def __init__(self, channels: int, class_count: int) -> None:
        super().__init__()
        self.split_sizes = [WIDTH, KEY_WIDTH, class_count]  # features, linear keys, linear logits
        self.read = nn.Linear(channels, sum(self.split_sizes))
        self.mix = nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.norm, self.keys = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * KEY_WIDTH)
        self.shape = nn.Linear(WIDTH, 7)
        self.judge = Mlp(WIDTH + 8, WIDTH, WIDTH)  # estimates a box's quality from its geometry
        self.output = nn.Linear(WIDTH, class_count + 1)  # the last column is added to every class
        with torch.no_grad():
            self.read.weight[-class_count:] = 0
            self.read.bias[WIDTH:] = 0
            self.shape.weight.mul_(0.1)
            self.shape.bias.zero_()
            self.output.bias[:-1] = -5

    def forward(self, tokens: Tensor, grid_sizes: Tensor, max_side: int | None) -> Predictions:
        """``grid_sizes`` [B,2] has each image's columns and rows, none above ``max_side``."""
        patch_count, columns, rows = tokens.shape[1], grid_sizes[:, :1], grid_sizes[:, 1:]
        indices = torch.arange(patch_count, device=tokens.device)
        lines = torch.arange(max_side or 2 * math.isqrt(patch_count) + 4, device=tokens.device)
        coordinates = torch.stack([indices % columns, indices // columns], -1)
        is_patch = indices < columns * rows

        chunks = _split_for_cache(tokens[0].numel(), tokens)
        projected = torch.cat([self.read(chunk.float()) for [chunk] in chunks])
        x, linear_keys, logits = projected.split(self.split_sizes, -1)
        x = self.norm(x + self.mix(x))
        queries, keys = (
            F.normalize(0.3 * k + linear_keys, dim=-1) for k in self.keys(x).chunk(2, -1)
        )
        positions = (
            ((coordinates[..., None] == lines) & is_patch[..., None, None]).flatten(2).float()
        )
        grouping = Grouping(queries, self.shape(x), coordinates + 0.5, keys, positions)
        boxes, distances, spans = Grouping._make(t.detach() for t in grouping).compute_extents()

        geometry = [distances.log(), (spans * (1 - spans)).sum(-1), spans.sum(-1).log1p()]
        scores = self.output(x + self.judge(torch.cat([x, *geometry], -1)))
        return Predictions(logits + scores[..., :-1] + scores[..., -1:], boxes, grouping, is_patch)

    def predict_candidates(
        self, tokens: Tensor, grid_sizes: Tensor, max_side: int
    ) -> tuple[Tensor, Tensor]:
        """Return scores [B,T,C] and boxes [B,T,1,4], as fractions of the image."""
        logits, boxes, _, is_patch = self(tokens, grid_sizes, max_side)
        boxes = (boxes / grid_sizes.repeat(1, 2)[:, None]).clamp(0, 1)
        return logits.sigmoid() * is_patch[..., None], boxes[:, :, None]
