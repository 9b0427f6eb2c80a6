"""Named columns of unparsed cells, and the size limits of a table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dynamics.errors import InputError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 25_000_000
SAMPLE_LINE_COUNT = 300  # the leading lines that are searched for the header


@dataclass(frozen=True)
class Sheet:
    """Named columns of unparsed cells. The index of `cells` holds the 1-based row numbers of the source."""

    source: str  # the path or a description, for messages
    cells: pd.DataFrame
    row_number_columns: tuple[str, ...] = ()
    separator: str = ","  # empty for a workbook
    decimal_mark: str = "."  # of the columns that already have a numeric dtype
    index_times: pd.Series | None = None  # a DataFrame's index, which is the fallback for a time column
    steps: tuple[str, ...] = ()  # the transformations applied to the rows, described for the summary
    block_column: str | None = None  # the column that the reader added for the titles of stacked blocks

    def require_filled(self, name: str, is_missing: np.ndarray) -> None:
        """Raise InputError for the column `name` at the first row where `is_missing` is true."""
        if is_missing.any():
            raise InputError(
                f"{self.source}, row {self.cells.index[is_missing][0]}: the cell under {name!r} is blank. "
                "Fill it in, or delete the row."
            )


def check_size(source: str, row_count: int, column_count: int) -> None:
    """Raise InputError if the table exceeds MAX_ROWS, MAX_COLUMNS or MAX_CELLS."""
    if row_count > MAX_ROWS:
        raise InputError(f"{source} has more than the limit of {MAX_ROWS:,} rows. Downsample them.")
    if column_count > MAX_COLUMNS:
        raise InputError(f"{source} has more than the limit of {MAX_COLUMNS:,} columns. Keep those that you need.")
    if row_count * column_count > MAX_CELLS:
        raise InputError(f"{source} has more than the limit of {MAX_CELLS:,} cells. Leave out rows or columns.")


def build_sheet(source: str, header_names: Sequence[str], cells: pd.DataFrame) -> Sheet:
    """Assign `header_names` to the columns of `cells` by index. Drop the columns that are both unnamed and empty."""
    columns_by_name: dict[str, pd.Series] = {}
    row_number_columns = []
    for column_index, header_name in enumerate(header_names):
        column = cells.iloc[:, column_index]
        is_unnamed = re.fullmatch(r"|Unnamed: \d+", header_name)
        if is_unnamed and column.isna().all():
            continue
        name = f"column {column_index + 1}" if is_unnamed else header_name
        if name in columns_by_name:
            raise InputError(f"{source} has two columns named {name!r}. Rename one.")
        is_leading_index = not columns_by_name and (is_unnamed or name in ("rownames", "index", "#"))
        if (is_leading_index or name == "RECORD (RN)") and len(header_names) > 2 and _is_consecutive(column):
            row_number_columns.append(name)
        columns_by_name[name] = column
    return Sheet(source, pd.DataFrame(columns_by_name), tuple(row_number_columns))


def _is_consecutive(column: pd.Series) -> bool:
    return bool(pd.to_numeric(column, errors="coerce").diff().iloc[1:].eq(1).all())


def build_skipped_row_error(source: str, row_number: int) -> InputError:
    """Return the error for a row whose time --every cannot determine."""
    return InputError(
        f"{source}, row {row_number}: a row before it is empty or left out, so --every cannot tell its time. "
        "Write NA where nothing was measured, and delete other such rows."
    )


def validate_column_names(source: str, names: Sequence[str], column_count: int) -> list[str]:
    """Return the `names` of --columns as a list. Raise InputError unless there are `column_count` of them."""
    if len(names) != column_count:
        raise InputError(
            f"{source} has {column_count} columns, but --columns names {len(names)}. Give a name for each."
        )
    return list(names)
