"""WebDataset shards, and the manifest that indexes them.

A sample is three tar members: ``KEY.json`` (name, size, tags), ``KEY.npy`` (proposals, in pixels)
and the encoded image. The index holds each member's offset, length and CRC-32, so a reader fetches
only the members that it needs, in any order, and detects corruption.
"""

import hashlib
import io
import json
import tarfile
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from upath import UPath

from wsod.data.dataset import ImageRecord
from wsod.data.image_files import ImageFile
from wsod.data.images import MIN_DECODED_SIDE, DecodedImage, decode_image
from wsod.data.remote_cache import fetch_cached
from wsod.errors import WsodError
from wsod.storage import (
    is_remote,
    map_concurrently,
    read_bytes,
    read_json,
    write_atomic,
    write_json,
)

FORMAT = 1
RECORD, PROPOSALS, IMAGE = range(3)  # the members of a sample, in index order
INDEX_DTYPE = np.dtype([("size", "<u4", 2), ("members", "<u8", (3, 3))])


def choose_block_size(image_count: int) -> int:
    """Return the images per shard: enough shards for many actors, and none very large."""
    return min(max(image_count // 128, 8), 256)


def write_shard(
    path: UPath, samples: list[tuple[ImageRecord, ImageFile, bytes, np.ndarray]]
) -> None:
    """Write (image, file, content, proposals) samples, then the receipt that marks completion."""
    from webdataset import TarWriter  # it imports torch, which reading a manifest does not need

    buffer = io.BytesIO()
    with TarWriter(buffer, encoder=False, mtime=0) as writer:
        for row, (image, file, content, proposals) in enumerate(samples):
            record = {
                "name": image.name,
                "size": file.size,
                "tags": image.tags,
                "difficult": image.difficult,
            }
            writer.write(
                {
                    "__key__": f"{path.stem}-{row:03}",
                    "json": json.dumps(record).encode(),
                    "npy": _serialize_array(proposals),
                    file.suffix: content,
                }
            )
    tar = buffer.getvalue()

    index = np.zeros((len(samples), 3, 3), int)
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        for position, member in enumerate(archive):
            kind = {"json": RECORD, "npy": PROPOSALS}.get(member.name.partition(".")[2], IMAGE)
            start, length = member.offset_data, member.size
            index[position // 3, kind] = start, length, zlib.crc32(tar[start : start + length])
    write_atomic(path, tar)
    receipt = {
        "format": FORMAT,
        "bytes": len(tar),
        "sha256": hashlib.sha256(tar).hexdigest(),
        "members": index.tolist(),
    }
    write_json(path.with_suffix(".json"), receipt)


def is_shard_complete(path: UPath) -> bool:
    """Return False if the shard or a valid receipt is missing. Raise if its length is wrong."""
    try:
        expected_size, size = _read_shard_receipt(path)["bytes"], path.stat().st_size
    except WsodError, FileNotFoundError:
        return False
    if size != expected_size:
        raise _create_damage_error(
            path, f"is truncated or altered ({size} bytes, not {expected_size})"
        )
    return True


def write_manifest(path: UPath, shards: list[UPath], files: list[ImageFile]) -> None:
    receipts = map_concurrently(_read_shard_receipt, shards, path)
    index = np.zeros(len(files), INDEX_DTYPE)
    index["size"] = [file.size for file in files]
    index["members"] = np.concatenate([receipt["members"] for receipt in receipts])
    entries = [
        {"file": shard.name, "count": len(receipt.pop("members")), **receipt}
        for shard, receipt in zip(shards, receipts, strict=True)
    ]
    write_atomic(path.with_suffix(".npy"), _serialize_array(index))
    write_json(path, {"format": FORMAT, "count": len(files), "shards": entries})


@dataclass(frozen=True)
class Shards:
    """Random access to samples by row. Pickling it transfers only the manifest's path."""

    manifest: UPath

    def __reduce__(self) -> tuple[type, tuple[UPath]]:
        return Shards, (self.manifest,)

    def __len__(self) -> int:
        return len(self._index)

    @property
    def block_size(self) -> int:
        """The row count of every shard but the last."""
        return self._entries[0]["count"]

    @property
    def sizes(self) -> np.ndarray:
        """The width and height of every image, [rows,2]."""
        return self._index["size"]

    def read_record(self, row: int) -> dict[str, Any]:
        return json.loads(self._read_member(row, RECORD))

    def read_proposals(self, row: int) -> np.ndarray:
        """Return boxes [N,4], as fractions of the image."""
        boxes = np.load(io.BytesIO(self._read_member(row, PROPOSALS)))
        return boxes / np.tile(self.sizes[row], 2).astype(np.float32)

    def read_content(self, row: int) -> bytes:
        """Return the bytes of the original image file."""
        return self._read_member(row, IMAGE)

    def load_image(self, row: int, min_side: int = MIN_DECODED_SIDE) -> DecodedImage:
        return decode_image(self.read_content(row), f"row {row} of {self.manifest}", min_side)

    def load_images(self, rows: Iterable[int], thread_count: int = 1) -> list[DecodedImage]:
        with ThreadPoolExecutor(thread_count * (4 if is_remote(self.manifest) else 1)) as pool:
            return list(pool.map(self.load_image, rows))

    @cached_property
    def _entries(self) -> list[dict[str, Any]]:
        try:
            return read_json(self.manifest, FORMAT)["shards"]
        except WsodError as error:
            raise _create_damage_error(self.manifest, "is damaged") from error

    @cached_property
    def _index(self) -> np.ndarray:
        try:
            return np.load(io.BytesIO(read_bytes(self.manifest.with_suffix(".npy"))))
        except (WsodError, ValueError, EOFError) as error:
            raise _create_damage_error(self.manifest, "has a damaged index") from error

    @cached_property
    def _paths(self) -> list[UPath]:
        return [self.manifest.with_name(entry["file"]) for entry in self._entries]

    def _read_member(self, row: int, kind: int) -> bytes:
        path = self._paths[row // self.block_size]
        start, length, crc = self._index["members"][row, kind].tolist()
        read = partial(_read_range, path, start, length, crc)
        return fetch_cached(f"{path.name} {start} {crc}", read) if is_remote(path) else read()


def _read_range(path: UPath, start: int, length: int, crc: int) -> bytes:
    try:
        if isinstance(path, Path):  # fsspec takes longer to open a file than to read an image
            with open(path, "rb", buffering=0) as file:
                file.seek(start)
                content = file.read(length)
        else:
            content = path.fs.cat_file(path.path, start=start, end=start + length)
    except FileNotFoundError as error:
        raise WsodError(f"the shard {path} is missing: run again to rebuild it") from error
    except OSError:
        is_shard_complete(path)  # S3 rejects a range that starts past the end of a truncated shard
        raise
    if zlib.crc32(content) != crc:
        cause = "is truncated" if len(content) < length else "is altered (a checksum differs)"
        raise _create_damage_error(path, cause)
    return content


def _read_shard_receipt(path: UPath) -> dict[str, Any]:
    return read_json(path.with_suffix(".json"), FORMAT)


def _serialize_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _create_damage_error(path: UPath, description: str) -> WsodError:
    return WsodError(f"{path} {description}: delete it and run again, which rebuilds it")
