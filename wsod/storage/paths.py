"""Path resolution and file names. Paths are literal: nothing here expands a user's glob."""

import os
from pathlib import Path

from platformdirs import user_cache_path
from upath import UPath

from wsod.errors import WsodError, reject_url_secrets
from wsod.storage.hashing import compute_hash

type Location = str | os.PathLike[str] | UPath

MAX_NAME_BYTES = 255


def resolve_path(location: Location) -> UPath:
    """Return an absolute path or fsspec URL, which is valid in any process."""
    reject_url_secrets(str(location))
    try:
        path = UPath(location)
    except (ValueError, ImportError) as error:
        raise WsodError(f"{location}: {error}") from error
    return path if is_remote(path) else UPath(path.path).expanduser().resolve()


def resolve_sibling_path(file: UPath, reference: str) -> str:
    """Resolve ``reference`` against the directory of ``file``, if it exists there."""
    if "://" not in reference and (sibling := file.parent / reference).exists():
        return str(sibling)
    return reference


def is_remote(path: UPath) -> bool:
    return path.protocol not in ("", "file", "local")


def get_cache_directory() -> UPath:
    """Return the directory of the stage cache, downloads and the embedded MLflow database."""
    return resolve_path(os.environ.get("WSOD_HOME") or user_cache_path("wsod"))


def find_bundled_files(directory_name: str) -> dict[str, Path]:
    """Map stems to the YAML files of a repository directory, which a wheel has in the package."""
    package = Path(__file__).parents[1]
    return {
        file.stem: file
        for root in (package.parent, package)
        for file in sorted((root / directory_name).glob("*.yaml"))
    }


def derive_file_name(name: str, suffix: str) -> str:
    """Return the relative path ``name + suffix``, with a last component of at most 255 bytes.

    A longer one is truncated, and a hash of ``name`` keeps it distinct from the others.
    """
    if len(os.fsencode(name.rpartition("/")[2] + suffix)) > MAX_NAME_BYTES:
        suffix = f"-{compute_hash(name)}{suffix}"
    while len(os.fsencode(name.rpartition("/")[2] + suffix)) > MAX_NAME_BYTES:
        name = name[:-1]
    return name + suffix
