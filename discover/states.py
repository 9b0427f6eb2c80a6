"""The columns that get an equation, checked before any time is spent on them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dynamics.errors import InputError
from dynamics.table import Table
from dynamics.tables.options import to_string_list


def select_states(table: Table, states: Sequence[str] | None, max_state_count: int, min_time_count: int) -> Table:
    """Return the table with just `states`, by default every column of numbers."""
    table = table.select(table.numeric_names if states is None else to_string_list(states))
    if not 1 <= len(table.names) <= max_state_count:
        raise InputError(f"{table.source} gives {len(table.names)} states. Choose from 1 to {max_state_count} columns.")
    time_indices = np.r_[True, (np.diff(table.times) != 0) | (np.diff(table.run_index) != 0)].cumsum()
    for name in table.names:
        filled = ~np.isnan(table.column(name))
        if len(np.unique(time_indices[filled])) - len(np.unique(table.run_index[filled])) < min_time_count - 1:
            raise InputError(
                f"{table.source} has too few rows with a value of {name!r}: finding its rate of change takes at least "
                f"{min_time_count} different times in a run. Add rows, or leave the column out."
            )
    return table
