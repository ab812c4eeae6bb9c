"""The files of a data set's directory, and the lookup of an image by the name in an annotation."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from upath import UPath

from wsod.data.dataset import format_names, normalize_name
from wsod.data.images import IMAGE_SUFFIXES, OVERLAY_SUFFIX
from wsod.data.listing import filter_by_suffix, format_note, list_files, replace_surrogates
from wsod.data.readers.provenance import Provenance, find_provenance
from wsod.errors import WsodError

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
YAML_SUFFIXES = (".yaml", ".yml")
UNSUPPORTED_IMAGE_PATTERN = re.compile(
    r"(?i)\.(jxl|jxr|jpx|jpf|j2c|jpc|mpo|apng|psd|xcf|tga|pcx|qoi|dds|dib|ico|svg|eps|exr|hdr|pfm"
    r"|pam|fits?|dcm|dicom|svs|czi|nd2|raw|dng|cr[23w]|nef|nrw|arw|orf|rw2|raf|pef|srw)$"
)


def remove_suffix(name: str) -> str:
    return name.rpartition(".")[0]


class ImagePathResolver:
    """A file's name is its path relative to ``directory``, always encodable as UTF-8."""

    def __init__(self, directory: UPath, pattern: str = "**") -> None:
        self.directory = directory
        paths, self.notes = list_files(directory, pattern)
        self.urls: dict[str, str] = {}  # by name
        self._receipts = []
        prefix = f"{directory}/"
        for path in paths:
            name, base_name = replace_surrogates(path), path.rpartition("/")[2]
            if name in self.urls:
                raise WsodError(f"{directory} has '{name}' in both UTF-8 and Latin-1: rename one")
            if base_name.startswith(".wsod-"):
                self._receipts.append(path.removesuffix(base_name))
            elif not base_name.startswith(".") and not name.endswith(OVERLAY_SUFFIX):
                self.urls[name] = prefix + path
        self.images = filter_by_suffix(self.urls, *IMAGE_SUFFIXES)
        unsupported = list(filter(UNSUPPORTED_IMAGE_PATTERN.search, self.urls))
        self.notes += format_note(unsupported, "images have an unsupported format, and are skipped")

    @cached_property
    def provenance(self) -> Provenance:
        names = filter_by_suffix(
            self.urls, *TABLE_SUFFIXES, *YAML_SUFFIXES, ".json", ".xml", ".txt"
        )
        urls = {name: self.urls[name] for name in names}
        return find_provenance(self.directory, urls, self._receipts)

    def list_user_files(self) -> list[str]:
        """List all files but wsod's output. A VOC or YOLO export with any edit is listed whole."""
        generated, edited, _ = self.provenance
        suffixes: tuple[str, ...] = ()
        if filter_by_suffix(edited, ".xml"):
            suffixes += (".xml",)
        if filter_by_suffix(edited, ".txt"):
            suffixes += (".txt", ".yaml")
        return [name for name in self.urls if name not in generated or name.endswith(suffixes)]

    @cached_property
    def _images_by_key(self) -> dict[tuple[str, str], list[str]]:
        images = defaultdict(list)
        for name in self.images:
            path = normalize_name(name)
            base_name = path.rpartition("/")[2]
            images["exact", unicodedata.normalize("NFC", name)].append(name)
            images["path", path].append(name)
            images["name", base_name].append(name)
            images["stem", remove_suffix(base_name)].append(name)
        return images

    def find_image(self, reference: str, prefixes: Sequence[str] = ("",)) -> str:
        """Match a path below one of ``prefixes``, exactly or in any case; then a name or stem."""
        path = reference.replace("\\", "/").removeprefix(f"{self.directory}/").removeprefix("./")
        path = unicodedata.normalize("NFC", path)
        keys = [("exact", prefix + path) for prefix in prefixes]
        keys += [("path", normalize_name(prefix + path)) for prefix in prefixes]
        for key in (*keys, ("name", normalize_name(path)), ("stem", normalize_name(path))):
            if matches := self._images_by_key.get(key):
                if len(matches) > 1:
                    raise WsodError(f"'{reference}' could be any of {format_names(matches)}")
                return matches[0]
        raise WsodError(f"the image '{reference}' is missing from {self.directory}")

    def describe_unused(
        self, used: Iterable[str], reason: str, annotation_files: Collection[str] = ()
    ) -> list[str]:
        """Return notes on skipped paths, on images not in ``used``, and on wsod's own output."""
        notes = format_note(set(self.images).difference(used), f"images {reason} and are not used")
        if annotation_files:
            notes += format_note(
                self.provenance.generated.intersection(annotation_files),
                "files are wsod's own output, so they give tags but no ground truth (in COCO and "
                "VOC, remove the score of each box that you have checked)",
            ) + format_note(
                self.provenance.edited.intersection(annotation_files),
                "files of wsod's output were edited, so their boxes count as ground truth, except "
                "in images whose boxes all still have a score",
            )
        return self.notes + notes
