"""An equation class laid against its table: the ends of its space, its first grid, and a subsample to search on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME
from dynamics.forms.scales import (
    build_space_time_grid,
    compute_median_span,
    estimate_time_and_length_scales,
    get_positions,
)
from dynamics.models.forms import MIN_PROFILE_POINT_COUNT, EquationClass, Space
from dynamics.models.problem import Problem

_MIN_STEP_COUNT = 32
_MIN_CELL_COUNT = 48
_TIMES_PER_TIME_SCALE = 5  # that a subsample keeps
_POSITIONS_PER_LENGTH_SCALE = 10
_SUBSAMPLE_TIME_COUNTS = {False: (100, 600), True: (20, 60)}  # the range for a run, without and with space
_NUDGING_GAIN = 2.0  # over the time scale


def get_equation_class(problem: Problem) -> EquationClass:
    assert problem.model.form is not None
    return problem.model.form


def replace_equation_class(problem: Problem, **changes: Any) -> Problem:
    return replace(problem, model=replace(problem.model, form=replace(get_equation_class(problem), **changes)))


def with_nudging(problem: Problem) -> Problem:
    """A filter corrects its own states, and a fractional memory has no one state to correct."""
    equation_class = get_equation_class(problem)
    if equation_class.forcing or equation_class.orders:
        return problem
    return replace_equation_class(problem, pull=_NUDGING_GAIN / estimate_time_and_length_scales(problem)[0])


def with_spatial_bounds(problem: Problem) -> Problem:
    """Return the problem with both ends of its space, if it has one, after checking it against the table."""
    if (space := get_equation_class(problem).space) is None:
        return problem
    positions = get_positions(problem)
    low = float(positions.min()) if space.low is None else space.low
    high = float(positions.max()) if space.high is None else space.high
    if not low <= positions.min() <= positions.max() <= high or low == high:
        raise InputError(
            f"{problem.model.source}: '{space.column}' runs from {positions.min():g} to {positions.max():g}. "
            "Give a min and a max under [space] that hold all positions."
        )
    _check_spatial_table(problem, space, positions)
    if space.is_periodic and (space.low is None or space.high is None) and not _has_repeated_end(problem):
        spacing = float(np.median(np.diff(np.unique(positions))))
        low, high = (low, high + spacing) if space.high is None else (low - spacing, high)
    return replace_equation_class(problem, space=replace(space, low=low, high=high))


def _check_spatial_table(problem: Problem, space: Space, positions: np.ndarray) -> None:
    model, table = problem.model, problem.table
    if any(series.label == table.resolve(space.column) for series in problem.series):
        raise InputError(f"{model.source}: '{space.column}' is measured. Under [space], name the column of positions.")
    is_new_profile = (np.diff(table.times) != 0) | (np.diff(table.run_index) != 0)
    if (np.diff(positions)[~is_new_profile] < 0).any():
        raise InputError(f"{table.source} was read without its positions. Give the file or the DataFrame itself.")
    profile_index = np.r_[0, is_new_profile.cumsum()]
    for column in (signal.column for signal in model.inputs.values()):
        is_filled = np.isfinite(values := table.column(column))
        if (np.diff(values[is_filled]) != 0)[np.diff(profile_index[is_filled]) == 0].any():
            raise InputError(f"The input '{column}' varies with the position. Write it as a formula of {space.name}.")
    measured = {series.formula: series.values for series in problem.series}
    for state in (state for state in model.states if state not in model.initial):
        values = measured.get(sp.Symbol(state), np.full(len(positions), np.nan))
        for run in problem.runs:
            if np.isfinite(values[run.rows][table.times[run.rows] == run.start]).sum() < MIN_PROFILE_POINT_COUNT:
                raise InputError(
                    f"{model.source}: '{model.get_user_name(state)}' is not measured at {MIN_PROFILE_POINT_COUNT} "
                    f"positions at the start of run '{run.name}'. Give its start under [initial], as a formula of "
                    f"{space.name}."
                )


def _has_repeated_end(problem: Problem) -> bool:
    """Return whether the last position of a periodic space is the first again, and not one spacing short of it."""
    frames = (build_space_time_grid(problem, run.rows, item.values) for run in problem.runs for item in problem.series)
    fields = [frame.to_numpy() for frame in frames if frame is not None and frame.shape[1] >= MIN_PROFILE_POINT_COUNT]
    cross = sum(float((field[:, 0] - field[:, -1]) @ (field[:, 1] - field[:, -2])) for field in fields)
    at_ends, next_to_ends = (
        sum(float(np.sum((field[:, index] - field[:, -1 - index]) ** 2)) for field in fields) for index in (0, 1)
    )
    return 6 * cross <= next_to_ends - 2 * at_ends  # this fails with a spacing, or with only noise at the ends


def with_initial_grid(problem: Problem, is_coarse: bool = False) -> Problem:
    """Return the problem on a grid as fine as the table's, and as its dynamics. A coarse one is not extrapolated."""
    space, span = get_equation_class(problem).space, compute_median_span(problem)
    time_scale, length_scale = estimate_time_and_length_scales(problem)
    row_counts = [np.unique(problem.table.times[run.rows], return_counts=True)[1] for run in problem.runs]
    min_row_count = MIN_PROFILE_POINT_COUNT if space else 1
    interval_count = max(np.median([np.sum(counts >= min_row_count) for counts in row_counts]) - 1, 1)
    step = min(span / max(interval_count, _MIN_STEP_COUNT), max(time_scale / 4, span / (8 * interval_count)))
    if space:
        resolved_count = np.ptp(space.ends) / length_scale * _POSITIONS_PER_LENGTH_SCALE
        cell_count = min(resolved_count, len(np.unique(get_positions(problem))))
        space = replace(space, cells=max(int(cell_count), _MIN_CELL_COUNT))
    return replace_equation_class(problem, step=float(step), space=space, halvings=int(bool(space) and not is_coarse))


