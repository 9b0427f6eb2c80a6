"""The result of reading a table: numeric columns on a time axis, grouped into runs."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from dynamics.tables.columns import Columns, match_name
from dynamics.tables.dates import compute_elapsed_days
from dynamics.tables.zones import TimeZone

_RELATIVE_TIME_TOLERANCE = 8 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Table(Columns):
    """Measurements sorted by run, then by time. `names` excludes the time column and the run columns."""

    time_name: str
    times: np.ndarray  # (row_count,); for dates, the days since `origin`
    origin: pd.Timestamp | None  # in UTC if the dates have offsets; None if the times are not dates
    zone: TimeZone | None = field(default=None, kw_only=True)
    time_unit: str  # empty unless the reader chose the unit
    run_name: str | None  # the names of the run columns, joined by "/"
    run_index: np.ndarray  # (row_count,); indices into `run_names`
    run_names: tuple[str, ...]
    dropped_input_changes: Mapping[str, str] = field(default_factory=dict)  # see `find_dropped_input_changes`
    uninformative_items: frozenset[str] = frozenset()  # see `find_uninformative_items`

    def column(self, name: str) -> np.ndarray:
        if self.resolve(name) is None and match_name(self.source, name, [self.time_name]):
            raise InputError(f"{name!r} is the time of {self.source}, so it cannot be a measurement or an input too.")
        return super().column(name)

    @property
    def times_by_run(self) -> list[np.ndarray]:
        return np.split(self.times, np.flatnonzero(np.diff(self.run_index)) + 1)

    def parse_time(self, value: float | str | datetime.date) -> float:
        """Return a number or a date as a time on this axis. Within rounding error of a row's time, return that time."""
        if isinstance(value, numbers.Real):
            time = float(value)
            matches = self.times[np.isclose(self.times, time, rtol=_RELATIVE_TIME_TOLERANCE, atol=0)]
            return float(matches.max()) if len(matches) else time
        if self.origin is None:
            raise InputError(f"'{value}' is not a number, but the times of {self.source} are. Give one, unquoted.")
        return compute_elapsed_days(self.origin, value, self.zone)

    def select(self, names: Sequence[str], accepts_limits: bool = False) -> Table:
        """Return the table with only the columns `names`. Raise InputError if one is missing or not numeric.

        With `accepts_limits`, a cell such as <0.5 becomes its limit, and `get_censored_column` still identifies it.
        """
        get_values = self.get_values_or_limits if accepts_limits else self.column
        values = {self.resolve(name) or name: get_values(name) for name in names}
        censored = {name: column for name, column in self.censored_values.items() if name in values}
        return replace(
            self,
            names=tuple(values),
            numeric_names=tuple(values),
            values=values,
            column_errors={},
            censored_values=censored,
        )

    def take(self, rows: np.ndarray) -> Table:
        """Return the rows that the mask or index array `rows` selects, on the same time axis. Drop empty runs."""
        remaining_runs, run_index = np.unique(self.run_index[rows], return_inverse=True)
        return replace(
            self,
            values={name: column[rows] for name, column in self.values.items()},
            censored_values={name: column[rows] for name, column in self.censored_values.items()},
            times=self.times[rows],
            run_index=run_index,
            run_names=tuple(self.run_names[index] for index in remaining_runs),
        )
