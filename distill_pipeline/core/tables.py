"""Read CSV, TSV, Excel, JSON, JSON Lines and Parquet files as tables whose cells are strings."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from distill_pipeline.core.text import read_text, replace_surrogates
from distill_pipeline.errors import InputError

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
SHEET_SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv", ".tab"}
MAX_FILE_BYTES = 1 << 30
HEADER_SEARCH_ROWS = 50
_NUMBER = re.compile(r"-?[\d.,]+([eE][-+]?\d+)?%?")
_FENCE = re.compile(r"\A```\w*(\r?\n.*\n)```\s*\Z", re.DOTALL)
_SEPARATORS = "\t,;|"

Row = tuple[int, list[str]]  # the 1-based line or row number, and the cells


class MissingColumnsError(InputError):
    """No table in the file has a header with all the required columns."""


@dataclass
class Table:
    path: Path
    sheet: str
    columns: list[str]
    rows: list[Row]

    @property
    def name(self) -> str:
        return f"{self.path}, sheet '{self.sheet}'" if self.sheet else str(self.path)

    def find_column(self, column: str) -> int | None:
        """Return the index of `column`, ignoring case and whitespace, or None if the table lacks it."""
        if column in self.columns:
            return self.columns.index(column)
        normalized_names = [normalize_text(name) for name in self.columns]
        return normalized_names.index(normalize_text(column)) if normalize_text(column) in normalized_names else None

    def get_column(self, index: int) -> list[str]:
        return [cells[index] for _, cells in self.rows]


def normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def read_tables(path: Path, required_columns: Sequence[str] = ()) -> list[Table]:
    """Return one table per non-empty sheet of `path`.

    The header is the first row that has all `required_columns` (normalized names), or else the first full row.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB for a table. Split it.")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson"):
        return [_build_table_from_objects(path, _read_json_objects(path))]
    if suffix == ".parquet":
        return [_build_table_from_objects(path, _read_parquet_objects(path))]
    sheets = (
        _read_workbook_sheets(path)
        if suffix in WORKBOOK_SUFFIXES
        else {"": _read_delimited_rows(path, required_columns)}
    )
    tables = [_build_table_from_rows(path, sheet, rows, required_columns) for sheet, rows in sheets.items()]
    return [table for table in tables if table.columns]


def read_table_with_columns(path: Path, required_columns: Sequence[str]) -> Table:
    """Return the only table of `path` that has `required_columns`. Raise `MissingColumnsError` if none has them."""
    tables = read_tables(path, required_columns)
    matches = [table for table in tables if all(table.find_column(name) is not None for name in required_columns)]
    if not matches:
        actual_columns = "; ".join(", ".join(table.columns[:12]) for table in tables[:5]) or "an empty file"
        raise MissingColumnsError(
            f"{path}: needs a header with the columns {', '.join(required_columns)}. Found: {actual_columns[:400]}."
        )
    if len(matches) > 1:
        sheets = ", ".join(repr(table.sheet) for table in matches)
        raise InputError(f"{path}: the sheets {sheets} all have the columns {', '.join(required_columns)}. Keep one.")
    return validate_table(matches[0])


def validate_table(table: Table) -> Table:
    """Return `table`, or raise `InputError` if it has duplicate column names or a row longer than its header."""
    for name, count in Counter(map(normalize_text, table.columns)).items():
        if count > 1:
            raise InputError(f"{table.name}: {count} columns are named '{name}'.")
    for row_number, cells in table.rows:
        if any(cell.strip() for cell in cells[len(table.columns) :]):
            raise InputError(
                f"{table.name}, row {row_number}: more cells than the header has. Quote cells that hold the separator."
            )
    return table


