"""Read a text file or a workbook into a Sheet."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.files import decode_text, is_petab
from dynamics.tables.blocks import Blocks, find_blocks
from dynamics.tables.cells import fold_name, is_value, normalize_cell, parse_with_both_marks
from dynamics.tables.header import (
    COMMENT_PATTERN,
    Row,
    detect_separator,
    find_header,
    is_footer_row,
    is_transposed,
    join_rows,
    split_rows,
)
from dynamics.tables.options import ReadOptions
from dynamics.tables.sheet import MAX_COLUMNS, SAMPLE_LINE_COUNT, Sheet, build_sheet, check_size
from dynamics.tables.workbooks import WORKBOOK_SIGNATURES, read_workbook

MAX_BYTES = 250_000_000

# Before 3.1, which deprecates the option, pandas drops a number's digits after the 17th, leading zeros included.
_ROUND_TRIP_OPTIONS: dict[str, Any] = (
    {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}
)
_MAX_SAMPLE_CHARACTERS = 10_000_000  # the sampled lines exceed this only with far more than MAX_COLUMNS columns
_MAX_FOOTER_ROWS = 50
# Windows-1252 decodes a word in Cyrillic, Greek or an East Asian script as a sequence of accented letters and signs.
_MOJIBAKE_PATTERN = re.compile("[\xa1-\xff]{4}")


def read_file(path: Path, options: ReadOptions) -> Sheet:
    """Read a text table or a workbook, detected by its content. `book.xlsx#Trial 2` selects a workbook's sheet."""
    source, sheet_name = str(path), ""
    if is_petab(path):
        raise InputError(
            f"{path} is a PEtab problem, not a table. Only `ratelaw fit` takes one, with no model file. "
            f"For other jobs, write it as a table and a model file: ratelaw import {path} --out DIR"
        )
    try:
        if not path.exists() and (match := re.fullmatch(r"(.+?(?:\.\w+)|[^#]+)#(.+)", path.name)):
            path, sheet_name = path.with_name(match[1]), match[2]
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB. Downsample its rows.")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith(WORKBOOK_SIGNATURES):
        rows = read_workbook(str(path), content, sheet_name, options.min_values_per_row)
        return _parse_text(source, join_rows(rows), options, ",", is_workbook=True)
    if sheet_name:
        raise InputError(f"{path} is not a workbook, so it has no sheet {sheet_name!r}. Leave out '#{sheet_name}'.")
    check_size(source, max(content.count(b"\n"), content.count(b"\r")) - SAMPLE_LINE_COUNT, 0)
    if (text := decode_text(content)) is None:
        raise InputError(f"{path} is neither a workbook nor text in a known encoding. Save it as CSV UTF-8 or .xlsx.")
    return _parse_text(source, text.removesuffix("\x1a"), options)  # the end-of-file character of DOS


def _parse_text(source: str, text: str, options: ReadOptions, separator: str = "", is_workbook: bool = False) -> Sheet:
    """Parse the content of a file. An empty `separator` is detected."""
    body = COMMENT_PATTERN.sub("", text) if any(prefix in text for prefix in ("#", "//", "%")) else text
    sample_lines = _sample_lines(body)
    if sum(map(len, sample_lines)) > _MAX_SAMPLE_CHARACTERS:
        check_size(source, 0, MAX_COLUMNS + 1)
    try:
        separator = separator or detect_separator(sample_lines)
        sample_rows = split_rows(sample_lines, separator)
    except csv.Error as error:
        raise InputError(f"{source} is not a readable table: {error}.") from None
    if not options.columns and is_transposed(sample_rows):
        transposed_rows = zip_longest(*filter(any, split_rows(body.split("\n"), separator)), fillvalue="")
        sheet = _parse_text(source, join_rows(transposed_rows, separator), options, separator, is_workbook)
        return replace(sheet, steps=("transposed",))

    names, header = find_header(source, sample_rows, separator, text, options)
    if garbled_name := next(filter(_MOJIBAKE_PATTERN.search, names), None):
        raise InputError(
            f"{source}: the column name {garbled_name!r} is not in a known encoding. Save it as CSV UTF-8."
        )
    check_size(source, body.count("\n") - SAMPLE_LINE_COUNT, len(names))
    try:
        blocks = find_blocks(source, body, separator, sample_rows, header, options.min_values_per_row)
    except csv.Error as error:
        raise InputError(f"{source} is not a readable table: {error}.") from None

    body, data_start = blocks.text, header.stop
    data_rows = split_rows(_sample_lines(body), separator)[data_start:]
    column_count = max(len(names), *map(len, data_rows))
    check_size(source, body.count("\n") - SAMPLE_LINE_COUNT, column_count)
    decimal_mark, is_mark_certain = _detect_decimal_mark(data_rows, separator, is_workbook)
    read_cells = partial(_read_cells, source, body, separator, data_start, column_count, decimal=decimal_mark)
    read_cells_keeping_na = partial(read_cells, keep_default_na=False, na_values=[""])
    # pandas parses numbers ten times faster, but would read the 1.234 of a German file as a fraction.
    dtype = None if is_mark_certain else object
    # With --every, a row that holds only NA must be kept.
    cells = read_cells_keeping_na(dtype=dtype) if options.every else read_cells(dtype=dtype)
    if label_indices := _find_low_cardinality_columns(data_rows):
        raw_cells = read_cells_keeping_na(dtype=dict.fromkeys(label_indices, object))
        for column_index in label_indices:
            cells[column_index] = _restore_labels(cells[column_index], raw_cells[column_index])
    cells = _drop_footer(cells.dropna(how="all"))

    if separator == " ":
        _check_missing_cells(source, body, cells.index[cells[len(names) - 1].isna()], len(names))
    _check_extra_cells(source, cells, len(names))
    sheet = build_sheet(source, names, cells)
    sheet = replace(sheet, separator="" if is_workbook else separator, decimal_mark=decimal_mark)
    return _add_block_column(sheet, blocks) if blocks.labels else sheet


