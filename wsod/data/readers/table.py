"""Images with a table: a list of tags per row, one tag per row, or a 0/1 column per class."""

import re
from typing import Any

from upath import UPath

from wsod.data.assembly import Annotation, DatasetBuilder
from wsod.data.dataset import Dataset, normalize_name
from wsod.data.listing import format_note
from wsod.data.readers.path_resolver import ImagePathResolver
from wsod.data.readers.rows import (
    IMAGE_COLUMN,
    REQUIRED_COLUMNS,
    SPLIT_COLUMN,
    TAGS_COLUMN,
    Rows,
    read_rows,
)
from wsod.errors import WsodError

TRUE_WORDS = ("true", "yes", "y", "x")
FALSE_WORDS = ("false", "no", "n", "")


def read_table(table: UPath, resolver: ImagePathResolver) -> Dataset:
    builder = DatasetBuilder(resolver.urls)
    rows, notes, class_columns = read_rows(table, builder.problems), [], []
    columns = {column for row in rows.values() for column in row}
    if rows and TAGS_COLUMN not in columns:
        candidates = columns - {IMAGE_COLUMN, SPLIT_COLUMN, ""}
        class_columns = [column for column in sorted(candidates) if _is_boolean(rows, column)]
        if not class_columns:
            raise WsodError(f"{table} needs {REQUIRED_COLUMNS}")
        ignored = candidates.difference(class_columns)
        notes = format_note(ignored, f"columns of {table.name} are not 0/1, so not classes")

    for line_number, row in rows.items():
        with builder.collect_problem(f"{table}, line {line_number}"):
            if not (reference := _format_cell(row.get(IMAGE_COLUMN))):
                raise WsodError("the image cell is empty")
            name = resolver.find_image(reference)
            annotations = builder.annotations[name]
            annotations += map(Annotation, _parse_tags(row.get(TAGS_COLUMN)))
            for column in class_columns:
                if (flag := _parse_boolean(text := _format_cell(row.get(column)))) is None:
                    raise WsodError(f"the column '{column}' must be 0 or 1, not '{text}'")
                if flag:
                    annotations.append(Annotation(column))
            if SPLIT_COLUMN in columns:
                if not (split := _format_cell(row.get(SPLIT_COLUMN))):
                    raise WsodError("the split cell is empty")
                builder.splits[normalize_name(split)].append(name)
    notes += resolver.describe_unused(builder.annotations, f"are not in {table.name}")
    return builder.build_dataset(table, "table", notes)


def _format_cell(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _parse_tags(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        raise WsodError("the tags must be a string or a list")
    if isinstance(cell, list):
        return list(filter(None, map(_format_cell, cell)))
    text = _format_cell(cell)
    if re.fullmatch(r"""\[\s*(['"].*['"]\s*)?\]""", text):  # a list or array, as pandas writes it
        return [tag for _, tag in re.findall(r"""(['"])(.+?)\1(?=\s*[,\]\s])""", text)]
    return list(filter(str.strip, re.split("[,;\r\n]", text)))


def _is_boolean(rows: Rows, column: str) -> bool:
    """Return True if at least half of the column's non-empty cells are booleans."""
    flags = [
        _parse_boolean(text) for row in rows.values() if (text := _format_cell(row.get(column)))
    ]
    return 2 * flags.count(None) <= len(flags)


def _parse_boolean(text: str) -> bool | None:
    text = normalize_name(text)
    if text in TRUE_WORDS + FALSE_WORDS:
        return text in TRUE_WORDS
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return None
