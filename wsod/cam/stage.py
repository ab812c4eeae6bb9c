"""The stage that stores each image's CAM regions and per-patch targets."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
from upath import UPath

from wsod.backbones.grids import reshape_to_grid
from wsod.backbones.precision import get_default_device
from wsod.backbones.weights import read_tensors, select_prefix
from wsod.cam.networks import CamClassifier
from wsod.cam.regions import extract_regions
from wsod.cam.training import FitCams
from wsod.contracam.stage import find_objects
from wsod.data.store import Store
from wsod.stages.base import ArraySpecs, BlockStage, write_box_tables
from wsod.stages.context import StageContext
from wsod.stages.image_set import ImageSet
from wsod.stages.tokens import TokenSet
from wsod.structures.box_tables import ScoredBoxes


@dataclass(frozen=True)
class Regions(ScoredBoxes):
    mean_embeddings: np.ndarray  # [N,D]: the tokens in the box, weighted by its class's map


@dataclass(frozen=True)
class FindRegions(BlockStage):
    """Its store is a ``PatchTargets``, and holds a ``Regions`` table per image."""

    name = "regions"
    images: ImageSet
    tokens: TokenSet
    cam_weights: UPath
    objects: Store | None = None  # ContraCAM's maps
    prior_weight: float = 0

    @property
    def row_count(self) -> int:
        return len(self.images)

    @property
    def array_specs(self) -> ArraySpecs:
        shape = (self.tokens.config.patch_count,)
        return {"class_ids": (shape, "int32"), "confidences": (shape, "float16")}

    @cached_property
    def classifier(self) -> CamClassifier:
        classifier = CamClassifier(self.tokens.config.backbone.width, len(self.images.classes))
        classifier.load_state_dict(select_prefix(read_tensors(self.cam_weights), "class_maps."))
        return classifier.to(get_default_device())

    @torch.inference_mode()
    def process_block(self, store: Store, block: range) -> None:
        tables, patch_class_ids, confidences = [], [], []
        for index, tokens in zip(block, self.tokens.read_rows("tokens", block), strict=True):
            class_ids = self.images.get_class_ids(index)
            grid = torch.from_numpy(reshape_to_grid(tokens, self.images.get_size(index))).float()
            patches = grid.flatten(0, 1).to(get_default_device())
            maps = self.classifier.compute_tag_maps(patches, class_ids).T.cpu().numpy()
            maps = maps.reshape(-1, *grid.shape[:2])
            if self.objects:  # attenuate what ContraCAM takes for background
                objectness = self.objects.read_row("maps", index).astype(np.float32)
                background = (1 - 2 * cv2.resize(objectness, grid.shape[1::-1])).clip(0)
                maps *= 1 - self.prior_weight * background
            tables.append(_embed_regions(grid.numpy(), maps, class_ids))
            padding = (1, 0), (0, len(tokens) - len(patches))  # row 0 stands for no class
            flat_maps = np.pad(maps.reshape(-1, len(patches)), padding)
            patch_class_ids.append(np.array([-1, *class_ids])[flat_maps.argmax(0)])
            confidences.append(flat_maps.max(0))
        write_box_tables(store, block, tables)
        store.write_block(
            block, class_ids=np.stack(patch_class_ids), confidences=np.stack(confidences)
        )


def _embed_regions(grid: np.ndarray, maps: np.ndarray, class_ids: list[int]) -> Regions:
    regions = extract_regions(maps, class_ids)
    embeddings = np.zeros((len(regions), grid.shape[2]), np.float16)
    for index, (x1, y1, x2, y2) in enumerate(regions.boxes * (grid.shape[1::-1] * 2)):
        window = np.s_[int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)]
        weights = maps[class_ids.index(regions.class_ids[index])][window] + 1e-3
        embeddings[index] = np.tensordot(weights / weights.sum(), grid[window])
    return Regions(**vars(regions), mean_embeddings=embeddings)


def fit_cams(context: StageContext) -> UPath:
    stage = FitCams(context.images, context.encode_images(), context.settings.seed)
    return context.run_file_stage(stage, "localize")


def find_regions(context: StageContext) -> Store:
    """Return the regions of the context's images, by CAMs that are fitted to their own tags."""
    prior_weight = context.settings.objects.prior
    stage = FindRegions(
        images=context.images,
        tokens=context.encode_images(),
        cam_weights=fit_cams(context),
        objects=find_objects(context) if prior_weight else None,
        prior_weight=prior_weight,
    )
    return context.run_block_stage(stage, "localize")
