"""Recursive directory listing, safe against symlink cycles, special files and undecodable names."""

import glob
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from upath import UPath

from wsod.data.dataset import format_names
from wsod.errors import WsodError
from wsod.storage import resolve_path

# Python maps each undecodable byte of a path to the lone surrogate U+DC00 + byte.
SURROGATES_TO_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}


class FileListing(NamedTuple):
    paths: list[str]  # sorted, and relative to the listed directory
    notes: list[str]  # the entries that were skipped, and why


def replace_surrogates(text: str) -> str:
    """Decode a path's bytes that are not UTF-8 as Latin-1, so that ``text`` can be written."""
    content = text.encode(errors="surrogateescape")  # an ASCII locale escapes valid UTF-8 too
    return content.decode(errors="surrogateescape").translate(SURROGATES_TO_LATIN_1)


def filter_by_suffix(names: Iterable[str], *suffixes: str) -> list[str]:
    return [name for name in names if name.lower().endswith(suffixes)]


def format_note(names: Collection[str], description: str) -> list[str]:
    """Return one note that counts and lists ``names``, or none if ``names`` is empty."""
    return [f"{len(names)} {description}: {format_names(names)}"] if names else []


def list_files(directory: UPath, pattern: str = "**") -> FileListing:
    """List the regular files that match the glob ``pattern``, without entering hidden directories.

    ``directory`` is never interpreted as a glob. Symlinks are followed, except to a directory that
    contains the link.
    """
    matcher = re.compile(glob.translate(pattern, recursive=True, include_hidden=True))
    paths, skipped = [], []

    def visit_directory(path: UPath, prefix: str, ancestors: list[UPath]) -> None:
        for entry in path.fs.ls(path.path, detail=True):
            name = entry["name"].rstrip("/").rpartition("/")[2]
            try:
                # fsspec reports every symlink as "other", whatever its target.
                if entry["type"] == "file" or (
                    entry["type"] == "other" and (path / name).is_file()
                ):
                    paths.append(prefix + name)
                elif name.startswith(".") or name == "__MACOSX":
                    continue
                elif not (path / name).is_dir():
                    skipped.append(f"{prefix}{name} (not a regular file)")
                elif (target := resolve_path(path / name)) in ancestors:
                    skipped.append(f"{prefix}{name} (symlink to a parent directory)")
                elif "**" in pattern or prefix.count("/") < pattern.count("/"):
                    visit_directory(
                        target, f"{prefix}{name}/", [*ancestors, target, *target.parents]
                    )
            except OSError as error:
                skipped.append(f"{prefix}{name} ({error.strerror})")

    try:
        visit_directory(directory, "", [directory, *directory.parents])
    except OSError as error:
        raise WsodError(f"{directory} cannot be listed: {error.strerror}") from error
    return FileListing(
        sorted(filter(matcher.match, paths)), format_note(skipped, "paths are skipped")
    )
