"""Paths, hashes, and file access that works on local disks and object stores alike."""

import fsspec

from wsod.storage.files import (
    check_writable,
    map_concurrently,
    open_file,
    read_bytes,
    read_json,
    read_text,
    read_yaml,
    remove_file,
    report_full_disk,
    write_atomic,
    write_json,
)
from wsod.storage.hashing import compute_hash
from wsod.storage.paths import (
    Location,
    derive_file_name,
    find_bundled_files,
    get_cache_directory,
    is_remote,
    resolve_path,
    resolve_sibling_path,
)

__all__ = [
    "Location",
    "check_writable",
    "compute_hash",
    "derive_file_name",
    "find_bundled_files",
    "get_cache_directory",
    "is_remote",
    "map_concurrently",
    "open_file",
    "read_bytes",
    "read_json",
    "read_text",
    "read_yaml",
    "remove_file",
    "report_full_disk",
    "resolve_path",
    "resolve_sibling_path",
    "write_atomic",
    "write_json",
]

fsspec.config.conf["s3"] = {
    "use_listings_cache": False,  # other nodes write too, so cached listings become stale
    # Legacy mode retries through an outage of a minute or two; standard mode stops after seconds.
    "config_kwargs": {"retries": {"mode": "legacy", "max_attempts": 10}},
} | fsspec.config.conf.get("s3", {})
fsspec.register_implementation(
    "s3", "wsod.storage.s3.S3FileSystem", clobber=True, errtxt="s3:// needs s3fs: pip install s3fs"
)
