"""Detect tables that are stacked in one file, each under a title or a repeat of the header."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, takewhile

from dynamics.errors import InputError
from dynamics.tables.cells import is_value, normalize_cell
from dynamics.tables.header import Row, count_values, is_footer_row, join_rows, split_rows, trim_row


@dataclass(frozen=True)
class Blocks:
    text: str  # the later titles and headers are replaced by empty lines, so that row numbers are unchanged
    first_row_numbers: tuple[int, ...] = ()  # one for each block
    labels: tuple[str, ...] = ()  # empty unless the titles distinguish the blocks


def find_blocks(
    source: str, text: str, separator: str, sample_rows: list[Row], header: slice, min_values_per_row: int
) -> Blocks:
    """Remove the titles and repeated headers between rows of data, and label each block by its title.

    `sample_rows` are the leading rows of `text`, and `header` selects the names and units among them. A data row has
    at least `min_values_per_row` numbers or dates.
    """
    header_rows = [trim_row(row) for row in sample_rows[header] if any(row)]
    if not _has_block_candidates(text, separator, header_rows, header.stop):
        return Blocks(text)
    rows = [trim_row(row) for row in split_rows(text.split("\n"), separator)]
    first_data_row = next((row for row in rows[header.stop :] if count_values(row) >= min_values_per_row), [])
    value_index = next((index for index, cell in enumerate(first_data_row) if is_value(normalize_cell(cell))), 0)

    def is_data_row(index: int) -> bool:
        row = rows[index]
        has_value = value_index < len(row) and is_value(normalize_cell(row[value_index]))
        return has_value and sum(map(bool, row)) >= min_values_per_row and row not in header_rows

    titles = [[rows[index] for index in _find_last_paragraph(rows, list(range(header.start)))]]
    first_row_numbers = [1]
    groups = [(is_data, list(indices)) for is_data, indices in groupby(range(header.stop, len(rows)), is_data_row)]
    for is_data, indices in groups[:-1]:  # the last group is data or the footer
        if is_data:
            continue
        header_indices = [index for index in indices if _is_header_repeat(source, rows[index], index, header_rows)]
        preceding_indices = [index for index in indices if not header_indices or index < header_indices[0]]
        is_first_block = indices[0] == header.stop and not header_indices
        max_title_lines = 1 if is_first_block else len(titles[0])
        title_indices = _find_last_paragraph(rows, preceding_indices)[-max_title_lines:] if max_title_lines else []
        if header_indices:
            title_indices = [index for index in title_indices if _is_like_title(rows[index], titles[0])]
        elif min_values_per_row > 1:  # text in any other column may be a label or a note, which later stages handle
            title_indices = [index for index in title_indices if _is_single_text(rows[index], value_index)]
        else:
            title_indices = []
        removed_indices = [*header_indices, *title_indices]
        if title_indices:
            if is_first_block:
                titles, first_row_numbers = [], []
            else:
                removed_indices += [index for index in preceding_indices if is_footer_row(rows[index])]
            titles.append([rows[index] for index in title_indices])
            first_row_numbers.append(indices[-1] + 1)
        for index in removed_indices:
            rows[index] = []
    return Blocks(join_rows(rows, separator), tuple(first_row_numbers), _choose_labels(titles))


def _has_block_candidates(text: str, separator: str, header_rows: list[Row], header_end: int) -> bool:
    """Return whether a later line is one cell or starts like the header. This avoids a second parse of most files."""
    body = text.split("\n", header_end)[-1]
    padding = f'[ \t"{re.escape(separator)}]'
    delimiters = r"\s" if separator == " " else re.escape(separator) + r"\n"
    patterns = [f'[^{delimiters}" \t][^{delimiters}]*+{padding}*+$']
    patterns += [re.escape(next(filter(None, row))) for row in header_rows[:1]]
    return re.search(f"^{padding}*+(?:{'|'.join(patterns)})", body, re.MULTILINE | re.IGNORECASE) is not None


def _find_last_paragraph(rows: list[Row], indices: list[int]) -> list[int]:
    """Return the last consecutive non-empty rows among `indices`."""
    last_position = max((position for position, index in enumerate(indices) if rows[index]), default=-1)
    return list(takewhile(lambda index: rows[index], reversed(indices[: last_position + 1])))[::-1]


def _is_header_repeat(source: str, row: Row, index: int, header_rows: list[Row]) -> bool:
    """Return whether `row` repeats a row of the header. Raise InputError if it is a header with other columns."""
    folded_row = [cell.casefold() for cell in row]
    expected = [[cell.casefold() for cell in header_row] for header_row in header_rows]
    if folded_row in expected:
        return True
    if not expected or sum(map(bool, row)) < 2 or count_values(row):
        return False
    has_header_shape = folded_row[0] in expected[0] or len(folded_row) == len(expected[0])
    if has_header_shape and 2 * len(set(filter(None, folded_row)) & set(expected[0])) >= len(folded_row):
        raise InputError(
            f"{source}, row {index + 1}: this header differs from the first, which has {', '.join(header_rows[0])}. "
            "Give every block the same columns in the same order, or save each block as a file of its own."
        )
    return False


def _is_single_text(row: Row, column_index: int) -> bool:
    """Return whether the only filled cell of `row` is text at `column_index`."""
    return (
        len(row) == column_index + 1 and not any(row[:-1]) and bool(normalize_cell(row[-1])) and not count_values(row)
    )


def _is_like_title(row: Row, first_title: list[Row]) -> bool:
    """Return whether `row` can be a title. With more values than `first_title`, it may be an invalid data row."""
    is_text = not is_value(normalize_cell(next(filter(None, row)))) and count_values(row) < 2
    return is_text or count_values(row) <= max(map(count_values, first_title))


def _choose_labels(titles: list[list[Row]]) -> tuple[str, ...]:
    """Return a distinct label for each block, from the line of their titles that has the most distinct values."""
    line_count = min(map(len, titles))
    lines = [[" ".join(filter(None, title[index])) for title in titles] for index in range(-line_count, 0)]
    best_line = max(lines, key=lambda line: len(set(line)), default=[])
    if len(set(best_line)) < 2:  # a title that every block repeats is a page heading
        return ()
    label_counts: Counter[str] = Counter()
    labels = []
    for label in best_line:
        label_counts[label] += 1
        labels.append(label if label_counts[label] == 1 else f"{label} ({label_counts[label]})")
    return tuple(labels)
