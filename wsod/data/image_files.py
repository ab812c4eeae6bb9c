"""The scan of image files: content hash, header and perceptual fingerprint."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from pydantic import TypeAdapter

from wsod.data.dataset import ImageRecord, Size
from wsod.data.duplicates import compute_fingerprint
from wsod.data.images import THUMBNAIL_SIDE, decode_pixels, get_orientation, open_image
from wsod.data.listing import replace_surrogates
from wsod.errors import WsodError, raise_input_errors
from wsod.storage import compute_hash, get_cache_directory, open_file, read_bytes, write_atomic

LOCAL_THREAD_COUNT, REMOTE_THREAD_COUNT = 4, 32
MIN_STORED_IMAGE_COUNT = 1000  # a scan of fewer images is too fast to be worth storing
SCAN_VERSION = 1  # raise it when the same content would give another ImageFile


class ImageFile(NamedTuple):
    digest: str
    suffix: str
    size: Size  # as displayed
    orientation: int  # EXIF orientation: from 5 to 8, stored rows are displayed as columns
    fingerprint: bytes = b""


class ScanResult(NamedTuple):
    files: dict[int, ImageFile]  # by index in the scanned images; valid files only
    problems: list[str]  # one message for each of the other files


# Keyed by content: a file can change without a new size or timestamp.
_files_by_digest: dict[str, ImageFile] = {}
_FILES_ADAPTER = TypeAdapter(
    dict[str, ImageFile], config={"ser_json_bytes": "base64", "val_json_bytes": "base64"}
)


def _scan_image_file(record: ImageRecord) -> ImageFile | str:
    """Return the file's description, or an error message. Each content is decoded once."""
    try:
        with open_file(record.url) as file, open_image(file, record.url) as image:
            file.seek(0)
            digest = compute_hash(file.read())
            if digest not in _files_by_digest:
                suffix = "jpg" if image.format in ("JPEG", "MPO") else str(image.format).lower()
                orientation = get_orientation(image)
                rgb, size = decode_pixels(image, file, THUMBNAIL_SIDE)
                fingerprint = compute_fingerprint(rgb)
                _files_by_digest[digest] = ImageFile(digest, suffix, size, orientation, fingerprint)
        return _files_by_digest[digest]
    except WsodError as error:
        return replace_surrogates(str(error))


def try_scan_image_files(images: Sequence[ImageRecord]) -> ScanResult:
    """Scan every image, and collect the errors of unreadable, truncated or corrupt files.

    A large scan is stored in the cache, so that the next command only hashes the files.
    """
    key = compute_hash(SCAN_VERSION, [image.url for image in images])
    cache_path = get_cache_directory() / "scans" / f"{key}.json"
    if is_large := len(images) >= MIN_STORED_IMAGE_COUNT:
        with suppress(WsodError, ValueError):
            _files_by_digest.update(_FILES_ADAPTER.validate_json(read_bytes(cache_path)))
    known_count = len(_files_by_digest)
    thread_count = REMOTE_THREAD_COUNT if "://" in images[0].url else LOCAL_THREAD_COUNT
    with ThreadPoolExecutor(thread_count) as executor:
        results = list(executor.map(_scan_image_file, images, buffersize=8 * thread_count))
    files = {index: file for index, file in enumerate(results) if isinstance(file, ImageFile)}
    if is_large and len(_files_by_digest) > known_count:
        with suppress(OSError, WsodError):
            content = _FILES_ADAPTER.dump_json({file.digest: file for file in files.values()})
            write_atomic(cache_path, content, durable=False)
    return ScanResult(files, [message for message in results if isinstance(message, str)])


def scan_image_files(images: Sequence[ImageRecord]) -> list[ImageFile]:
    """Return one ``ImageFile`` for each image, or raise an error that names the invalid files."""
    files, problems = try_scan_image_files(images)
    raise_input_errors(problems)
    return list(files.values())
