"""The record of which files wsod wrote in an output directory.

It is a snapshot, ``.wsod-outputs.json``, followed by a write-ahead journal with one file an entry.
Recording a write therefore takes constant time, and concurrent commands append to it safely.
"""

import json
import time
import uuid
from contextlib import suppress
from typing import Any

from upath import UPath

from wsod.errors import WsodError
from wsod.storage.files import (
    list_files,
    map_concurrently,
    read_bytes,
    remove_file,
    write_atomic,
    write_json,
)

FORMAT = 1
RECEIPT_NAME = ".wsod-outputs.json"
LEGACY_RECEIPT_NAME = ".wsod-labels.json"  # written by ``label`` in 0.5.0
STATE_DIRECTORY_NAME = ".wsod-outputs"  # holds the journal and the lock files


class Receipt:
    """The state of a directory's receipt. Missing and damaged parts of it count as empty."""

    def __init__(self, directory: UPath) -> None:
        self.directory = directory
        self._journal = directory / STATE_DIRECTORY_NAME / "journal"
        # The journal is read first, since a concurrent compaction moves it into the snapshot.
        self._entry_paths = [self._journal / name for name in list_files(self._journal)]
        entries = map_concurrently(_read_mapping, self._entry_paths, directory)
        self.hashes: dict[str, list[str]] = _read_mapping(directory / LEGACY_RECEIPT_NAME)
        self.commands = dict.fromkeys(self.hashes, "label")  # the writer of each file
        self.sources: dict[str, str] = {}  # the data set of each command
        snapshot = _read_mapping(directory / RECEIPT_NAME)
        self.has_snapshot = bool(snapshot)
        for entry in (snapshot, *entries):
            with suppress(TypeError, ValueError):
                self.merge_entry(entry)

    def merge_entry(self, entry: dict[str, Any]) -> None:
        self.hashes.update(entry.get("files", {}))
        self.commands.update(entry.get("commands", {}))
        self.sources.update(entry.get("sources", {}))

    def record_files(self, hashes: dict[str, list[str]], command: str, durable: bool) -> None:
        """Append a journal entry for files that ``command`` is about to write."""
        entry = {"files": hashes, "commands": dict.fromkeys(hashes, command)}
        path = self._journal / f"{time.time_ns()}-{uuid.uuid4().hex}"
        write_atomic(path, json.dumps(entry), durable)
        self.merge_entry(entry)

    def write_snapshot(self) -> None:
        """Write the snapshot, then delete the journal entries that it includes, oldest first."""
        snapshot = {"files": self.hashes, "commands": self.commands, "sources": self.sources}
        write_json(self.directory / RECEIPT_NAME, {"format": FORMAT, **snapshot})
        for path in self._entry_paths:
            remove_file(path)


def read_receipt(directory: UPath) -> dict[str, list[str]]:
    """Map the relative name of each file that wsod wrote to the hashes that it may have."""
    return Receipt(directory).hashes


def _read_mapping(path: UPath) -> dict[str, Any]:
    try:
        return dict(json.loads(read_bytes(path)))
    except WsodError, ValueError, TypeError:
        return {}
