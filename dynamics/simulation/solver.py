"""LSODA with guaranteed termination: a solution that diverges or needs too many steps raises `SimulationError`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dynamics.errors import FitError
from dynamics.models.event_location import MAX_CHANGE, compute_state_errors, count_events, integrate_with_events

MAX_STEPS = 200_000

_RightHandSide = Callable[[float, np.ndarray], np.ndarray]


class SimulationError(FitError):
    """The solution left the finite numbers, or needed more steps than allowed."""


class EventMonitor(NamedTuple):
    """`evaluate(times, states)` takes (states, times) and gives the event functions, shaped (events, times).

    It reads only the first `state_count` states, if that is given.
    """

    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray]
    kinds: np.ndarray
    state_count: int | None = None


def integrate(
    right_hand_side: Callable[[float, np.ndarray], ArrayLike],
    start: ArrayLike,
    times: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    tolerance: float = 1e-9,
    max_steps: int = MAX_STEPS,
    bandwidth: int | None = None,
    monitor: EventMonitor | None = None,
) -> np.ndarray:
    """Return the states at ascending `times`, shaped (times, states), from `start` at the first time.

    `scale` is each state's typical size; `max_steps` limits the calls of `right_hand_side(t, state)`.
    `bandwidth`, if given, is the number of nonzero diagonals of the Jacobian on each side of the main one.
    No step skips an event of the `monitor`.
    """
    from scipy.integrate import ODEintWarning, odeint  # slow to load, and input errors must not wait for it

    times, start, scale = np.asarray(times, float), np.asarray(start, float), np.asarray(scale, float)
    if times[-1] == times[0]:
        return np.tile(start, (len(times), 1))
    end_time = times[-1:]
    evaluation_count, latest_time = 0, float(times[0])
    zeros = np.zeros(len(start))
    # LSODA sizes the steps of its numerical Jacobian by the derivatives, and dividing by a tiny step overflows.
    # Adding and subtracting this offset rounds a derivative below about 1e-200 of its state's scale to zero.
    flush_offset = 1e-184 * scale + zeros

    def evaluate_checked(t: float, state: np.ndarray) -> np.ndarray:
        nonlocal evaluation_count, latest_time
        evaluation_count += 1
        if evaluation_count > max_steps:
            raise SimulationError(f"The model needs over {max_steps} steps to get past t = {latest_time:.6g}.")
        if state.dot(zeros) != 0:  # NaN unless every state is finite, and faster than np.isfinite
            raise FloatingPointError
        latest_time = t
        return flush_offset + right_hand_side(t, state) - flush_offset

    # LSODA refuses an output time within rounding of the start.
    output_times = np.where(times - times[0] < 1e-13 * np.abs(times).max(), times[0], times)
    tolerances = {"rtol": tolerance, "atol": 1e-3 * tolerance * scale}

    def solve(function: _RightHandSide) -> np.ndarray:
        options = {"mxstep": max_steps, "ml": bandwidth, "mu": bandwidth, **tolerances}
        return np.asarray(odeint(function, start, output_times, tfirst=True, tcrit=end_time, **options))

    with suppress(ODEintWarning, ArithmeticError), warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("error", ODEintWarning)
        warnings.filterwarnings("ignore", "lsoda", UserWarning)  # the failure is raised below
        if monitor is None:
            trajectory = solve(evaluate_checked)
        elif (checked := _solve_and_check(solve, evaluate_checked, monitor, tolerances)) is not None:
            trajectory = checked
        else:
            evaluation_count, options = 0, {"lband": bandwidth, "uband": bandwidth, **tolerances}
            trajectory = integrate_with_events(
                evaluate_checked, monitor.evaluate, monitor.kinds, start, output_times, **options
            )
        if np.isfinite(trajectory).all():
            return np.asarray(trajectory)
    raise build_divergence_error(latest_time)


def _solve_and_check(
    solve: Callable[[_RightHandSide], np.ndarray],
    right_hand_side: _RightHandSide,
    monitor: EventMonitor,
    tolerances: Mapping[str, Any],
) -> np.ndarray | None:
    """Return the solution without event location, or None if that failed or any of its steps may hide a pulse.

    Checking all steps at once costs little, whereas stepping from Python takes several times as long as `solve`.
    """
    from scipy.integrate import ODEintWarning

    evaluations, state_count = [], monitor.state_count

    def record_evaluation(t: float, state: np.ndarray) -> np.ndarray:
        derivatives = right_hand_side(t, state)
        evaluations.append((t, state[:state_count].copy(), derivatives[:state_count].copy()))
        return derivatives

    try:
        trajectory = solve(record_evaluation)
    except (ODEintWarning, ArithmeticError):
        return None
    if not evaluations:
        return trajectory
    times, states, derivatives = (np.array(column).T for column in zip(*evaluations, strict=True))
    # The end of an accepted step is the last evaluation at its time, and no later evaluation precedes it.
    is_accepted = times < np.r_[np.minimum.accumulate(times[::-1])[::-1][1:], np.inf]
    times, states, derivatives = times[is_accepted], states[:, is_accepted], derivatives[:, is_accepted]
    steps = np.diff(times)
    midpoints = (states[:, :-1] + states[:, 1:]) / 2 - steps * np.diff(
        derivatives
    ) / 8  # by cubic Hermite interpolation
    values, middle = monitor.evaluate(times, states), monitor.evaluate(times[1:] - steps / 2, midpoints)
    samples = values[:, :-1], middle, values[:, 1:], monitor.kinds[:, None]
    if (count_events(*samples, 0.0, MAX_CHANGE).sum(axis=0) < 2).all():
        return trajectory
    # A state that rests on a threshold crosses it by the solver's error alone.
    errors = compute_state_errors(states.T, tolerances["rtol"], np.atleast_1d(tolerances["atol"])[:state_count]).T
    deadbands = np.abs(monitor.evaluate(times, states + errors) - values)[:, 1:]
    return trajectory if (count_events(*samples, deadbands, MAX_CHANGE).sum(axis=0) < 2).all() else None


def build_divergence_error(time: float) -> SimulationError:
    return SimulationError(f"The model blows up, or is undefined, near t = {time:.6g}.")
