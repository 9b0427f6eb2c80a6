"""Pivot a long table, which has one row per measurement, to one column per series."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from dynamics.tables.sheet import check_size
from dynamics.tables.time_series import Table


def pivot_to_wide(table: Table, series_labels: np.ndarray, values: np.ndarray) -> Table:
    """Return `table` with a column of `values` for each distinct series label. Replicates stay in separate rows.

    `series_labels` and `values` have one element per row of `table`.
    """
    series_index, series_names = pd.factorize(series_labels)
    keys = pd.DataFrame({"run": table.run_index, "time": table.times, "series": series_index})
    keys["replicate"] = keys.groupby(["run", "time", "series"]).cumcount()
    wide_row_index = keys.groupby(["run", "time", "replicate"]).ngroup().to_numpy()
    _, first_row_indices = np.unique(wide_row_index, return_index=True)
    check_size(table.source, len(first_row_indices), len(series_names))
    wide_values = np.full((len(series_names), len(first_row_indices)), np.nan)
    wide_values[series_index, wide_row_index] = values

    # Another column, such as a dose, is usable only if it is equal in the rows that are merged.
    groups = pd.DataFrame(table.values, keys.index).groupby(wide_row_index)
    shared_values, errors = {}, dict(table.column_errors)
    for name in table.values:
        if groups[name].nunique().max() < 2:
            shared_values[name] = groups[name].first().to_numpy()
        else:
            errors[name] = (
                f"{table.source}: {name!r} differs between the series at one time. "
                "Choose a series with --where, or give each its own column."
            )
    return replace(
        table,
        names=(*series_names, *(name for name in table.names if name in shared_values)),
        numeric_names=(*series_names, *(name for name in table.numeric_names if name in shared_values)),
        values=shared_values | dict(zip(series_names, wide_values, strict=True)),
        column_errors={name: message for name, message in errors.items() if name not in set(series_names)},
        times=table.times[first_row_indices],
        run_index=table.run_index[first_row_indices],
        censored_values={},
    )
