"""Identification of the annotation files that wsod wrote, whose boxes are not ground truth."""

import re
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

from upath import UPath

from wsod.data.writers import GENERATOR_MARKER
from wsod.errors import WsodError
from wsod.storage import compute_hash, map_concurrently, open_file, read_bytes
from wsod.storage.receipts import Receipt

# The marker as a whole JSON string, XML element or YAML comment. Every writer puts it first.
MARKER_PATTERN = re.compile(rf'(?:[">]|# ){GENERATOR_MARKER}["<\r\n]'.encode())
HEADER_BYTE_COUNT = 2048
BOX_PATTERN, SCORE_PATTERN = re.compile(rb'"bbox"|<bndbox>'), re.compile(rb'"score"|<score>')


class Provenance(NamedTuple):
    generated: set[str]  # wsod's files in which the user has corrected no box
    edited: set[str]  # wsod's other files
    predictions: set[str]  # the generated COCO files that are not from ``wsod label``


def find_provenance(directory: UPath, urls: dict[str, str], receipts: list[str]) -> Provenance:
    """Classify the files that a receipt lists or that carry the marker.

    ``urls`` maps the relative names to classify. ``receipts`` has the relative path of each
    directory that has a receipt, as a prefix of those names.
    """
    hashes, exports = {}, set()
    for prefix in receipts:
        receipt = Receipt(directory / prefix)
        for name, file_hashes in receipt.hashes.items():
            hashes[prefix + name] = file_hashes
            if receipt.commands.get(name) == "label":
                exports.add(prefix + name)
    candidates = map_concurrently(
        lambda name: name in hashes or _has_marker(urls[name]), urls, directory
    )
    names = list(compress(urls, candidates))
    flags = map_concurrently(
        lambda name: _is_uncorrected(urls[name], hashes.get(name, [])), names, directory
    )
    generated = set(compress(names, flags))
    predictions = {name for name in generated - exports if name.lower().endswith(".json")}
    return Provenance(generated, set(names) - generated, predictions)


def _has_marker(url: str) -> bool:
    if url.lower().endswith((".json", ".xml", ".yaml", ".yml")):
        # The reader reports an unreadable file, if it needs that file.
        with suppress(WsodError), open_file(url) as file:
            return bool(MARKER_PATTERN.search(file.read(HEADER_BYTE_COUNT)))
    return False


def _is_uncorrected(url: str, hashes: list[str]) -> bool:
    """A COCO or VOC box is the model's while it has its score. Other files go by their hash."""
    content = read_bytes(url)
    if url.lower().endswith((".json", ".xml")):
        return len(SCORE_PATTERN.findall(content)) >= len(BOX_PATTERN.findall(content))
    variants = content, content.replace(b"\r\n", b"\n")  # Git may convert line endings
    has_no_boxes = url.lower().endswith((".yaml", ".yml"))
    return has_no_boxes or any(compute_hash(variant) in hashes for variant in variants)
