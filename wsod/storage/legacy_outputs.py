"""Recognition by content of a run directory whose receipt is damaged, or absent as in 0.5.0."""

import html
import re

from wsod.storage.files import list_files, read_bytes
from wsod.storage.hashing import compute_hash
from wsod.storage.receipts import Receipt

# A hash-named working file identifies the command. The first match applies.
_COMMAND_PATTERNS = {
    "tune": r"^trials/[0-9a-f]{8,24}\.mlflow$",
    "localize": r"^objects-[0-9a-f]{24}\.zarr/",
    "pretrain": r"(?s)^checkpoints/[0-9a-f]{24}\..*^(encoder|first)/encoder\.json$",
    "run": r"^checkpoints/[0-9a-f]{24}\.",
}
# The name of an output, and the start of its content.
_OUTPUT_PATTERNS = {
    r"(model|wstdn|encoder|first)/(model|encoder)\.json": rb'{\n  "format": \d,\n  "(class|trunk)',
    r"model/provenance\.json": rb'{"format":\d,"train_split":.*}$',
    r"metrics\.json": rb'{\n  ("map_50": .*"mlflow_run"|"(images|first|encoder)": .*"seconds")',
    r"report\.html": rb'<!doctype html>\n<html lang="en">\n.{,120}<title>wsod: ',
    r"detections/.*\.json|boxes\.json": rb'{"info": {"description": "Model-labelled by wsod"}',
    r"results\.csv": rb"name,seed,status,",
    r"overlays/.*\.wsod\.jpg": rb"",
}
_SOURCE_PATTERN = rb"(?:</code>\) of|recipe on) (.*)(?:\.\n|: trained on)"  # in report.html


def add_legacy_outputs(receipt: Receipt) -> None:
    """Add to ``receipt``, in memory, the outputs of a directory that has no snapshot.

    A file counts only if the directory has wsod's working files and its content is in wsod's
    format. Weights count only if they match a checksum in ``model.json`` or ``encoder.json``.
    """
    directory = receipt.directory
    if receipt.has_snapshot or not directory.is_dir():
        return
    if not any(re.match("(checkpoints|trials|objects-)", p.name) for p in directory.iterdir()):
        return  # not a run directory, and perhaps too large to list
    names = list_files(directory)
    for command, pattern in _COMMAND_PATTERNS.items():
        if re.search(pattern, "\n".join(names), re.MULTILINE):
            for name in set(names) - receipt.hashes.keys():  # the journal is more exact
                _add_output(receipt, name, command)
            return


def _add_output(receipt: Receipt, name: str, command: str) -> None:
    for name_pattern, content_pattern in _OUTPUT_PATTERNS.items():
        if not re.fullmatch(name_pattern, name):
            continue
        content = read_bytes(receipt.directory / name)
        if not re.match(content_pattern, content, re.DOTALL):
            continue
        hashes = {name: [compute_hash(content)]}
        for part, checksum in re.findall(rb'"(\w+)": {[^{}]*"digest": "(\w+)"', content):
            hashes[f"{name.partition('/')[0]}/{part.decode()}.safetensors"] = [checksum.decode()]
        receipt.merge_entry({"files": hashes, "commands": dict.fromkeys(hashes, command)})
        if match := re.search(_SOURCE_PATTERN, content):
            receipt.sources[command] = html.unescape(match[1].decode())
