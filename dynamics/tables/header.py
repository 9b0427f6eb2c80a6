"""Detect the separator, the orientation and the header of a text table from its leading lines."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from dynamics.errors import InputError
from dynamics.tables.cells import CLOCK_TIME_PATTERN, is_date, is_value, normalize_cell
from dynamics.tables.options import ReadOptions
from dynamics.tables.sheet import MAX_COLUMNS, build_skipped_row_error, validate_column_names

Row = list[str]

COMMENT_PATTERN = re.compile(r'^[ \t]*"?(?:#(?![A-Z/0]+[!?]|N/A|\d+[,;\t])|//|%).*$', re.MULTILINE)
_SEPARATORS = "\t;|, "  # in ascending order of frequency within cells
_PERIOD_PATTERN = re.compile("(second|minute|hour|day|week|month|year)s?", re.IGNORECASE)
_TIME_UNIT_PATTERN = re.compile(
    rf"{_PERIOD_PATTERN.pattern}|[mµunt]?s|secs?|mins?|h|hrs?|std|d|utc|a\.u\.|[ymdhs]{{2}}[-/.: ymdhs]+", re.IGNORECASE
)
_TIME_NAME_PATTERN = re.compile(r"\b(t|time|timestamp|date|age|elapsed|zeit|temps|tempo|tiempo)\b", re.IGNORECASE)
_UNIT_PATTERN = re.compile(
    r"[(\[].*|[^(\[]*[/°%].*|(?i:deg(ree)?s?[ _]?[cfk]?|volts?|ppm|rpm|[mµunk]?mol)"
    r"|[mµunckh]?(?:[mgMLlVAWN]|Pa|Hz|bar)|RN"
)
# How a data logger aggregated each column over its sampling interval.
_AGGREGATION_PATTERN = re.compile(r"avg|smp|min|max|tot|std|wvc|mean|average|sample|total|sum|inst", re.IGNORECASE)
_SUMMARY_LABEL_PATTERN = re.compile(r"(grand )?totals?|sum|mean|average|median|sd|std|stdev|min|max", re.IGNORECASE)


def split_rows(lines: list[str], separator: str) -> list[Row]:
    """Parse `lines` as CSV, and collapse the whitespace in each cell."""
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    rows = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    return [[" ".join(cell.split()) for cell in row] for row in rows]


def join_rows(rows: Iterable[Iterable[str]], separator: str = ",") -> str:
    """Serialise `rows` as CSV."""
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


def trim_row(row: Row) -> Row:
    """Return `row` without its trailing empty cells."""
    return row[: max((index + 1 for index, cell in enumerate(row) if cell), default=0)]


def count_values(row: Row) -> int:
    """Return the count of cells that are numbers, dates or clock times."""
    return sum(is_value(normalize_cell(cell)) for cell in row[:MAX_COLUMNS])


def is_footer_row(row: Row) -> bool:
    """Return whether `row`, which is below the data, is a note or a summary statistic."""
    label = next(filter(None, map(normalize_cell, row)), "")
    is_note = not label[:1].isdigit() and (not count_values(row) or label.endswith(":"))
    return is_note or _SUMMARY_LABEL_PATTERN.fullmatch(label) is not None


def detect_separator(lines: list[str]) -> str:
    """Return the first of _SEPARATORS that splits over half as many `lines` into values as the best one does.

    csv.Sniffer and CleverCSV misidentify the decimal comma as the separator when the table has a title.
    """
    line_counts = {
        separator: sum(len(row) > 1 and count_values(row[:20]) > 0 for row in split_rows(lines, separator))
        for separator in _SEPARATORS
        if any(separator in line for line in lines)
    }
    return next((separator for separator, count in line_counts.items() if 2 * count > max(line_counts.values())), ",")


def is_transposed(rows: list[Row]) -> bool:
    """Return whether each row is a name followed by values, so that time increases along the rows."""

    def is_series(row: Row) -> bool:
        if is_value(row[0]):
            return False
        filled_count = sum(bool(normalize_cell(cell)) for cell in row[1:MAX_COLUMNS])
        return filled_count > 2 and count_values(row) == filled_count

    rows = [row for row in rows if len(row) > 1 and any(row[1:])]
    return 1 < len(rows) < len(rows[0]) and all(map(is_series, rows))


@dataclass(frozen=True)
class _ValueColumns:
    """The columns that hold values in the data rows. A header has words in them."""

    indices: frozenset[int]

    @classmethod
    def from_rows(cls, data_rows: list[Row]) -> _ValueColumns:
        """Select the columns that have more values than words in `data_rows`."""
        votes: Counter[int] = Counter()
        for row in data_rows:
            for column_index, text in enumerate(map(normalize_cell, row)):
                if text:
                    votes[column_index] += 1 if is_value(text) else -1
        return cls(frozenset(column_index for column_index, vote in votes.items() if vote > 0))

    def select_cells(self, row: Row) -> Row:
        """Return the non-empty cells of `row` in these columns."""
        return [cell for column_index, cell in enumerate(row) if cell and column_index in self.indices]

    def count_words(self, row: Row) -> int:
        """Return the count of non-values in these columns. NA counts only beside other words, but Na is sodium."""
        words = [cell for cell in self.select_cells(row) if not is_value(normalize_cell(cell))]
        return len(words) if any(normalize_cell(word) or word == "Na" for word in words) else 0


def find_header(source: str, rows: list[Row], separator: str, text: str, options: ReadOptions) -> tuple[Row, slice]:
    """Return the column names, and the slice of `rows` that holds names and units. The data start at its stop.

    `rows` are the leading rows of the file, with its comments blanked. `text` is the whole file, with its comments.
    """
    data_indices = [index for index, row in enumerate(rows) if count_values(row[:50]) >= options.min_values_per_row]
    if not data_indices:
        raise InputError(
            f"{source} has no rows of numbers. It needs a header, then a time and a value in each row. "
            "If it has no times, give the step between rows with --every."
        )
    value_columns = _ValueColumns.from_rows([rows[index] for index in data_indices[len(data_indices) // 2 :][:30]])
    data_start = _find_data_start(rows, data_indices, value_columns, options)
    # In a tie the later row is the header, since titles precede the names.
    word_count, header_index = max(
        ((value_columns.count_words(row), index) for index, row in enumerate(rows[:data_start])), default=(0, 0)
    )

    if options.columns:
        column_count = max(len(trim_row(rows[index])) for index in data_indices if index >= data_start)
        names = validate_column_names(source, options.columns, column_count)
        data_start = _find_first_invalid_data_row(rows, data_start, value_columns, options)
        return names, slice(min(header_index, data_start) if word_count else data_start, data_start)

    first_data_row = rows[data_start]
    # Only the first column may be unnamed.
    if not word_count or len(trim_row(rows[header_index])) < min(options.min_values_per_row, len(first_data_row)):
        names = _parse_commented_header(source, text, data_start, separator, len(first_data_row))
        return names, slice(data_start, data_start)

    header_index = _find_names_above_metadata(rows, header_index, value_columns)
    names = rows[header_index]
    metadata_rows = list(takewhile(lambda row: _is_metadata_row(row, names), rows[header_index + 1 : data_start]))
    if options.every and any(not any(row) and max(len(row), 1) >= len(names) for row in metadata_rows):
        raise build_skipped_row_error(source, data_start + 1)
    names = trim_row(_append_units(names, metadata_rows, separator))
    # After the last name, a number may be the decimals of 1,5, but a date can only be an unnamed time column.
    if len(first_data_row) > len(names) and _is_date_or_clock_time(first_data_row[len(names)]):
        names.append("")
    return names, slice(header_index, header_index + 1 + len(metadata_rows))


def _find_data_start(
    rows: list[Row], data_indices: list[int], value_columns: _ValueColumns, options: ReadOptions
) -> int:
    """Return the index of the first row that has values and no words."""
    data_start = next((index for index in data_indices if not value_columns.count_words(rows[index])), data_indices[-1])
    if options.every:  # times come from row indices, so a preceding row that holds only NA is data
        for index in reversed(range(data_start)):
            if value_columns.count_words(rows[index]):
                break
            if value_columns.select_cells(rows[index]):
                data_start = index
    return data_start


def _find_first_invalid_data_row(
    rows: list[Row], data_start: int, value_columns: _ValueColumns, options: ReadOptions
) -> int:
    """Return the index of the first data row with an invalid cell above `data_start`, or else `data_start`.

    A row with numbers and a word is such a row, unless the word is in the time column.
    """
    for index, row in enumerate(rows[:data_start]):
        has_word_as_time = not options.every and "".join(value_columns.select_cells(row))[:1].isalpha()
        if count_values(row) and len(row) >= len(rows[data_start]) and not has_word_as_time:
            return index
    return data_start


def _find_names_above_metadata(rows: list[Row], header_index: int, value_columns: _ValueColumns) -> int:
    """Return the index of the row of names, given `header_index`, the row with the most words.

    A data logger writes rows of units and aggregations under the names, and these may have as many words.
    """
    min_word_count = max(value_columns.count_words(rows[header_index]) - 1, 1)
    for index in reversed(range(max(header_index - 3, 0), header_index)):
        candidate = rows[index]
        if any(map(_is_date_or_clock_time, candidate)):  # a title such as `Date, 2020-03-01`
            break
        if (
            sum(map(bool, candidate)) >= sum(map(bool, rows[header_index][1:]))
            and all(_is_metadata_row(row, candidate) for row in rows[index + 1 : header_index + 1])
            and value_columns.count_words(candidate) >= min_word_count
            and any(candidate[1:])
        ):
            header_index = index
    return header_index


def _append_units(names: Row, metadata_rows: list[Row], separator: str) -> Row:
    """Return the names in the form `name (unit)`, wherever the header states a unit."""
    for row in metadata_rows:
        if any(row) and not all(map(_AGGREGATION_PATTERN.fullmatch, filter(None, row[1:]))):
            units = (normalize_cell(re.sub(r"^[(\[]([^()]*)[)\]]$", r"\1", cell)) for cell in row)
            pairs = zip_longest(names, units, fillvalue="")
            return [f"{name} ({unit})" if name and unit else name for name, unit in pairs]
    if separator == " ":  # a unit in brackets was split from its name
        tokens = re.findall(r'"[^"]*"|\S+(?: [(\[][^)\]]*[)\]])?', join_rows([names], " ").strip())
        return [token.strip('"') for token in tokens]
    return names


def _is_date_or_clock_time(cell: str) -> bool:
    return is_date(cell) or CLOCK_TIME_PATTERN.fullmatch(cell) is not None


def _parse_commented_header(source: str, text: str, data_start: int, separator: str, column_count: int) -> Row:
    """Return the names in the comment line directly above the data, where NumPy and gnuplot write them."""
    preceding_lines = [line for line in text.split("\n", data_start)[:data_start] if line.strip()]
    names = []
    if preceding_lines and COMMENT_PATTERN.match(preceding_lines[-1]):
        names = split_rows([preceding_lines[-1].lstrip("#%/ ")], separator)[0]
    if len(names) != column_count or not all(names):
        raise InputError(
            f"{source} has no header above row {data_start + 1}. Add one, or name each column: --columns t,x,y"
        )
    return names


def _is_metadata_row(row: Row, names: Row) -> bool:
    """Return whether `row` is empty, or holds the units or aggregations of the columns `names`.

    The row that names the time is the header. If neither does, `row` is the header, unless most of its cells are
    units, duplicates or aggregations.
    """
    filled_cells = [cell for cell in row if normalize_cell(cell)]
    if count_values(row) > len(filled_cells) // 2 or any(map(_TIME_NAME_PATTERN.match, filled_cells)):
        return False
    for name, unit in zip(names, row, strict=False):
        is_same_period = _PERIOD_PATTERN.fullmatch(name) and name[0].lower() == unit[:1].lower()  # not Month over day
        if _TIME_UNIT_PATTERN.fullmatch(unit) and (_TIME_NAME_PATTERN.search(name) or is_same_period):
            return True
        if name and _PERIOD_PATTERN.fullmatch(unit) and not any(map(_TIME_NAME_PATTERN.search, names)):
            return False
    # A single letter such as N or V may be a name or a unit.
    unambiguous_cells = [cell for cell in filled_cells if len(cell) > 1 or not _UNIT_PATTERN.fullmatch(cell)]
    unit_count = sum(bool(_UNIT_PATTERN.fullmatch(cell)) or filled_cells.count(cell) > 1 for cell in unambiguous_cells)
    aggregation_count = sum(bool(_AGGREGATION_PATTERN.fullmatch(cell)) for cell in filled_cells)
    return 2 * unit_count >= len(unambiguous_cells) or 2 * aggregation_count > len(filled_cells)
