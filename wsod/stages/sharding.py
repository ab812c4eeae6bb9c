"""Write the images, their tags and their proposals as shards, with a manifest."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from upath import UPath

from wsod.config.settings import ProposalSettings
from wsod.data import shards
from wsod.data.dataset import ImageRecord
from wsod.data.image_files import ImageFile
from wsod.data.images import decode_image
from wsod.errors import WsodError
from wsod.storage import compute_hash, map_concurrently, read_bytes
from wsod.structures.executor import Executor

VERSION = 1  # raise it when the same images would get other proposals


@dataclass(frozen=True)
class ShardInputs:
    directory: UPath
    images: list[ImageRecord]
    files: list[ImageFile]
    imported_proposals: list[np.ndarray]  # empty if Selective Search is to generate them
    proposal_limit: int

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def path(self) -> UPath:
        """A shard is named by its own content, so that correcting a tag rewrites one shard.

        The manifest's name, made of these, identifies the data in MLflow across releases.
        """
        pairs = zip(self.images, self.files, strict=True)
        content = [(image.name, image.tags, image.difficult, file.digest) for image, file in pairs]
        imported = (boxes.tobytes() for boxes in self.imported_proposals)
        key = compute_hash(VERSION, shards.FORMAT, self.proposal_limit, content, *imported)
        return self.directory / f"{key}.tar"

    def write_shard(self) -> None:
        samples = []
        for index, (image, file) in enumerate(zip(self.images, self.files, strict=True)):
            content = read_bytes(image.url)
            if compute_hash(content) != file.digest:
                raise WsodError(f"{image.url} changed while it was being read: run again")
            if self.imported_proposals:
                boxes = self.imported_proposals[index]
            elif self.proposal_limit == 1:
                boxes = np.array([[0, 0, *file.size]], np.float32)
            else:
                from wsod.proposals.search import generate_proposals  # Numba is slow to import

                boxes = generate_proposals(decode_image(content, image.url), self.proposal_limit)
            samples.append((image, file, content, boxes))
        shards.write_shard(self.path, samples)


def ensure_shards(
    images: list[ImageRecord],
    files: list[ImageFile],
    settings: ProposalSettings | None,
    cache_directory: UPath,
    executor: Executor,
) -> shards.Shards:
    """Write the missing shards. Without ``settings``, an image's one proposal is the image."""
    directory, size = cache_directory / "shards", shards.choose_block_size(len(images))
    limit, imported = settings.limit if settings else 1, []
    if settings and settings.files:
        from wsod.proposals.files import import_proposals  # SciPy is slow to import

        imported = import_proposals([i.name for i in images], [f.size for f in files], settings)
    planned = [
        ShardInputs(directory, images[rows], files[rows], imported[rows], limit)
        for rows in (slice(start, start + size) for start in range(0, len(images), size))
    ]
    paths = [shard.path for shard in planned]
    is_complete = map_concurrently(shards.is_shard_complete, paths, directory)
    missing = [shard for shard, done in zip(planned, is_complete, strict=True) if not done]
    # Without Selective Search this is light work, so the next stage's GPU actors can do it.
    executor.map_blocks(
        "shards", ShardInputs.write_shard, missing, total=len(images), gpu=not settings
    )
    manifest = directory / f"manifest-{compute_hash([path.name for path in paths])}.json"
    if missing or not manifest.exists():
        shards.write_manifest(manifest, paths, files)
    return shards.Shards(manifest)
