"""Parsing of CSV, TSV and JSON Lines tables into rows with canonical column names."""

import csv
import io
import json
import re
from itertools import islice
from typing import Any

from upath import UPath

from wsod.data.dataset import normalize_name
from wsod.errors import WsodError
from wsod.storage import read_text

type Rows = dict[int, dict[str, Any]]  # by line number, then by column

# The NUL prefix keeps the canonical names distinct from the name of any class column.
IMAGE_COLUMN, TAGS_COLUMN, SPLIT_COLUMN = "\0image", "\0tags", "\0split"
COLUMN_ALIASES = {  # in order of precedence
    IMAGE_COLUMN: "image filename file path imagepath filepath imagename photo img imageid name id",
    TAGS_COLUMN: "tags tag labels label classes class categories category classname",
    SPLIT_COLUMN: "split subset",
}
REQUIRED_COLUMNS = "a column 'image', and a column 'tags' or a 0/1 column for each class"
MAX_HEADER_ROW = 50


def _canonicalize_columns(columns: list[str]) -> list[str]:
    keys = [re.sub("[ _-]", "", normalize_name(column)) for column in columns]
    renamed = [column.strip() for column in columns]
    for canonical_name, aliases in COLUMN_ALIASES.items():
        if alias := next((alias for alias in aliases.split() if alias in keys), None):
            renamed[keys.index(alias)] = canonical_name
    return renamed


def read_rows(table: UPath, problems: list[str]) -> Rows:
    """Read a table, and append a message to ``problems`` for each malformed line."""
    parse_rows = _parse_json_lines if table.suffix.lower() in (".jsonl", ".ndjson") else _parse_csv
    return parse_rows(table, read_text(table), problems)


def _parse_json_lines(table: UPath, text: str, problems: list[str]) -> Rows:
    rows = {}
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                record = json.loads(line)
                columns = _canonicalize_columns(list(record))
                rows[line_number] = dict(zip(columns, record.values(), strict=True))
        except ValueError, TypeError, AttributeError:
            problems.append(f"{table}, line {line_number} is not a JSON object")
    if rows and not any(IMAGE_COLUMN in row for row in rows.values()):
        raise WsodError(f"{table} needs {REQUIRED_COLUMNS}")
    return rows


def _parse_csv(table: UPath, text: str, problems: list[str]) -> Rows:
    def create_reader(delimiter: str) -> Any:
        return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)

    try:
        # The header is the first line with an image and a tags column, or else an image column.
        candidates = []
        for delimiter in ",;\t":
            for cells in islice(reader := create_reader(delimiter), MAX_HEADER_ROW):
                header = _canonicalize_columns(cells)
                if IMAGE_COLUMN in header and sum(map(bool, header)) > 1:
                    rank = TAGS_COLUMN not in header, reader.line_num, -len(header)
                    candidates.append((rank, delimiter, reader.line_num, header))
        if not candidates:
            raise WsodError(f"{table} needs a header line with {REQUIRED_COLUMNS}")
        _, delimiter, header_line, header = min(candidates)
        reader = create_reader(delimiter)
        lines = [(reader.line_num, cells) for cells in reader if reader.line_num > header_line]
    except csv.Error as error:
        raise WsodError(f"{table}, line {reader.line_num}: {error}") from error

    while not header[-1]:
        header.pop()
    if duplicates := {column for column in header if column and header.count(column) > 1}:
        raise WsodError(f"{table}, line {header_line}: there are two columns '{min(duplicates)}'")
    rows, image_index = {}, header.index(IMAGE_COLUMN)
    for line_number, cells in lines:
        # Testing one cell first avoids canonicalizing every row of a wide table.
        is_repeated_header = (
            _canonicalize_columns(cells[image_index : image_index + 1]) == [IMAGE_COLUMN]
            and _canonicalize_columns(cells)[: len(header)] == header
        )
        if is_repeated_header or not "".join(cells).strip():
            continue
        location = f"{table}, line {line_number}"
        row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        if extra_cells := list(filter(str.strip, cells[len(header) :])):
            if header[-1] != TAGS_COLUMN:
                problems.append(f"{location} has too many cells: put its tags in quotes")
                continue
            row[TAGS_COLUMN] = ",".join([row[TAGS_COLUMN], *extra_cells])  # unquoted tags
        if re.search(r"(?is)[\r\n].*\.(jpe?g|png)\b", row.get(TAGS_COLUMN, "")):
            problems.append(f"{location}: a quote above this line is never closed")
        rows[line_number] = row
    return rows
