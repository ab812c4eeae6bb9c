"""Typed settings. Their defaults are the ``fast`` recipe."""

import math
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

DINOV2 = "vit_small_patch14_reg4_dinov2.lvd142m"
MAX_PATCH_COUNT = 16_384

type Precision = Literal["auto", "fp32", "bf16", "int8"]
ProposalCount = Annotated[int, Field(ge=1, le=10_000)]
PatchCount = Annotated[int, Field(ge=16, le=MAX_PATCH_COUNT)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def _iterate_modules(package: str) -> Iterator[pkgutil.ModuleInfo]:
    return pkgutil.iter_modules([Path(__file__).parents[1] / package])


# The choices are the file names, so a new architecture or label source needs no entry here.
ArchitectureName: Any = Literal[*(item.name for item in _iterate_modules("models") if item.ispkg)]
LabelSourceName: Any = Literal[*(item.name for item in _iterate_modules("labeling"))]


class StrictModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


class DataSettings(StrictModel):
    train_split: str | None = None
    """The split to train on. Unset: trainval, or else train."""
    test_split: str | None = None
    """The split to score mAP on. Unset: test, or else val."""
    difficult: bool = True
    """Whether objects that VOC marks difficult count as tags."""


class ProposalSettings(StrictModel):
    limit: ProposalCount = 2000
    """The maximum number of proposals per image."""
    files: tuple[str, ...] = ()
    """Import proposals from these .mat or .npz files instead of running Selective Search."""
    convention: Literal["xyxy", "xyxy0", "xyxy1", "yxyx1", "xywh"] | None = None
    """The box format of those files. xyxy and xywh: pixel edges. xyxy0, xyxy1 and yxyx1: inclusive
    pixels, indexed from 0 or from 1."""

    @model_validator(mode="after")
    def check_convention(self) -> Self:
        if self.files and not self.convention:
            raise ValueError("files need proposals.convention: xyxy, xyxy0, xyxy1, yxyx1 or xywh")
        return self


class BackboneSettings(StrictModel):
    name: str = DINOV2
    """The backbone: a timm ViT, ResNet or VGG, or an encoder directory from wsod pretrain."""
    pretrained: bool = True
    """Start from the published weights. Otherwise, from seeded random ones."""
    frozen: bool = True
    """Keep the backbone's weights fixed. Otherwise all but its earliest layers are fine-tuned."""
    cells: PatchCount = 768
    """Patches per image. An image is resized to fit them, keeping its aspect ratio. See also
    retrain.small_cells."""
    scales: tuple[Annotated[int, Field(ge=32, le=2400)], ...] = ()
    """Lengths in pixels of an image's longer side, used instead of cells. Each training step
    samples one, and prediction averages all."""

    @property
    def is_cached(self) -> bool:
        """Whether the backbone's output for an image is constant, so its tokens can be cached."""
        return self.frozen and not self.scales


class HeadSettings(StrictModel):
    pooling: Literal["cells", "roi"] = "cells"
    """cells: means over a 4x4 grid on each proposal and a ring around it. roi: 7x7 max RoI pooling
    and two fully connected layers, which start as VGG's own if they are 4096 wide."""
    width: PositiveInt = 128
    """The dimension of a proposal's embedding."""
    context: Literal["wstdn", "wsddn", "single_head", "multi_head"] = "wstdn"
    """How proposals attend to each other: by transformer encoders, not at all, or by one plain
    self-attention layer."""
    encoders: PositiveInt = 1
    """The number of transformer encoders."""
    encoder_width: PositiveInt | None = None
    """Run the encoders at this width, as a residual branch. Unset: they transform the embedding."""
    attention_heads: PositiveInt = 2
    """Attention heads in an encoder, and in multi_head."""
    mlp_ratio: PositiveInt = 2
    """The ratio of an encoder's hidden width to its own."""
    tagger: bool = True
    """Scale each class's scores by an image-level classifier. It needs cached tokens, so it is off
    with a fine-tuned backbone or trunk.scales."""

    @model_validator(mode="after")
    def check_attention_heads(self) -> Self:
        if (width := self.encoder_width or self.width) % self.attention_heads:
            raise ValueError(f"head.attention_heads must divide the encoders' width, {width}")
        return self


class RefineSettings(StrictModel):
    teacher: Literal["maps", "mil"] = "maps"
    """What supervises the first stage: the CAM regions, or the MIL scores."""
    stages: int = Field(default=2, ge=0, le=16)
    """K: online refinement stages, and as many again with BBM. 0 trains MIL alone."""
    mtr: bool = True
    """Supervise each stage by all earlier ones (equations 3 and 4), not only the previous one. It
    takes effect from the third stage."""
    delta: Fraction = 0.1
    """δ: how much MTR favors recent stages."""
    bbm: bool = True
    """Add the stages that Bounding Box Mining supervises."""
    clusters: PositiveInt = 2
    """Q: the number of clusters that BBM averages."""
    gamma1: float = Field(default=0.3, ge=0, lt=1)
    """γ1: a proposal joins a cluster above this IoU."""
    gamma2: float = Field(default=0.5, gt=0, le=1)
    """γ2: a proposal is foreground from this IoU with a seed."""
    ignore: Fraction = 0.0
    """Proposals below this IoU with every seed carry no loss. With teacher=maps, it can make the
    later stages collapse."""
    labels: Literal["soft", "hard"] = "soft"
    """soft: the target rises with IoU around γ2, and a seed's weight is relative to the top score.
    hard: it steps at γ2, and a seed's weight is its score."""
    seeds: PositiveInt = 4
    """The maximum number of seeds per tag in a stage."""
    floor: Fraction = 0.5
    """Only proposals with this fraction of the top score become seeds or join clusters."""
    regression: Literal["giou", "smooth_l1", "none"] = "giou"
    """giou: one class-agnostic regressor. smooth_l1: one per class, as in Fast R-CNN."""

    @model_validator(mode="after")
    def check_stages(self) -> Self:
        if self.mtr and self.delta * (self.stages - 2) >= 1:
            raise ValueError("refine.delta must be below 1 / (refine.stages - 2)")
        if not self.stages and self.regression != "none":
            raise ValueError("refine.stages=0 leaves no seeds to regress to: set regression=none")
        return self

    @property
    def stage_count(self) -> int:
        return self.stages * (1 + self.bbm)

    @property
    def uses_cams(self) -> bool:
        return self.teacher == "maps" and self.stages > 0


class TrainSettings(StrictModel):
    epochs: PositiveInt | None = None
    """Passes over the training images. Unset: train.steps."""
    steps: NonNegativeInt | None = None
    """Optimizer steps. Unset: for WSTDN, two epochs but at least 600; for the dense detector, 0.3
    per collage, or 0.45 when fine-tuning."""
    batch: PositiveInt = 8
    """Images per step, over all workers. Unless it is given, the dense detector uses
    retrain.batch."""
    proposals: ProposalCount = 256
    """Proposals sampled from each image."""
    flip: bool = True
    """Flip half of the images, or of a collage's tiles, horizontally."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """sgd has momentum 0.9, and doubles the learning rate of biases."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate. Unless it is given, the dense detector uses retrain.lr."""
    trunk_lr: PositiveFloat = 0.01
    """The ratio of a fine-tuned backbone's learning rate to the head's."""
    weight_decay: NonNegativeFloat = 0.05
    """It does not apply to biases and normalization layers."""
    schedule: Literal["cosine", "step"] = "cosine"
    """cosine warms up over the first 5%. step warms up from a third over 500 steps (or the first
    10%), and decays tenfold at two thirds."""
    clip: PositiveFloat | None = 1.0
    """The maximum gradient norm."""
    compile: bool | None = None
    """Compile the WSTDN head and its losses, on a GPU as CUDA graphs. It takes a minute or two.
    Unset: on GPUs, from 10,000 steps."""
    checkpoint_seconds: NonNegativeFloat = 20.0
    """The minimum interval between checkpoints. It grows to keep saving under 5% of the time."""

    def get_step_count(self, image_count: int, images_per_step: int, default: int) -> int:
        if self.epochs:
            return math.ceil(self.epochs * image_count / images_per_step)
        return default if self.steps is None else self.steps


class DenseSettings(StrictModel):
    trunk: str | None = None
    """The dense detector's backbone. Unset: trunk.name."""
    small_cells: PatchCount | None = 1600
    """Replaces trunk.cells if most CAM regions are small and there are at most 2,000 training
    images. Giving trunk.cells unsets it."""
    rounds: int = Field(default=2, ge=1, le=10)
    """Detectors to train in sequence, each on the previous one's pseudo-labels. The last is the
    model, and only it reads layers and the optimizer's settings."""
    layers: NonNegativeInt = 0
    """Fine-tune this many of the backbone's last blocks, on new collages at every step."""
    collages: int | None = Field(default=None, ge=0, le=1_000_000)
    """Collages to encode for a frozen backbone. Unset: 256 plus 0.6 per image, up to 20,000."""
    pastes: int = Field(default=3, ge=0, le=20)
    """The maximum number of instances pasted into one tile of a collage."""
    steps: NonNegativeInt | None = None
    """Overrides train.epochs and train.steps for the dense detector."""
    batch: PositiveInt = 16
    """The dense detector's batch size. If it is not given and train.batch is, that applies."""
    lr: PositiveFloat = 3e-3
    """The dense detector's peak learning rate. If it is not given and train.lr is, that applies."""


class PredictSettings(StrictModel):
    proposals: ProposalCount = 700
    """Proposals scored in each image."""
    flip: bool = True
    """Average with the horizontally flipped image."""
    stages: Literal["first", "last", "all"] = "first"
    """Take the scores of the first stage, the mean of the last K, or the mean of all."""
    agreement: Fraction = 0.6
    """How much of a box's score depends on its IoU with a CAM region. It needs cached tokens and
    refine.teacher=maps."""
    zoom: float = Field(default=1.0, ge=0.5, le=2)
    """The ratio of the dense detector's input width and height in prediction to training."""
    nms: Fraction = 0.45
    """The IoU threshold of per-class non-maximum suppression."""


class ContraCamSettings(StrictModel):
    encoder: str = DINOV2
    """A timm ViT or ResNet, or an encoder directory from wsod pretrain."""
    cells: PatchCount = 768
    """As trunk.cells. Where encoder and cells equal the backbone's, its tokens are reused."""
    rounds: int = Field(default=1, ge=1, le=50)
    """Iterations. Each after the first masks what was found, and runs the encoder again."""
    relu: bool = True
    """Drop the channels whose weights are negative."""
    bank: int = Field(default=256, ge=2, le=4096)
    """Images sampled as negatives."""
    distil: int = Field(default=20, ge=0, le=100)
    """Fits of the linear layer that is distilled from the bank's maps, and then predicts every
    map. 0 gives the published method."""
    threshold: float = Field(default=0.5, gt=0, lt=1)
    """The map value from which a pixel is foreground."""


class ObjectSettings(StrictModel):
    proposals: bool = False
    """Add ContraCAM's boxes to the training proposals."""
    prior: Fraction = 0.0
    """The weight of ContraCAM's map as a prior: on the CAMs, or else on the MIL scores."""
    mixup: Fraction = 0.0
    """The fraction of training images that get another image's background."""

    @property
    def is_enabled(self) -> bool:
        return bool(self.proposals or self.prior or self.mixup)


class PretrainSettings(StrictModel):
    method: Literal["moco", "byol"] = "moco"
    """MoCo v2 or BYOL."""
    trunk: str = "resnet18"
    """The timm ResNet or ViT to train, from random weights."""
    epochs: PositiveInt = 800
    """Passes over the images."""
    batch: int = Field(default=256, ge=2)
    """Images per step, over all workers."""
    lr: PositiveFloat = 0.03
    """The initial learning rate for a batch of 256. It scales with the batch size."""
    momentum: float | None = Field(default=None, gt=0, lt=1)
    """The target network's momentum. Unset: 0.999 for MoCo and 0.996 for BYOL."""
    queue: PositiveInt = 65_536
    """MoCo's negatives, capped at half of the images."""
    side: int = Field(default=224, ge=32, le=1024)
    """The side of a view, in pixels."""
    least_area: float = Field(default=0.08, gt=0, le=1)
    """The minimum fraction of an image, or of an object's window, that a view shows."""
    debias: Literal["none", "encoder", "cycle"] = "none"
    """What localizes objects for the next two settings. encoder: contracam.encoder. cycle: a
    first, plain pretraining, as in the paper."""
    object_crop: bool = True
    """Crop both views around one object."""
    mixup: Fraction = 0.4
    """The fraction of first views that get another image's background."""


class Settings(StrictModel):
    recipe: str = "fast"
    """The set of defaults: fast, best, wstdn or paper."""
    architecture: ArchitectureName = "dense"
    """The model: dense or wstdn."""
    label_sources: tuple[LabelSourceName, ...] = ("cams",)
    """Where the dense detector's first pseudo-labels come from. cams: the CAM regions. wstdn: a
    WSTDN head that is trained first."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the initial weights, the order of the images and their augmentation."""
    precision: Precision = "auto"
    """auto: bf16 where the hardware has it, else fp32, with int8 on x86 for a frozen ViT and for
    training the WSTDN head's first layer."""
    data: DataSettings = DataSettings()
    proposals: ProposalSettings = ProposalSettings()
    trunk: BackboneSettings = BackboneSettings()
    head: HeadSettings = HeadSettings()
    refine: RefineSettings = RefineSettings()
    train: TrainSettings = TrainSettings()
    retrain: DenseSettings = DenseSettings()
    predict: PredictSettings = PredictSettings()
    contracam: ContraCamSettings = ContraCamSettings()
    objects: ObjectSettings = ObjectSettings()
    pretrain: PretrainSettings = PretrainSettings()

    @model_validator(mode="after")
    def check_zoom(self) -> Self:
        patch_count = max(self.trunk.cells, self.retrain.small_cells or 0)
        if patch_count * self.predict.zoom**2 > MAX_PATCH_COUNT:
            raise ValueError(f"predict.zoom would give an image over {MAX_PATCH_COUNT} patches")
        return self

    def select_fields(self, *names: str) -> Settings:
        """Return settings with the named fields of these and the defaults of all others."""
        return Settings(**{name: getattr(self, name) for name in names})
