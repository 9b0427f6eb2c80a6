"""Load a sheet from a file or from memory, and parse it into named numeric columns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dynamics.errors import InputError, suggest_name
from dynamics.tables.cells import (
    CellError,
    NumberParses,
    fold_name,
    is_date,
    normalize_cell,
    parse_with_both_marks,
    resolve_numbers,
)
from dynamics.tables.files import read_file
from dynamics.tables.options import ReadOptions
from dynamics.tables.sheet import Sheet, build_sheet, check_size, validate_column_names


@dataclass(frozen=True, eq=False)
class Columns:
    """Columns by name. A column that does not parse as numbers raises InputError only when it is accessed."""

    source: str
    names: tuple[str, ...]
    numeric_names: tuple[str, ...]  # includes numeric columns with an invalid cell, so they are not dropped silently
    values: Mapping[str, np.ndarray]
    column_errors: Mapping[str, str]  # the error message for each column that is not in `values`
    steps: tuple[str, ...]  # how rows were selected or reshaped, described for the summary
    # For the columns whose only non-numeric cells are left-censored, as <0.5 is. The shape is (row_count, 2):
    # the value or the detection limit, and 1 if it is a limit.
    censored_values: Mapping[str, np.ndarray]

    def resolve(self, name: str) -> str | None:
        """Return the column name that `name` matches (see `match_name`), or None."""
        return match_name(self.source, name, [*self.values, *self.column_errors])

    def column(self, name: str) -> np.ndarray:
        """Return the values of the column `name`, with NaN where it is blank."""
        resolved_name = require_name(self.source, name, [*self.values, *self.column_errors])
        if resolved_name in self.column_errors:
            raise InputError(self.column_errors[resolved_name])
        return self.values[resolved_name]

    def get_censored_column(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Return (values, is_censored) if the column `name` has cells such as <0.5, and otherwise None."""
        column = self.censored_values.get(self.resolve(name) or name)
        return None if column is None else (column[:, 0], column[:, 1] == 1)

    def get_values_or_limits(self, name: str) -> np.ndarray:
        """Return the values of the column `name`, with the detection limit in each cell such as <0.5."""
        return (self.get_censored_column(name) or [self.column(name)])[0]


def match_name(source: str, name: str, names: Iterable[str]) -> str | None:
    """Return the element of `names` that equals `name`, or else matches it ignoring case, spacing and a unit.

    Return None if there is no match. Raise InputError, which names `source`, if there are several.
    """
    names = list(names)
    if name in names:
        return name
    folded_name = fold_name(name, keep_unit=True)
    matches = [candidate for candidate in names if fold_name(candidate, keep_unit=True) == folded_name]
    if not matches:
        matches = [candidate for candidate in names if fold_name(candidate) == folded_name]
    if len(matches) > 1:
        matches = [candidate for candidate in matches if candidate.startswith(name)] or matches
    if len(matches) > 1:
        raise InputError(f"{source}: {name!r} could be the column {' or '.join(map(repr, matches))}. Name it in full.")
    return matches[0] if matches else None


def require_name(source: str, name: str, names: Iterable[str]) -> str:
    """Return `match_name`, and raise InputError if there is no match."""
    names = list(names)
    match = match_name(source, name, names)
    if match is None:
        raise InputError(f"{source} has no column {name!r}.{suggest_name(name, names)}")
    return match


def load_sheet(data: Any, options: ReadOptions, source: str = "the table") -> Sheet:
    """Return a path, a DataFrame, a mapping or arrays as a Sheet. `source` names in-memory `data` in messages."""
    if isinstance(data, Sheet):
        return data
    if isinstance(data, str | os.PathLike):
        return read_file(Path(data), options)
    frame = data if isinstance(data, pd.DataFrame) else _build_frame(data)
    check_size(source, *frame.shape)
    if options.columns:
        frame = frame.set_axis(validate_column_names(source, options.columns, frame.shape[1]), axis=1)

    row_numbers = np.arange(len(frame)) + 1
    index = frame.index.to_timestamp() if isinstance(frame.index, pd.PeriodIndex) else frame.index
    has_named_index = any(name is not None and name not in frame.columns for name in index.names)
    has_time_index = frame.index.dtype.kind in "Mm" and index.name is None and "time" not in frame.columns
    index_times = None
    if has_named_index or has_time_index:
        frame = frame.rename_axis([name or "time" for name in frame.index.names]).reset_index()
    elif index.dtype.kind in "fM" or (len(index) and is_date(str(index[0]))):
        index_times = pd.Series(index, row_numbers)
    frame = frame.set_axis(row_numbers)
    if not options.every:
        frame = frame.dropna(how="all")
    sheet = build_sheet(source, [str(name).strip() for name in frame.columns], frame)
    return replace(sheet, index_times=index_times)


