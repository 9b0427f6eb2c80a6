"""Where rows are far denser than anything that happens between them, a solver sees the means of short groups.

Only long, evenly spaced tables with additive noise are averaged. The errors and curves.csv still cover every row.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dynamics.models.problem import Problem
from dynamics.observation.series import estimate_noise_sd
from dynamics.optimize.scaling import estimate_time_scale_in_samples

_TARGET_ROW_COUNT = 10_000  # about a second of fitting


def select_group_size(problem: Problem) -> int:
    """Return the most rows whose mean differs from the value at their mean time by far less than the fit's error."""
    table, series, runs = problem.table, problem.series, problem.runs
    size = min(len(table.times) // _TARGET_ROW_COUNT, min(run.rows.stop - run.rows.start for run in runs) // 200)
    if size < 2 or problem.model.form or any(len(run.breaks) > 2 for run in runs):
        return 1
    if not all(item.noise.is_additive_gaussian and not item.is_censored.any() for item in series):
        return 1
    if any(np.isnan(item.values).mean() > 0.1 for item in series):
        return 1  # the groups would differ too much in their noise
    for item in series:
        values = item.values[~np.isnan(item.values)]
        noise_sd = max(estimate_noise_sd(values), 1e-6 * float(values.std()))
        time_scale = estimate_time_scale_in_samples(values, noise_sd)
        # A mean over a fraction s of the time scale is biased by s²/24 of the standard deviation.
        max_bias = 0.1 * noise_sd / math.sqrt(time_scale) / (float(values.std()) or 1.0)
        size = min(size, int(time_scale * math.sqrt(24 * max_bias)))
    is_even = all(np.ptp(spacings := np.diff(table.times[run.rows])) < 3 * spacings.mean() for run in runs)
    return max(size, 1) if is_even else 1


def average_rows(problem: Problem, group_size: int) -> Problem:
    """Return the problem with one row for each complete group. Its table keeps only the times and the runs."""
    table = problem.table
    first_rows = [np.arange(run.rows.start, run.rows.stop - group_size + 1, group_size) for run in problem.runs]
    rows = np.concatenate(first_rows)[:, None] + np.arange(group_size)
    run_starts = np.cumsum([0, *map(len, first_rows)]).tolist()

    def compute_means(values: np.ndarray) -> np.ndarray:
        grouped = values[rows]
        counts = np.sum(~np.isnan(grouped), axis=1)
        return np.where(counts > 0.7 * group_size, np.nansum(grouped, axis=1) / np.maximum(counts, 1), np.nan)

    return Problem(
        problem.model,
        replace(table.select([]), times=compute_means(table.times), run_index=table.run_index[rows[:, 0]]),
        tuple(item.with_derived_values(compute_means(item.values)) for item in problem.series),
        tuple(replace(run, rows=slice(*run_starts[index : index + 2])) for index, run in enumerate(problem.runs)),
    )
