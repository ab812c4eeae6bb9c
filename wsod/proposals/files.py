"""Import of precomputed proposals from ``.mat`` and ``.npz`` files."""

import io
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from upath import UPath

from wsod.config.settings import ProposalSettings
from wsod.data.images import IMAGE_SUFFIXES, find_files
from wsod.errors import WsodError, raise_input_errors
from wsod.storage import read_bytes, resolve_path

BOUNDS_TOLERANCE = 0.5  # pixels by which a box may exceed the image
MIN_SIDE = 2  # exclusive, in pixels


def import_proposals(
    image_names: Sequence[str], image_sizes: Sequence[tuple[int, int]], settings: ProposalSettings
) -> list[np.ndarray]:
    """Return each image's boxes in pixels from ``settings.files``, without duplicates.

    An entry matches an image by its path, or by its file stem if no other image has that stem.
    """
    entries: dict[str, tuple[UPath, np.ndarray]] = {}
    for path in map(resolve_path, settings.files):
        files = map(path.joinpath, find_files(path, (".mat", ".npz"))) if path.is_dir() else [path]
        for file in files:
            for name, boxes in _read_entries(file):
                entries[_normalize_name(name)] = file, boxes

    stem_counts = Counter(PurePosixPath(name).stem for name in image_names)
    proposals = []
    errors = []
    for name, size in zip(image_names, image_sizes, strict=True):
        stem = PurePosixPath(name).stem
        entry = entries.get(_normalize_name(name)) or (stem_counts[stem] == 1 and entries.get(stem))
        if not entry:
            errors.append(f"proposals.files has no boxes for {name}")
            continue
        file, boxes = entry
        try:
            proposals.append(_validate_boxes(boxes, size, settings))
        except WsodError as error:
            errors.append(f"{file}, for {name}: {error}")
    raise_input_errors(errors)
    return proposals


def _normalize_name(name: str) -> str:
    name = name.strip().replace("\\", "/")
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def _read_entries(file: UPath) -> Iterable[tuple[str, np.ndarray]]:
    """Return the (image name, boxes) pairs in ``file``."""
    content = io.BytesIO(read_bytes(str(file)))
    try:
        arrays = loadmat(content) if file.suffix.lower() == ".mat" else dict(np.load(content))
    except NotImplementedError as error:
        raise WsodError(f"{file} is a version 7.3 file: save it again with '-v7'") from error
    except (ValueError, TypeError, OSError, EOFError, MatReadError, zipfile.BadZipFile) as error:
        raise WsodError(f"{file} is not a .mat file or a .npz of plain arrays: {error}") from error

    boxes = arrays.get("boxes")
    if boxes is None:  # one array per image
        return [(name, array) for name, array in arrays.items() if not name.startswith("__")]
    if "images" in arrays:
        names = [str(np.ravel(name)[0]) for name in arrays["images"].flat]
        if boxes.dtype == object:  # a MATLAB cell array
            boxes = boxes.ravel()
        if len(boxes) != len(names):
            raise WsodError(f"{file} has {len(names)} 'images' but {len(boxes)} lists of 'boxes'")
        return zip(names, boxes, strict=True)
    if boxes.dtype == object or boxes.ndim > 2:
        raise WsodError(
            f"{file} has several lists of 'boxes', but no 'images' array of their names"
        )
    return [(file.stem, boxes)]  # one file per image


def _convert_to_xyxy(boxes: np.ndarray, convention: str | None) -> np.ndarray:
    """Convert ``boxes`` from ``proposals.convention`` to x1 y1 x2 y2 on pixel edges."""
    boxes = boxes.astype(np.float32)
    if convention == "yxyx1":
        boxes = boxes[:, [1, 0, 3, 2]]
    if convention == "xywh":
        boxes[:, 2:] += boxes[:, :2]
    elif convention == "xyxy0":
        boxes[:, 2:] += 1
    elif convention != "xyxy":  # inclusive, and counted from 1
        boxes[:, :2] -= 1
    return boxes


def _validate_boxes(
    array: np.ndarray, image_size: tuple[int, int], settings: ProposalSettings
) -> np.ndarray:
    if array.shape[1:] != (4,) or array.dtype.kind not in "iuf":
        raise WsodError(f"expected numbers of shape [N,4], not {list(array.shape)}")
    boxes = _convert_to_xyxy(array, settings.convention)
    clipped = boxes.clip(0, np.array(image_size * 2, np.float32))
    is_inside = (abs(boxes - clipped) <= BOUNDS_TOLERANCE).all(1)
    is_valid = is_inside & (boxes[:, 2:] >= boxes[:, :2]).all(1)
    if not is_valid.all():
        raise WsodError(
            f"read as {settings.convention}, the box {array[is_valid.argmin()].tolist()} does "
            f"not fit the {image_size[0]}x{image_size[1]} image: check proposals.convention"
        )
    boxes = clipped[(clipped[:, 2:] - clipped[:, :2] > MIN_SIDE).all(1)]
    if not len(boxes):
        raise WsodError(f"no box has both sides longer than {MIN_SIDE} pixels")
    _, unique_indices = np.unique(boxes, axis=0, return_index=True)
    return boxes[np.sort(unique_indices)[: settings.limit]]