def _build_frame(data: Any) -> pd.DataFrame:
    """Convert a mapping of columns, a pair (times, values), or an array whose first column is the time."""
    try:
        if isinstance(data, Mapping):
            return pd.DataFrame(data)
        times, values = (data[:, 0], data[:, 1:]) if isinstance(data, np.ndarray) else data
        if not isinstance(values, Mapping | pd.DataFrame):
            values = {f"x{index + 1}": column for index, column in enumerate(np.atleast_2d(np.asanyarray(values).T))}
        # asanyarray preserves a masked array, whose masked values pandas converts to NaN.
        return pd.DataFrame({"t": np.asanyarray(times), **{name: np.asanyarray(values[name]) for name in values}})
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            "The data must be a path, a DataFrame, a list of either, or a pair (times, values) "
            f"with a row of values for each time ({error})."
        ) from None


def normalize_cells(cells: pd.Series) -> np.ndarray:
    """Return `normalize_cell` of each cell, as an object array."""
    codes, unique_cells = pd.factorize(cells)
    return np.array([*map(normalize_cell, unique_cells.tolist()), ""], dtype=object)[codes]  # NaN has the code -1


def format_cell_error(sheet: Sheet, name: str, error: CellError) -> str:
    """Return the message for `error` in the column `name`, with the source, the row number and the cell's text."""
    cell = str(sheet.cells[name].iloc[error.row_index]).strip()[:60]
    return f"{sheet.source}, row {sheet.cells.index[error.row_index]}, column {name!r}: {cell!r} {error}."


def parse_columns(sheet: Sheet) -> Columns:
    """Parse every column of `sheet` as numbers, and record an error message for each column that fails."""
    values, texts_by_name = {}, {}
    for name in sheet.cells.columns:
        cells = sheet.cells[name]
        if cells.dtype.kind in "biuf" and not np.isinf(numbers := cells.to_numpy(float, na_value=np.nan)).any():
            values[name] = numbers
        else:
            # A date column fails at its first cell, so the remaining cells need not be normalised.
            leading_texts = normalize_cells(cells.head(50))
            texts_by_name[name] = leading_texts if all(map(is_date, leading_texts)) else normalize_cells(cells)

    parses_by_name = {name: parse_with_both_marks(texts) for name, texts in texts_by_name.items()}
    file_marks = {mark for parses in parses_by_name.values() for mark in parses.required_marks}
    if any((numbers % 1 > 0).any() for numbers in values.values()):
        file_marks.add(sheet.decimal_mark)
    if not file_marks:
        file_marks = {mark for parses in parses_by_name.values() for mark in parses.continuous_marks}

    errors, censored_values, partly_numeric_names = {}, {}, set()
    for name, parses in parses_by_name.items():
        texts = texts_by_name[name]
        try:
            values[name] = resolve_numbers(texts, parses, file_marks, sheet.separator)
        except CellError as error:
            errors[name] = format_cell_error(sheet, name, error)
            if (censored_column := _parse_censored_column(texts, file_marks, sheet.separator)) is not None:
                censored_values[name] = censored_column
            if _is_partly_numeric(texts, parses):
                partly_numeric_names.add(name)

    names = tuple(name for name in sheet.cells.columns if name not in sheet.row_number_columns)
    numeric_names = tuple(
        name for name in names if name in partly_numeric_names or (name in values and np.isfinite(values[name]).any())
    )
    return Columns(sheet.source, names, numeric_names, values, errors, sheet.steps, censored_values)


def _parse_censored_column(texts: np.ndarray, file_marks: set[str], separator: str) -> np.ndarray | None:
    """Return an entry of `Columns.censored_values`, or None if no cell is left-censored or some cell is invalid."""
    is_censored = np.isin(texts.astype("U1"), ["<", "≤"])
    if not is_censored.any():
        return None
    number_texts = np.array([text.lstrip("<≤= ") or text for text in texts], dtype=object)
    try:
        values = resolve_numbers(number_texts, parse_with_both_marks(number_texts), file_marks, separator)
    except CellError:
        return None
    return np.column_stack([values, is_censored])


def _is_partly_numeric(texts: np.ndarray, parses: NumberParses) -> bool:
    """Return whether a column that failed to parse holds measurements, as opposed to labels or notes."""
    sample = pd.Series(texts[texts != ""][:1000])
    is_number_like = sample.str.fullmatch(r"[<>~$€£]? ?-?[\d.,]+(?:[eE][-+]?\d+)? ?[^\d:]*")
    return bool(is_number_like.mean() > 0.3 or np.isfinite(parses.merged).sum() > 2)
