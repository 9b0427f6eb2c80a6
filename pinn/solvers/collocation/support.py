"""The problems that collocation declines. This module loads no compiled kernel."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, compile_array_function
from dynamics.models.definition import Model
from dynamics.models.event_location import MAX_CHANGE, PHASE, count_events
from dynamics.models.events import Events, find_events
from dynamics.models.narrow_pulses import Trajectory, find_dependent_states, has_narrow_pulse
from dynamics.table import MIN_TIME_COUNT
from pinn.estimation.problem import EstimationProblem

MOVING_PULSE = "a narrow pulse whose timing is fitted"  # it leaves a fixed mesh at the first step
# A pulse on a state is narrow if it spans less than about 5% of the state's value there.
_STATE_MAGNITUDES = np.geomspace(1e-9, 1e9, 850)


def list_model_features(model: Model) -> tuple[str, ...]:
    """Return the unsupported features that show without the table."""
    if model.form:
        return (model.form.name,)
    parameters, noises = model.parameters.values(), model.noise.values()
    features = {
        "a steady state": model.steady is not None and bool(model.steady.start or model.steady.end),
        "a random constant": any(parameter.random for parameter in parameters),
        "a dose that sets a value": any(map(model.is_reset_dose, range(len(model.doses)))),
        "a prior given as log_density": any(parameter.log_density is not None for parameter in parameters),
        **{f"{noise.kind} noise": not noise.distribution.is_smooth for noise in noises},
        "an sd given as a formula": any(noise.stated is not None for noise in noises),
    }
    return tuple(feature for feature, is_present in features.items() if is_present)


def list_unsupported_features(problem: EstimationProblem) -> tuple[str, ...]:
    model, times = problem.model, np.unique(problem.source.table.times)
    if features := list_model_features(model):
        return features
    if len(times) < MIN_TIME_COUNT:
        return (f"fewer than {MIN_TIME_COUNT} distinct times",)
    return (
        (MOVING_PULSE,)
        if has_narrow_moving_pulse(model, times) or has_narrow_fitted_pulse(model, {TIME: times}, {})
        else ()
    )


def check_problem(problem: EstimationProblem) -> None:
    """Raise `InputError` if `problem` has too few measurements."""
    table, runs, is_measured = problem.source.table, problem.fitted.runs, problem.observations.is_measured
    for run in runs:
        if run.start == run.end:
            location = table.source if len(runs) == 1 else f"run '{run.name}' of {table.source}"
            raise InputError(f"{location} has too few rows: all are at one time. Add later rows, or remove it.")
        if not is_measured[run.rows].any():
            raise InputError(f"Run '{run.name}' of {table.source} has no measurement. Fill it in, or remove it.")
    if is_measured.sum() <= problem.free_parameter_count:
        raise InputError(
            f"{table.source} has too few rows: {is_measured.sum()} measurements cannot fix the model's "
            f"{problem.free_parameter_count} unknown parameters and starts. Add rows, or give some of them in "
            f"{problem.model.source}."
        )


def has_narrow_fitted_pulse(model: Model, trajectory: Trajectory, fitted_values: Mapping[sp.Symbol, float]) -> bool:
    """Return whether a pulse with fitted timing is narrow along `trajectory`, at the guesses or at `fitted_values`.

    `trajectory` holds one run's row times, and its states once they are fitted.
    """
    slopes = dict(zip(map(sp.Symbol, model.states), model.slopes, strict=True))
    events = find_events(slopes.values(), slopes)
    if not events:
        return False
    parameters = list(map(sp.Symbol, model.parameters))
    starts = {state: model.substitute_known(model.initial.get(state.name, sp.Dummy())) for state in slopes}
    fitted_starts = [state for state, start in starts.items() if not start.is_number]
    fitted_starts += [
        sp.Symbol(dose.state) for dose in model.doses if model.substitute_known(dose.amount).has(*parameters)
    ]
    timing = find_dependent_states(slopes, [*parameters, *fitted_starts])
    guesses = {**fitted_values, **_estimate_time_shifts(events, parameters, trajectory[TIME]), **_get_guesses(model)}
    return any(
        has_narrow_pulse(slope, trajectory, values, timing)
        for slope in slopes.values()
        for values in (guesses, fitted_values)
    )


def _get_guesses(model: Model) -> dict[sp.Symbol, float]:
    return {sp.Symbol(name): unknown.guess for name, unknown in model.parameters.items() if unknown.guess is not None}


def has_narrow_moving_pulse(model: Model, times: np.ndarray) -> bool:
    """Whether, at the guesses, a pulse at a fitted time falls between two of `times`, or a narrow one is on a state."""
    states, parameters = list(map(sp.Symbol, model.states)), list(map(sp.Symbol, model.parameters))
    events = find_events(model.slopes, states).select(lambda _, kind: kind != PHASE)
    if not events:
        return False
    guesses = _get_guesses(model)
    positions = _estimate_time_shifts(events, parameters, times)
    fitted = events.select(lambda formula, _: formula.has(*parameters))
    if _has_unresolved_pulse(fitted, TIME, positions | guesses, np.unique(times)):
        return True
    grids = _STATE_MAGNITUDES, -_STATE_MAGNITUDES
    return any(_has_unresolved_pulse(events, state, guesses, grid) for state in states for grid in grids)


def _estimate_time_shifts(events: Events, parameters: list[sp.Symbol], times: np.ndarray) -> dict[sp.Symbol, float]:
    """Return distinct values within the data for the parameters that shift the time, as c does in t - c.

    They stand in for missing guesses. A pulse whose width has no guess is taken as broad.
    """
    scales = {}
    for part in sorted(sp.Tuple(*events.formulas).atoms(sp.Add), key=sp.default_sort_key):
        coefficients = part.as_coefficients_dict()
        for parameter in parameters:
            if TIME in coefficients and parameter in coefficients:
                scales[parameter] = -float(coefficients[TIME] / coefficients[parameter])
    positions = np.linspace(times.min(), times.max(), len(scales) + 2)[1:-1]
    return {parameter: scale * position for (parameter, scale), position in zip(scales.items(), positions, strict=True)}


def _has_unresolved_pulse(events: Events, axis: sp.Symbol, values: dict[sp.Symbol, float], grid: np.ndarray) -> bool:
    """Whether an interval of `grid` holds a peak or two transitions. One transition alone is no pulse."""
    events = events.select_within([axis, *values]).select(lambda formula, _: formula.has(axis))
    if not events:
        return False
    evaluate = compile_array_function([axis, *values], events.formulas)
    start, middle, end = (evaluate(at, *values.values()) for at in (grid[:-1], (grid[:-1] + grid[1:]) / 2, grid[1:]))
    with np.errstate(all="ignore"):
        counts = count_events(start, middle, end, np.array(events.kinds)[:, None], 0.0, MAX_CHANGE)
    has_peak = (end > start).any(axis=1) & (end < start).any(axis=1)
    return bool((counts[has_peak] > 1).any() or ((counts > 0).sum(axis=0) > 1).any())
