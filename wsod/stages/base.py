"""The two forms of a stage's output: one file, or a store with a row per image."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from zipfile import BadZipFile

import numpy as np
from upath import UPath

from wsod.data.store import Store
from wsod.errors import WsodError
from wsod.storage import map_concurrently, read_bytes, write_atomic
from wsod.storage.stage import Stage
from wsod.structures.box_tables import BoxTable, serialize_arrays

type ArraySpecs = dict[str, tuple[tuple[int, ...], str]]  # by name: a row's shape, and its dtype


class FileStage(Stage, ABC):
    @abstractmethod
    def compute_content(self) -> bytes: ...


class BlockStage(Stage, ABC):
    @property
    @abstractmethod
    def row_count(self) -> int: ...

    @property
    def array_specs(self) -> ArraySpecs:
        return {}

    def initialize_store(self, store: Store) -> None:
        """Write whatever the blocks need beside the arrays. It runs once, in this process."""

    @abstractmethod
    def process_block(self, store: Store, block: range) -> None:
        """Compute the rows of ``block`` and write them. It may run in another process."""


def read_arrays(path: UPath, stage_output: UPath) -> dict[str, np.ndarray]:
    """Read an .npz file that is, or is inside, the cached ``stage_output``."""
    try:
        return dict(np.load(io.BytesIO(read_bytes(str(path)))))
    except (BadZipFile, EOFError, ValueError, WsodError) as error:
        raise WsodError(f"{path} is damaged: delete {stage_output} and run again") from error


def write_box_tables(store: Store, block: range, tables: Sequence[BoxTable]) -> None:
    """Write a table of any length per row. ``Store.write_block`` must follow, to mark the block."""
    joined = type(tables[0]).concatenate(tables)
    content = serialize_arrays(lengths=[len(table) for table in tables], **vars(joined))
    write_atomic(store.directory / f"boxes/{block.start}.npz", content)


def read_box_tables[Table: BoxTable](store: Store, table_type: type[Table]) -> list[Table]:
    """Read the fields of ``table_type`` for every row."""

    def read_block(block: range) -> list[Table]:
        arrays = read_arrays(store.directory / f"boxes/{block.start}.npz", store.directory)
        ends = arrays["lengths"].cumsum()[:-1]
        columns = (np.split(arrays[field.name], ends) for field in fields(table_type))
        return list(map(table_type, *columns, strict=True))

    blocks = map_concurrently(read_block, store.list_blocks(), store.directory)
    return [table for tables in blocks for table in tables]
