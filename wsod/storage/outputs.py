"""The guard on every file that a command writes for the user.

A file is replaced or removed only if the same command wrote it and it is unedited. Hash-named
working files, such as checkpoints, are written directly and need no guard.
"""

import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from filelock import FileLock, Timeout
from upath import UPath

from wsod.errors import WsodError, raise_input_errors
from wsod.storage.files import (
    check_writable,
    encode_content,
    list_files,
    map_concurrently,
    read_bytes,
    read_text,
    remove_file,
    write_atomic,
)
from wsod.storage.hashing import compute_hash
from wsod.storage.legacy_outputs import add_legacy_outputs
from wsod.storage.paths import Location, derive_file_name, is_remote, resolve_path
from wsod.storage.receipts import RECEIPT_NAME, STATE_DIRECTORY_NAME, Receipt, read_receipt

__all__ = ["Outputs", "choose_run_directory", "claim_outputs", "read_receipt"]

MAX_LOCK_COUNT = 32  # each lock holds a file descriptor
INTERMEDIATE_DIRECTORIES = "wstdn/", "first/"  # models that a rerun restores from its checkpoints


@dataclass
class Outputs:
    """Guarded access to an output directory. Every call checks the files again."""

    directory: UPath
    command: str
    receipt: Receipt
    # On an object store: the lock objects, each with the token that this command wrote to it.
    lock_tokens: dict[UPath, str]

    def write_file(self, name: str, content: bytes | str, durable: bool = True) -> None:
        self.write_files({name: content}, durable)

    def write_files(self, files: Mapping[str, bytes | str], durable: bool = True) -> None:
        """Write ``files`` in order, or none of them if any may not be replaced."""
        hashes = self.check_replaceable(files)
        for name, content in files.items():
            hashes[name].append(compute_hash(encode_content(content)))
        # Both the old and the new hash are valid, so the write can be interrupted at any point.
        self.receipt.record_files(hashes, self.command, durable)
        for name, content in files.items():
            write_atomic(self.directory / name, content, durable)

    def remove_files(self, *patterns: str) -> None:
        """Remove the matching files that wsod wrote, or none of them if any was edited."""
        names = [name for name in self.expand_patterns(patterns) if name in self.receipt.hashes]
        self.check_replaceable(names)
        for name in names:
            remove_file(self.directory / name)

    def expand_patterns(self, patterns: Iterable[str]) -> Iterator[str]:
        """Replace each directory prefix by the files below it.

        Files that the user added to a directory of ours are left out: they are no obstacle.
        """
        for pattern in patterns:
            if pattern.endswith("/") and (self.directory / pattern).is_dir():
                names = [pattern + name for name in list_files(self.directory / pattern)]
                yield from [
                    n for n in names if self.receipt.commands.get(n) == self.command
                ] or names
            else:
                yield pattern.removesuffix("/")

    def check_replaceable(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Raise unless every file may be replaced. Return each one's hash, if it exists."""
        for path, token in self.lock_tokens.items():
            if read_text(path) != token:
                raise WsodError(f"another wsod command has taken over {self.directory}")
        hashes, conflicts = {}, []

        def check_file(name: str) -> None:
            path = self.directory / name
            hashes[name] = [compute_hash(read_bytes(path))] if path.exists() else []
            if hashes[name] and (conflict := self._describe_conflict(name, hashes[name][0])):
                conflicts.append(f"{path} {conflict}: move or delete it, or choose another --out")

        map_concurrently(check_file, names, self.directory)
        raise_input_errors(sorted(conflicts))
        return hashes

    def _describe_conflict(self, name: str, content_hash: str) -> str | None:
        if name not in self.receipt.hashes:
            return f"is a file that wsod did not write, according to {RECEIPT_NAME}"
        if content_hash not in self.receipt.hashes[name]:
            return "was edited since wsod wrote it"
        if (command := self.receipt.commands.get(name)) != self.command:
            return f"is an output of wsod {command}"
        return None


@contextmanager
def claim_outputs(
    directory: UPath, patterns: Sequence[str], *, command: str, source: Location | None = None
) -> Iterator[Outputs]:
    """Reserve files for ``command``, or raise before it does any work.

    ``patterns`` are literal relative names, or directory prefixes that end in a slash. Two claims
    exclude each other if their patterns share a first component. ``source`` is the data set, for
    ``choose_run_directory``.

    The locks are released when the process dies. An object store has no such locks, so between
    machines the later claim takes over, and the earlier one fails at its next write or at exit.
    """
    check_writable(directory)
    outputs = Outputs(directory, command, _load_receipt(directory), {})
    outputs.check_replaceable(outputs.expand_patterns(patterns))
    lock_names = list(dict.fromkeys(pattern.partition("/")[0] for pattern in patterns))
    with ExitStack() as stack:
        for name in lock_names[:MAX_LOCK_COUNT]:
            try:
                stack.enter_context(_create_lock(directory, name).acquire(timeout=0))
            except Timeout:
                raise WsodError(
                    f"another wsod command is writing {directory / name}: "
                    "wait for it to finish, or choose another --out"
                ) from None
            if is_remote(directory):
                path = directory / STATE_DIRECTORY_NAME / compute_hash(name)
                write_atomic(path, outputs.lock_tokens.setdefault(path, uuid.uuid4().hex))
        sources = {command: str(resolve_path(source))} if source else {}
        outputs.receipt = _compact_receipt(directory, sources)
        yield outputs
        outputs.check_replaceable([])
        _compact_receipt(directory, {})


def choose_run_directory(
    data: Location, suffix: str = "", name: str | None = None, parent: Location = "."
) -> UPath:
    """Return ``parent/runs/NAME`` plus ``suffix``, with a hash if other data's results are there.

    NAME is ``name``, or else that of ``data``. ``data`` must be the ``source`` of the claim.
    """
    source = _normalize_source(data)
    named_path = source.parent if "*" in source.name else source
    stem = name or named_path.stem  # 0.5.0 dropped a directory's suffix too
    name = name or (named_path.name if named_path.is_dir() else stem)
    legacy, plain, hashed = (
        resolve_path(parent) / derive_file_name(f"runs/{prefix}", suffix)
        for prefix in (stem, name, f"{name}-{compute_hash(str(source))[:8]}")
    )
    for directory in (hashed, plain, legacy):
        if set(map(_normalize_source, _load_receipt(directory).sources.values())) == {source}:
            return directory
    if (legacy / "checkpoints").exists() and not plain.exists() and _is_unclaimed(legacy):
        return legacy
    return plain if _is_unclaimed(plain) else hashed


def _is_unclaimed(directory: UPath) -> bool:
    """Return True if no result can be lost: 0.5.0 recorded no source before its report."""
    receipt = _load_receipt(directory)
    results = [name for name in receipt.hashes if not name.startswith(INTERMEDIATE_DIRECTORIES)]
    return not results and not receipt.sources


def _normalize_source(data: Location) -> UPath:
    path = resolve_path(data)
    return path.parent if path.name.lower() in ("tags.csv", "data.yaml") else path


def _load_receipt(directory: UPath) -> Receipt:
    receipt = Receipt(directory)
    add_legacy_outputs(receipt)
    return receipt


def _compact_receipt(directory: UPath, sources: dict[str, str]) -> Receipt:
    with _create_lock(directory, RECEIPT_NAME):
        receipt = _load_receipt(directory)
        receipt.sources |= sources
        receipt.write_snapshot()
    return receipt


def _create_lock(directory: UPath, name: str) -> FileLock:
    if is_remote(directory):
        return FileLock(f"{tempfile.gettempdir()}/wsod-{compute_hash(str(directory), name)}.lock")
    return FileLock(f"{directory}/{STATE_DIRECTORY_NAME}/{compute_hash(name)}.lock")
