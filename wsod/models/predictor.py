"""The one prediction path: from pixels or cached tokens to candidates, and on to detections."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wsod.backbones.encoder import TokenEncoder
from wsod.data.images import DecodedImage
from wsod.models.stored_model import StoredModel
from wsod.structures.box_tables import ScoredBoxes

MAX_DETECTIONS = 100  # per image


@dataclass
class ImageInput:
    """One image to predict on. Its pixels are decoded only if what is given does not suffice."""

    decode_image: Callable[[], DecodedImage]
    read_cached_tokens: Callable[[str], np.ndarray] | None = None  # by array name
    known_size: tuple[int, int] | None = None
    proposals: np.ndarray | None = None  # [N,4], as fractions of the image
    tokens: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def image(self) -> DecodedImage:
        return self.decode_image()

    @property
    def size(self) -> tuple[int, int]:
        return self.known_size or self.image.size


class Candidates(NamedTuple):
    """One image's predictions before NMS, on the CPU."""

    scores: Tensor  # [N,C]
    boxes: Tensor  # [N,C or 1,4], as fractions of the image


class Predictor(ABC):
    token_arrays: Sequence[str]  # the encoder's outputs that the head reads
    # From candidates' scores and boxes and an IoU threshold, to the boxes, scores and class ids of
    # up to MAX_DETECTIONS, by descending score.
    suppress_duplicates: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]

    def __init__(self, model: StoredModel, device: torch.device) -> None:
        self.model, self.settings, self.device = model, model.settings, device
        self.patch_count = model.settings.trunk.cells

    @abstractmethod
    def score_batch(self, inputs: Sequence[ImageInput]) -> Iterable[Candidates]: ...

    @cached_property
    def encoder(self) -> TokenEncoder:
        backbone = self.model.backbone.load_network()
        return TokenEncoder(backbone, self.patch_count, self.settings.precision, self.device)

    def prefetch_input(self, item: ImageInput) -> ImageInput:
        """Do the work that needs no device. It runs on a thread pool."""
        if read := item.read_cached_tokens:
            item.tokens = {name: torch.from_numpy(read(name)) for name in self.token_arrays}
        else:
            item.known_size = item.image.size
        return item

    def encode_uncached(self, inputs: Sequence[ImageInput]) -> None:
        if uncached := [item for item in inputs if not item.tokens]:
            pixels, sizes = zip(*(item.image for item in uncached), strict=True)
            arrays = self.encoder(pixels, sizes)
            for index, item in enumerate(uncached):
                item.tokens = {name: arrays[name][index] for name in self.token_arrays}

    def score_images(self, inputs: Iterable[ImageInput]) -> Iterator[tuple[ImageInput, Candidates]]:
        """Yield each input with its candidates, in constant memory."""
        batch_size = 64 if self.device.type == "cuda" else 8
        with ThreadPoolExecutor(max(torch.get_num_threads(), 2)) as threads:
            prefetched = threads.map(self.prefetch_input, inputs, buffersize=batch_size)
            for batch in batched(prefetched, batch_size, strict=False):
                with torch.inference_mode():  # neither ``inputs`` nor the consumer may run in it
                    candidates = list(self.score_batch(batch))
                yield from zip(batch, candidates, strict=True)

    def select_detections(self, candidates: Candidates) -> ScoredBoxes:
        boxes, scores, class_ids = self.suppress_duplicates(*candidates, self.settings.predict.nms)
        return ScoredBoxes(boxes=boxes.numpy(), class_ids=class_ids.numpy(), scores=scores.numpy())