def subsample_problem(problem: Problem) -> Problem:
    """Return few enough rows for many starts: thinned where dense, and truncated if the model is autonomous."""
    equation_class, table, positions = get_equation_class(problem), problem.table, get_positions(problem)
    time_scale, length_scale = estimate_time_and_length_scales(problem)
    min_count, max_count = _SUBSAMPLE_TIME_COUNTS[bool(equation_class.space)]
    model = problem.model
    needs_all_times = model.inputs or model.doses or equation_class.orders or sp.Tuple(*model.slopes).has(TIME)
    is_kept = np.ones(len(positions), bool)
    for run in problem.runs if not model.counters else ():  # a count covers the interval since the previous row
        times, time_index = np.unique(table.times[run.rows], return_inverse=True)
        points, point_index = np.unique(positions[run.rows], return_inverse=True)
        if len(times) * len(points) > 3 * len(time_index):  # scattered points
            is_kept[run.rows] = np.arange(len(time_index)) % (1 + len(time_index) // 2000) == 0
            continue
        time_fraction = min(time_scale / _TIMES_PER_TIME_SCALE / (np.ptp(times) or 1.0), 1 / min_count)
        length_fraction = min(length_scale / _POSITIONS_PER_LENGTH_SCALE / (np.ptp(points) or 1.0), 1 / _MIN_CELL_COUNT)
        time_stride, point_stride = max(int(time_fraction * len(times)), 1), max(int(length_fraction * len(points)), 1)
        end_index = np.inf if needs_all_times else max_count * time_stride
        is_point_kept = (point_index % point_stride == 0) | (point_index == len(points) - 1)
        is_kept[run.rows] = (time_index % time_stride == 0) & (time_index < end_index) & is_point_kept
    if is_kept.all() or not all(np.isfinite(item.values[is_kept]).sum() >= min_count for item in problem.series):
        return with_initial_grid(problem, is_coarse=True)
    run_starts = np.searchsorted(table.run_index[is_kept], np.arange(len(problem.runs) + 1))
    table = table.take(is_kept)
    series = tuple(
        replace(
            item,
            values=item.values[is_kept],
            is_censored=item.is_censored[is_kept],
            sds=None if item.sds is None else item.sds[is_kept],
        )
        for item in problem.series
    )
    runs = tuple(
        replace(run, rows=slice(first, end), end=float(table.times[end - 1]))
        for run, first, end in zip(problem.runs, run_starts, run_starts[1:], strict=False)
    )
    return with_initial_grid(Problem(model, table, series, runs), is_coarse=True)
