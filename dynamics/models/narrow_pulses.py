"""Detect a pulse that is narrow beside the samples of a trajectory, for the solvers that must refuse one."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, compile_array_function, differentiate
from dynamics.models.event_location import SWITCH
from dynamics.models.events import Events, find_events

_INTERVALS_PER_RANGE = 32
_MIN_PROMINENCE = 4.0  # of a peak over the variation of the samples about it; a Gaussian of a quarter interval has this
_GRID_OFFSETS = (0.0, 1 / 3, 2 / 3)  # one grid may sample a pulse by chance
_GENERIC_VALUE = 0.618  # for the symbols that only scale a pulse, since a guess of 0 would hide it

Trajectory = Mapping[sp.Symbol, np.ndarray]  # samples of equal length, joined by straight lines


def find_dependent_states(slopes: Mapping[sp.Symbol, sp.Expr], sources: Iterable[sp.Symbol]) -> set[sp.Symbol]:
    """Return `sources`, and the states whose right-hand sides depend on them directly or through other states."""
    dependent = set(sources)
    while added := {state for state, slope in slopes.items() if slope.free_symbols & dependent} - dependent:
        dependent |= added
    return dependent


def _refine_trajectory(trajectory: Trajectory, symbols: Collection[sp.Symbol]) -> Trajectory:
    """Return `trajectory` with samples added wherever one of `symbols` crosses over 1/32 of its range at once."""
    indices = np.arange(len(trajectory[TIME]))
    counts = np.ones(len(indices) - 1)
    for symbol, values in trajectory.items():
        if symbol in symbols and np.ptp(values) > 0:
            counts = np.fmax(counts, np.ceil(_INTERVALS_PER_RANGE * np.abs(np.diff(values)) / np.ptp(values)))
    positions = np.interp(np.arange(counts.sum() + 1), np.r_[0, counts.cumsum()], indices)
    return {symbol: np.interp(positions, indices, values) for symbol, values in trajectory.items()}


def _find_single_thresholds(events: Events, variables: set[sp.Symbol]) -> set[sp.Expr]:
    """Return the switches that are linear in `variables`, and share none of them with another event.

    A state that briefly crosses such a threshold, as a velocity does under dry friction, does not make it a pulse.
    """
    thresholds = set()
    for formula, kind in events.iter_pairs():
        used_variables = formula.free_symbols & variables
        is_linear = not any(differentiate(formula, variable).has(*variables) for variable in used_variables)
        is_alone = not any(other != formula and other.has(*used_variables) for other in events.formulas)
        if kind == SWITCH and is_linear and is_alone:
            thresholds.add(formula)
    return thresholds


def has_narrow_pulse(
    formula: sp.Expr, trajectory: Trajectory, constants: Mapping[sp.Symbol, float], timing: Collection[sp.Symbol]
) -> bool:
    """Whether `formula` has a pulse, timed by one of `timing`, that fits between two samples of `trajectory`.

    A pulse on a state must also be under about 1% of its range wide. A single threshold or kink is no pulse.
    """

    thresholds = _find_single_thresholds(find_events([formula], trajectory), set(trajectory))

    def find_timed_events(term: sp.Expr) -> Events:
        events = find_events([term], trajectory).select_within([*trajectory, *constants])
        return events.select(lambda event, _: event.has(*timing) and event not in thresholds)

    formula = sp.Add(*(term for term in sp.Add.make_args(formula) if find_timed_events(term)))
    events = find_timed_events(formula)
    if not events or len(trajectory[TIME]) < 2:
        return False
    event_symbols = sp.Tuple(*events.formulas).free_symbols
    trajectory = _refine_trajectory(trajectory, event_symbols - {TIME})
    grid = np.arange(float(len(trajectory[TIME])))
    others = sorted(formula.free_symbols - set(trajectory), key=str)
    other_values = [constants[symbol] if symbol in event_symbols else _GENERIC_VALUE for symbol in others]
    function = compile_array_function([*trajectory, *others], [formula, *events.formulas])

    def evaluate(positions: np.ndarray) -> np.ndarray:
        return function(*(np.interp(positions, grid, values) for values in trajectory.values()), *other_values)

    breakpoints = events.locate(lambda positions: evaluate(positions)[1:], grid)
    positions = np.r_[breakpoints, (breakpoints[:-1] + breakpoints[1:]) / 2]
    peaks = evaluate(positions)[0]
    rounding_error = 1e-9 * np.abs(peaks[np.isfinite(peaks)]).max(initial=0.0)
    for offset in _GRID_OFFSETS:
        neighbours = evaluate(np.floor(positions - offset) + offset + np.arange(-1, 3)[:, None])[0]
        low, high = neighbours.min(axis=0), neighbours.max(axis=0)
        with np.errstate(invalid="ignore"):
            prominence = np.maximum(peaks - high, low - peaks)
            if (prominence > _MIN_PROMINENCE * (high - low) + rounding_error).any():
                return True
    return False