def _sample_lines(text: str) -> list[str]:
    return text.split("\n", SAMPLE_LINE_COUNT)[:SAMPLE_LINE_COUNT]


def _detect_decimal_mark(data_rows: list[Row], separator: str, is_workbook: bool) -> tuple[str, bool]:
    """Return the decimal mark of `data_rows`, and whether it is certain enough for pandas to parse numbers with it."""
    texts = np.array([normalize_cell(cell) for row in data_rows for cell in row[:50]], dtype=object)
    required_marks = parse_with_both_marks(texts).required_marks
    if not required_marks:
        return ".", separator != ";" and not is_workbook
    decimal_mark = "," if required_marks == {","} and separator != "," else "."
    return decimal_mark, required_marks == {decimal_mark}


def _find_low_cardinality_columns(data_rows: list[Row]) -> list[int]:
    """Return the indices of the columns that have at most half as many distinct cells as rows, as labels do."""
    columns = zip_longest(*filter(any, data_rows), fillvalue="")
    return [index for index, column in enumerate(columns) if 2 * len(set(column)) <= len(column)]


def _add_block_column(sheet: Sheet, blocks: Blocks) -> Sheet:
    """Return `sheet` with a last column that holds the title of each row's block."""
    name = "block"
    while name in map(fold_name, sheet.cells.columns):
        name += "'"
    block_indices = np.searchsorted(blocks.first_row_numbers, sheet.cells.index, "right") - 1
    labels = np.array(blocks.labels, object)[block_indices]
    return replace(sheet, cells=sheet.cells.assign(**{name: labels}), block_column=name)


def _read_cells(
    source: str, body: str, separator: str, data_start: int, column_count: int, **csv_options: Any
) -> pd.DataFrame:
    """Return the rows of `body` from the index `data_start` on, labelled by row number and column index."""
    try:
        cells = pd.read_csv(
            io.BytesIO(body.encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(column_count + 1),  # an extra column allows a trailing separator
            skiprows=data_start,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            **_ROUND_TRIP_OPTIONS,
            **csv_options,
        )
    except pd.errors.ParserError as error:
        if match := re.search(r"fields in line (\d+)", str(error)):
            raise _build_extra_cells_error(source, match[1]) from None
        raise InputError(f"{source} is not a readable table. Look for a quotation mark that is never closed.") from None
    return cells.set_axis(np.arange(len(cells)) + data_start + 1)


def _restore_labels(parsed: pd.Series, raw: pd.Series) -> pd.Series:
    """Return the `raw` text of a column if `parsed` lost labels, and otherwise `parsed`.

    pandas parses the labels 1.1 and 1.10 as one number, and a group called None or NA as missing.
    """
    if parsed.dtype.kind in "if":
        has_merged_labels = raw[parsed.notna()].nunique() > parsed.nunique()
        return raw.where(parsed.notna()) if has_merged_labels else parsed
    other_labels = parsed.dropna()
    has_na_group = (raw.notna() & parsed.isna()).sum() >= 3 and not other_labels.is_unique
    return raw if has_na_group and not is_value(normalize_cell(other_labels.iloc[0])) else parsed


def _check_missing_cells(source: str, body: str, row_numbers: pd.Index, column_count: int) -> None:
    """Raise InputError if one of these rows of a space-separated table has fewer than `column_count` cells.

    An empty cell is undetectable between spaces, and would shift the later cells into the wrong columns.
    """
    lines = body.split("\n") if len(row_numbers) else []
    for row_number in row_numbers:
        if len(lines[row_number - 1].split()) < column_count:
            raise InputError(
                f"{source}, row {row_number}: there are fewer cells than names. Write NA in each empty cell."
            )


def _check_extra_cells(source: str, cells: pd.DataFrame, name_count: int) -> None:
    """Raise InputError if a column after the first `name_count` holds a value."""
    for column_index in range(name_count, cells.shape[1]):
        for row_number, cell in cells[column_index].dropna().head(SAMPLE_LINE_COUNT).items():
            if is_value(normalize_cell(cell)):
                raise _build_extra_cells_error(source, row_number)


def _build_extra_cells_error(source: str, row_number: object) -> InputError:
    return InputError(
        f"{source}, row {row_number}: there are more cells than the header has names. "
        "Name every column, and separate cells with semicolons if numbers have decimal commas."
    )


def _drop_footer(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells` without the trailing rows that are notes or totals."""
    end, min_end = len(cells), max(len(cells) - _MAX_FOOTER_ROWS, 0)
    while end > min_end and is_footer_row([normalize_cell(cell) for cell in cells.iloc[end - 1]]):
        end -= 1
    return cells.iloc[:end]
