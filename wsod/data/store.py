"""Zarr arrays with a row for each manifest entry, written block by block.

A block is one Zarr shard or chunk, which is replaced atomically, so writers never corrupt each
other's rows. A completion marker is written after each block. Reading a row without one is an
error, and so is a missing float chunk.
"""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import zarr
from upath import UPath
from zarr.codecs import Crc32cCodec

from wsod.data.remote_cache import fetch_cached
from wsod.errors import WsodError
from wsod.storage import (
    is_remote,
    map_concurrently,
    read_json,
    report_full_disk,
    write_atomic,
    write_json,
)

FORMAT = 1
MAX_SMALL_ROW_VALUES = 4096  # a larger row is its own chunk, readable without the rest of its block
CHUNK_CACHE_BYTES = 2**24  # the size of a reader's cache for an array of small rows
MAX_CACHED_ARRAY_BYTES = 2**28  # large rows are cached only if their whole array is within this


@dataclass(frozen=True)
class Store:
    directory: UPath

    def __reduce__(self) -> tuple[type, tuple[UPath]]:
        return Store, (self.directory,)

    def create_arrays(
        self, row_count: int, block_size: int, **arrays: tuple[tuple[int, ...], str]
    ) -> None:
        """Create the arrays, each given as (row shape, dtype), or repair their metadata.

        Concurrent calls are safe: the metadata is built in memory, is the same in every process,
        and is written atomically. No chunk or marker is ever deleted.
        """
        with suppress(WsodError):
            for name in arrays:
                self._open_array(name)
            self.list_blocks()
            return
        metadata: dict[str, Any] = {}
        group = zarr.create_group(metadata)
        for name, (shape, dtype) in arrays.items():
            is_sharded = math.prod(shape) > MAX_SMALL_ROW_VALUES
            group.create_array(
                name,
                shape=(row_count, *shape),
                chunks=(1 if is_sharded else block_size, *shape),
                shards=(block_size, *shape) if is_sharded else None,
                dtype=dtype,
                fill_value=np.nan if dtype.startswith("float") else 0,
                compressors=Crc32cCodec(),
            )
        for name, buffer in metadata.items():
            write_atomic(self.directory / name, buffer.to_bytes())
        layout = {"format": FORMAT, "rows": row_count, "block": block_size, "id": uuid.uuid4().hex}
        write_json(self.directory / "store.json", layout)

    @property
    def row_count(self) -> int:
        return self._layout["rows"]

    def list_blocks(self) -> list[range]:
        rows, size = range(self.row_count), self._layout["block"]
        return [rows[start : start + size] for start in rows[::size]]

    def list_unfinished_blocks(self) -> list[range]:
        markers = self.directory / "done"
        starts = {marker.name for marker in markers.iterdir()} if markers.exists() else set()
        return [block for block in self.list_blocks() if str(block.start) not in starts]

    def is_complete(self) -> bool:
        try:
            return not self.list_unfinished_blocks()
        except WsodError:  # store.json is missing or damaged
            return False

    def write_block(self, block: range, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            if not _is_finite(values):
                raise WsodError(f"the {name} of rows {block[0]} to {block[-1]} are not finite")
            with report_full_disk(self.directory):
                self._open_array(name)[block.start : block.stop] = values
        write_atomic(self.directory / "done" / str(block.start), b"")

    def read_row(self, name: str, row: int) -> np.ndarray:
        """Return a view of a cached row, which the caller must not modify."""
        chunk_length, load_chunk = self._get_chunk_reader(name)
        chunk_index, offset = divmod(int(row), chunk_length)
        return load_chunk(chunk_index)[offset]

    def read_rows(self, name: str, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        array, rows = self._open_array(name), np.asarray(rows, int)
        values = np.empty((len(rows), *array.shape[1:]), array.dtype)

        def read_block_rows(indices: np.ndarray) -> None:
            first, last = rows[indices[[0, -1]]]
            if array.shards and last - first + 1 == len(indices) and not is_remote(self.directory):
                span = self._read_range(name, range(first, last + 1))
                values[indices] = span[rows[indices] - first]
            else:  # Zarr's own indexing by a list is ten times slower
                values[indices] = [self.read_row(name, row) for row in rows[indices]]

        if len(rows):
            order = rows.argsort(kind="stable")
            boundaries = np.flatnonzero(np.diff(rows[order] // self._layout["block"])) + 1
            map_concurrently(read_block_rows, np.split(order, boundaries), self.directory)
        return values

    @cached_property
    def _layout(self) -> dict[str, int]:
        with self._report_damage():
            return read_json(self.directory / "store.json", FORMAT)

    @cached_property
    def _open_array(self) -> Callable[[str], zarr.Array]:
        @cache
        def open_array(name: str) -> zarr.Array:
            with self._report_damage():  # Zarr would parse a string as a URL
                array = zarr.open_array(self.directory / name, mode="r+", zarr_format=3)
            return array.with_config({"write_empty_chunks": True})

        return open_array

    @cached_property
    def _get_chunk_reader(self) -> Callable[[str], tuple[int, Callable[[int], np.ndarray]]]:
        """For an array: the rows in a chunk, and a cached function from chunk index to chunk."""

        @cache
        def create_chunk_reader(name: str) -> tuple[int, Callable[[int], np.ndarray]]:
            array = self._open_array(name)
            if array.shards:
                cache_size = None if array.nbytes <= MAX_CACHED_ARRAY_BYTES else 0
            else:
                cache_size = (
                    CHUNK_CACHE_BYTES // (math.prod(array.chunks) * array.dtype.itemsize) + 1
                )
            return array.chunks[0], lru_cache(cache_size)(partial(self._load_chunk, name))

        return create_chunk_reader

    def _load_chunk(self, name: str, index: int) -> np.ndarray:
        array = self._open_array(name)
        length = array.chunks[0]
        rows = range(self.row_count)[index * length :][:length]
        if not is_remote(self.directory):
            return self._read_range(name, rows)
        key = f"{self.directory} {self._layout.get('id')} {name} {rows}"
        content = fetch_cached(key, lambda: self._read_range(name, rows).tobytes())
        return np.frombuffer(bytearray(content), array.dtype).reshape(-1, *array.shape[1:])

    @cached_property
    def _finished_starts(self) -> set[int]:
        return set()

    def _read_range(self, name: str, rows: range) -> np.ndarray:
        """Read consecutive rows of one block."""
        start = rows[0] - rows[0] % self._layout["block"]
        if start not in self._finished_starts and not (self.directory / f"done/{start}").exists():
            raise WsodError(
                f"row {rows[0]} of {self.directory} is not written yet: run again to resume"
            )
        self._finished_starts.add(start)
        array = self._open_array(name)
        with self._report_damage():
            values = np.asarray(array[rows.start : rows.stop])
            if np.isnan(values.reshape(len(values), -1)[:, 0]).any():
                raise ValueError(f"rows from {rows[0]} are missing")
        return values

    @contextmanager
    def _report_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, FileNotFoundError, WsodError) as error:
            raise WsodError(
                f"the store {self.directory} is damaged ({error}): "
                "delete that directory and run again, which rebuilds it"
            ) from error


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:  # test the exponent bits, since np.isfinite is slow on float16
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7C00)
    return bool(np.isfinite(values).all())
