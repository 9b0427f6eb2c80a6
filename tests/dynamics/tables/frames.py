"""DataFrames for the tests of the table reader."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

ROW_ORDERS = {
    "in blocks": lambda frame: frame,
    "newest first": lambda frame: frame[::-1],
    "by time": lambda frame: frame.sort_values("t", kind="stable"),
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0),
}
parametrize_row_order = pytest.mark.parametrize("order", ROW_ORDERS.values(), ids=ROW_ORDERS)

# In New York, 02:00 does not exist on 9 March 2025, and 01:00 to 02:00 occurs twice on 2 November.
SPRING = pd.date_range("2025-03-08 20:00", periods=13, freq="h", tz="America/New_York")
AUTUMN = pd.date_range("2025-11-01 20:00", periods=13, freq="h", tz="America/New_York")


def build_factorial_design(jitter=0.0, **factors):
    """Return 20 rows of a noisy decay for each combination of the levels of `factors`. `jitter` perturbs the times."""
    rng = np.random.default_rng(0)
    rows = [
        (*labels, t + jitter * rng.random(), 3**run_index * np.exp(-t / 30) + 0.01 * rng.normal())
        for run_index, labels in enumerate(product(*factors.values()))
        for t in range(20)
    ]
    return pd.DataFrame(rows, columns=[*factors, "t", "x"])


def format_dates(dates):
    return [date.isoformat() for date in dates]


def build_dated_frame(dates, **columns):
    return pd.DataFrame({"time": dates, "x": np.arange(len(dates), dtype=float), **columns})
