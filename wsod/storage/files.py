"""Atomic writes, and reads whose errors name the file."""

import errno
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import yaml
from upath import UPath

from wsod.errors import WsodError
from wsod.storage.paths import is_remote

_REQUEST_POOL = ThreadPoolExecutor(16)  # its threads start on first use


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], location: UPath
) -> list[Result]:
    """Apply an I/O-bound ``function`` to ``items``, in threads if ``location`` is remote."""
    if is_remote(location):
        return list(_REQUEST_POOL.map(function, items))
    return list(map(function, items))


@contextmanager
def report_full_disk(directory: UPath) -> Iterator[None]:
    """Convert ENOSPC and EDQUOT into a ``WsodError`` that names ``directory``."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WsodError(
                f"the disk that holds {directory} is full ({error.strerror}): "
                "free some space and run again"
            ) from error
        raise


def encode_content(content: bytes | str) -> bytes:
    """Encode text as UTF-8. A surrogate, from a non-UTF-8 file name, becomes its escape."""
    return content.encode(errors="backslashreplace") if isinstance(content, str) else content


def write_atomic(path: UPath, content: bytes | str, durable: bool = True) -> None:
    """Replace ``path`` atomically. With ``durable``, that also holds across a power failure."""
    if not isinstance(path, Path):
        path.write_bytes(encode_content(content))  # object stores replace objects atomically
        return
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    with report_full_disk(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(encode_content(content))
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.replace(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_json(path: UPath, value: Any, indent: int | None = None) -> None:
    write_atomic(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def list_files(directory: UPath) -> list[str]:
    """Return the sorted relative names of the files below ``directory``, except hidden ones."""
    names = (os.path.relpath(path, directory.path) for path in directory.fs.find(directory.path))
    return [name for name in names if "/." not in f"/{name}"]


def remove_file(path: UPath) -> None:
    """Delete a file if it exists. On S3, ``UPath.unlink`` would expand its path as a glob."""
    with suppress(FileNotFoundError):
        path.fs.rm_file(path.path)


def check_writable(directory: UPath) -> None:
    """Create ``directory`` if necessary, and raise unless a file can be written in it."""
    probe = directory / f".{uuid.uuid4().hex}.probe"
    if directory.protocol in ("s3", "s3a"):  # fail in seconds, without a running job's retries
        probe = UPath(str(probe), config_kwargs={"retries": {"max_attempts": 2}})
    try:
        write_atomic(probe, b"")
        remove_file(probe)
    except Exception as error:  # each object store has its own exception types
        reason = getattr(error, "strerror", None) or error
        raise WsodError(f"cannot write to the directory {directory}: {reason}") from error


@contextmanager
def _report_unreadable(url: str) -> Iterator[None]:
    if os.path.exists(url) and not os.path.isfile(url):  # opening a FIFO would block
        raise WsodError(f"{url} cannot be read: it is not a regular file")
    try:
        yield
    except OSError as error:
        raise WsodError(f"{url} cannot be read: {error.strerror or 'it is missing'}") from error


@contextmanager
def open_file(url: str) -> Iterator[IO[bytes]]:
    """Open a file of which only a part may be needed."""
    with (
        _report_unreadable(url),
        UPath(url).open("rb") if "://" in url else open(url, "rb") as file,
    ):
        yield file


def read_bytes(location: str | UPath) -> bytes:
    """Read a file in one request, so that a concurrent replacement cannot tear the result."""
    with _report_unreadable(url := str(location)):
        if "://" in url:
            filesystem, path = fsspec.url_to_fs(url)
            return filesystem.cat_file(path)
        return Path(url).read_bytes()


def read_text(path: str | UPath) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise WsodError(f"{path} is not UTF-8 text: save it again as UTF-8") from error


def read_yaml(path: UPath, typed: bool = True) -> dict[str, Any]:
    """Read a YAML mapping. With ``typed=False``, every scalar is a string."""
    try:
        value = yaml.load(read_text(path), yaml.SafeLoader if typed else yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise WsodError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(value, dict):
        raise WsodError(f"{path} must hold lines of the form 'key: value'")
    return value


def read_json(path: UPath, version: int) -> dict[str, Any]:
    """Read a JSON file that wsod wrote, whose ``format`` must be at most ``version``."""
    try:
        value = json.loads(read_bytes(path))
        if value["format"] > version:
            raise WsodError(
                f"{path} has format {value['format']}, and this wsod reads {version}: upgrade it"
            )
    except (ValueError, KeyError, TypeError) as error:
        raise WsodError(f"{path} is damaged, or was not written by wsod") from error
    return value