def _build_table_from_rows(path: Path, sheet: str, rows: list[Row], required_columns: Sequence[str]) -> Table:
    rows = [row for row in rows if any(cell.strip() for cell in row[1])]
    if not rows:
        return Table(path, sheet, [], [])
    leading_rows = [cells for _, cells in rows[:HEADER_SEARCH_ROWS]]
    start = next((index for index, cells in enumerate(leading_rows) if _has_all_columns(cells, required_columns)), None)
    if start is None:
        filled_counts = [sum(bool(cell.strip()) for cell in cells) for cells in leading_rows]
        # Titles and notes fill fewer cells than the median row. The first cell of a header may be empty.
        median_count = sorted(filled_counts)[len(filled_counts) // 2]
        start = next(
            index
            for index, count in enumerate(filled_counts)
            if count >= max(min(median_count, 2), median_count * 0.66)
        )
        start += _is_group_header(leading_rows[start:])
    names = [" ".join(cell.split()) for cell in leading_rows[start]]
    while not names[-1]:
        names.pop()
    columns = [name or f"column {index + 1}" for index, name in enumerate(names)]
    table = Table(path, sheet, columns, [])
    table.rows = list(
        _skip_repeated_headers(table, list(map(normalize_text, names)), rows[start + 1 :], required_columns)
    )
    return table


def _skip_repeated_headers(
    table: Table, header: list[str], rows: list[Row], required_columns: Sequence[str]
) -> Iterator[Row]:
    """Yield the data rows. Concatenated files repeat `header`, possibly in another column order."""
    column_order, header_names = None, set(filter(None, header))
    name_pattern = re.compile("|".join(re.escape(name.split()[0]) for name in header_names), re.IGNORECASE)
    for row_number, cells in rows:
        cells = cells + [""] * (len(header) - len(cells))
        if name_pattern.search(line := "\t".join(cells)):  # a prefilter, faster than normalizing each row
            names = list(map(normalize_text, cells))
            if sorted(filter(None, names)) == sorted(filter(None, header)):
                is_same = names[: len(header)] == header or len(header_names) < len(header)
                column_order = None if is_same else [names.index(name) for name in header]
                continue
            fields = {normalize_text(piece).strip('"') for piece in re.split(f"[{_SEPARATORS}]", line)} - {""}
            if (
                required_columns
                and fields >= set(required_columns)
                and len(fields & header_names) >= max(2, len(fields) / 2)
            ):
                raise InputError(
                    f"{table.name}, row {row_number}: a second header, unlike the first. Split the file there."
                )
        yield (
            row_number,
            [*(cells[index] for index in column_order), *cells[len(column_order) :]] if column_order else cells,
        )


def _is_group_header(rows: list[list[str]]) -> bool:
    """Return whether `rows[0]` holds labels that span columns: it has gaps, and numbers start in `rows[2]`."""
    has_number = [any(_NUMBER.fullmatch(cell.strip()) for cell in cells) for cells in rows[:3]]
    return has_number == [False, False, True] and sum(map(bool, rows[0])) < sum(map(bool, rows[1]))


def _has_all_columns(cells: list[str], required_columns: Sequence[str]) -> bool:
    return bool(required_columns) and set(required_columns) <= set(map(normalize_text, cells))


def _read_unfenced_text(path: Path) -> str:
    """Read `path` without an enclosing Markdown code fence, which text copied from a chat often has."""
    return _FENCE.sub(r"\1", read_text(path))


def _read_delimited_rows(path: Path, required_columns: Sequence[str]) -> list[Row]:
    text = _remove_inner_boms(_read_unfenced_text(path))
    csv.field_size_limit(MAX_FILE_BYTES)

    def score_separator(separator: str) -> tuple[int, int, int]:
        reader = csv.reader(io.StringIO(text[: 1 << 20], newline=""), delimiter=separator)
        leading_rows = list(islice(reader, HEADER_SEARCH_ROWS))
        header_width = max(
            (len(cells) for cells in leading_rows if _has_all_columns(cells, required_columns)), default=0
        )
        width, count = (Counter(len(cells) for cells in leading_rows if len(cells) > 1).most_common(1) or [(0, 0)])[0]
        return header_width, count, width

    separator = max(_SEPARATORS, key=score_separator)
    header_width = score_separator(separator)[0]
    if header_width == 1:
        separator = "\t"  # a single column: its commas are text
    try:
        return (
            _parse_tab_separated(text)
            if separator == "\t"
            else list(_parse_delimited(text, separator, csv.QUOTE_MINIMAL))
        )
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _remove_inner_boms(text: str) -> str:
    """Remove the BOMs of concatenated files. One that precedes a header in mid-line becomes a line break."""
    header = re.split("[\r\n]", text[:10_000], maxsplit=1)[0]
    return re.sub("(?<=[\r\n])\ufeff", "", text).replace(f"\ufeff{header}", f"\n{header}") if header else text


def _parse_tab_separated(text: str) -> list[Row]:
    """Parse TSV with or without quoting: spreadsheets quote cells, and most other programs write literal quotes."""
    unquoted_rows = list(_parse_delimited(text, "\t", csv.QUOTE_NONE))
    try:
        quoted_rows = list(_parse_delimited(text, "\t", csv.QUOTE_MINIMAL)) if '"' in text else unquoted_rows
    except InputError:
        return unquoted_rows
    width = max((len(cells) for _, cells in quoted_rows[:HEADER_SEARCH_ROWS]), default=0)
    for row_number, cells in quoted_rows:
        if "\t" not in (content := "".join(cells)):
            continue
        # Two stray quotes can enclose what are whole rows without them.
        lines = [line for _, line in unquoted_rows[row_number - 1 : row_number + content.count("\n")] if line]
        if not all(line[0].strip() and max(2, width - 1) <= len(line) <= width for line in lines):
            continue
        if len(cells) < width or any(
            '"' in cell.strip('"').replace('""', "") for _, line in unquoted_rows for cell in line
        ):
            return unquoted_rows  # no program that quotes would write this
        last_line = row_number + content.count("\n")
        raise InputError(
            f"line {row_number}: a quote opens here and closes on line {last_line}, which would join "
            "whole rows into one cell. Remove the quotes, or save the file as .xlsx or .jsonl."
        )
    return quoted_rows


def _parse_delimited(text: str, separator: str, quoting: Any) -> Iterator[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    row_number = 1
    try:
        for cells in reader:
            yield row_number, cells
            row_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {row_number}: a quote is not closed or not doubled ({error}).") from None


def _read_workbook_sheets(path: Path) -> dict[str, list[Row]]:
    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
            sheets = {name: sheet(name).to_python(False) for name in workbook.sheet_names}
    except CalamineError as error:
        raise InputError(f"{path}: not a readable workbook ({error}).") from None
    return {
        name: [(row_number, [_format_cell(cell) for cell in cells]) for row_number, cells in enumerate(rows, 1)]
        for name, rows in sheets.items()
    }


def _format_cell(cell: Any) -> str:
    """Format a workbook's `cell` as it was typed. Excel stores 7 as 7.0, and a date as a datetime at midnight."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime) and cell.time() == time():
        return cell.date().isoformat()
    return str(cell)


class _FloatLiteral(str):
    """The source text of a JSON float, which keeps 1.10 distinct from 1.1."""


def _read_json_objects(path: Path) -> Iterable[tuple[int, Any]]:
    text = _read_unfenced_text(path)
    decoder = json.JSONDecoder(parse_float=_FloatLiteral)
    values, offset, line = [], 0, 1
    try:
        # One loop reads an array, JSON Lines, and objects printed over several lines.
        while (start := json.decoder.WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[attr-defined]
            line += text.count("\n", offset, start)
            value, offset = decoder.raw_decode(text, start)
            values.append((line, value))
            line += text.count("\n", start, offset)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: nested too deeply or too large to read ({error}).") from None
    if len(values) == 1:
        document = values[0][1]
        if isinstance(document, dict) and len(document) == 1:  # {"tasks": [...]}
            document = next(iter(document.values()))
        if isinstance(document, list):
            return enumerate(document, 1)
    return values


def _read_parquet_objects(path: Path) -> Iterable[tuple[int, Any]]:
    import pyarrow.parquet  # slow to import

    try:
        return enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file ({error}).") from None


def _build_table_from_objects(path: Path, objects: Iterable[tuple[int, Any]]) -> Table:
    numbered_objects = list(objects)
    names: dict[str, str] = {}
    for row_number, value in numbered_objects:
        if not isinstance(value, dict):
            raise InputError(f"{path}, row {row_number}: expected an object with named fields.")
        for key in value:
            names.setdefault(normalize_text(key), key.strip())
    rows = []
    for row_number, value in numbered_objects:
        cells = {normalize_text(key): _format_value(cell) for key, cell in value.items()}
        if len(cells) < len(value):
            raise InputError(f"{path}, row {row_number}: two fields differ only in letter case or spacing.")
        if any(cells.values()):
            rows.append((row_number, [cells.get(name, "") for name in names]))
    return Table(path, "", list(names.values()), rows)


def _format_value(value: Any) -> str:
    if isinstance(value, dict | list | bool):
        value = json.dumps(_restore_floats(value), ensure_ascii=False, default=str)
    return "" if value is None else replace_surrogates(str(value))


def _restore_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _restore_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_floats(item) for item in value]
    return float(value) if isinstance(value, _FloatLiteral) else value
