"""Cards: manifests of public data sets, whose archives are downloaded and extracted once."""

import hashlib
import tarfile
import tempfile
import zipfile
from http.client import HTTPException
from urllib.request import urlopen

from filelock import FileLock
from pydantic import BaseModel, Field
from upath import UPath

from wsod.config.recipes import validate_model
from wsod.errors import WsodError
from wsod.progress import show_progress
from wsod.storage import (
    compute_hash,
    find_bundled_files,
    get_cache_directory,
    is_remote,
    read_yaml,
    write_atomic,
)

CARDS = find_bundled_files("datasets")


class Archive(BaseModel, extra="forbid"):
    url: str = Field(pattern="^https?://")
    checksum: str = Field(pattern="^(md5|sha256):[0-9a-f]+$")


class DatasetManifest(BaseModel, extra="forbid"):
    root: str = ""  # the data set's directory within the extracted archives
    archives: list[Archive]


def download_dataset(file: UPath) -> UPath:
    """Return the directory of the data set that the card ``file`` describes, from the cache."""
    manifest = validate_model(DatasetManifest, read_yaml(file), file)
    cache_key = compute_hash([archive.checksum for archive in manifest.archives])
    directory = get_cache_directory() / "datasets" / f"{file.stem}-{cache_key[:8]}"
    for archive in manifest.archives:
        completion_marker = directory / f".{archive.checksum.partition(':')[2]}.done"
        if completion_marker.exists():
            continue
        if is_remote(directory):
            with tempfile.TemporaryDirectory() as temporary_directory:
                _download_archive(archive, temporary_directory)
                directory.fs.put(f"{temporary_directory}/", f"{directory.path}/", recursive=True)
            write_atomic(completion_marker, b"")
            continue
        with FileLock(f"{directory}/.lock"):  # it creates the directory
            if not completion_marker.exists():
                _download_archive(archive, directory.path)
                write_atomic(completion_marker, b"")
    return directory / manifest.root


def _download_archive(archive: Archive, directory: str) -> None:
    algorithm, _, expected = archive.checksum.partition(":")
    checksum = hashlib.new(algorithm, usedforsecurity=False)
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            with (
                urlopen(archive.url, timeout=60) as response,
                show_progress("download", response.length, in_bytes=True) as advance_progress,
            ):
                while chunk := response.read(2**20):
                    checksum.update(chunk)
                    advance_progress(file.write(chunk))
        except (OSError, HTTPException) as error:
            raise WsodError(f"could not download {archive.url}: {error}") from error
        if checksum.hexdigest() != expected:
            raise WsodError(
                f"{archive.url} is incomplete or altered: its {algorithm} checksum is "
                f"{checksum.hexdigest()}, not {expected}"
            )
        file.seek(0)
        try:
            if archive.url.endswith(".zip"):
                zipfile.ZipFile(file).extractall(directory)  # confines members to the directory
            else:
                with tarfile.open(fileobj=file) as tar:
                    tar.extractall(directory, filter="data")
        except (tarfile.TarError, zipfile.BadZipFile) as error:
            raise WsodError(f"could not extract {archive.url}: {error}") from error
