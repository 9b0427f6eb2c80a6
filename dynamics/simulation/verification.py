"""Check a fitted trajectory by integrating its equations from its initial states.

A chaotic model leaves any trajectory through rounding alone. If the fitted states are known to solve the equations,
the integration may restart from them wherever it would otherwise drift away.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dynamics.results.ramps import with_ramps
from dynamics.results.record import with_run_doses
from dynamics.results.system import System, SystemRun
from dynamics.simulation.changes import Changes
from dynamics.simulation.ensemble import Ensemble
from dynamics.simulation.evaluator import SystemEvaluator
from dynamics.simulation.ode import OdeIntegrator
from dynamics.simulation.solver import SimulationError

_MAX_INTERVALS_PER_SEGMENT = 100  # keeps each call of the solver within its limit of steps
_NEGLIGIBLE_DRIFT = 0.1  # of the allowed drift: leaves no autocorrelation in the residuals of a long run


@dataclass(frozen=True)
class Reference:
    """The fitted states at strictly ascending checkpoints, the first of which is the start of the run.

    `states` is shaped (times, states). It holds left limits, before any dose or counter reset, except that the first
    row includes the doses at the start. `allowed_drift` is relative to `state_scales`.
    """

    times: np.ndarray
    states: np.ndarray
    state_scales: np.ndarray
    allowed_drift: float


@dataclass(frozen=True)
class Verification:
    states: np.ndarray  # (times, states); NaN from the segment in which the integration failed
    restart_count: int
    failure: str  # the error message, or "" if there was none


def verify_trajectory(
    system: System,
    run: SystemRun,
    times: np.ndarray,
    reference: Reference,
    *,
    counter_resets: Mapping[str, np.ndarray],
    tolerance: float,
    may_restart: bool,
) -> Verification:
    """Integrate `run` from the first states of `reference`, and return its states at `times`.

    `times` lie within the span of the checkpoints, in any order. Each counter in `counter_resets` returns to zero just
    after each of its ascending times. `tolerance` is the solver's relative tolerance. Of the run's `values`, the
    constants are used; its covariance is not.
    """
    system = with_ramps(with_run_doses(system, run), run)
    evaluator = SystemEvaluator(Ensemble(system, run), Changes())
    integrator = OdeIntegrator(evaluator, tolerance, state_scales=reference.state_scales)
    checkpoints = reference.times
    breakpoints = integrator.find_breakpoints(checkpoints[0], checkpoints[-1])

    times = np.clip(times, checkpoints[0], checkpoints[-1])
    grid = np.unique(np.concatenate([checkpoints, times, *counter_resets.values()]))
    checkpoint_rows = np.searchsorted(grid, checkpoints)
    reset_rows = {
        evaluator.state_names.index(name): np.searchsorted(grid, reset_times)
        for name, reset_times in counter_resets.items()
    }
    trajectory = np.full((len(grid), len(system.slopes)), np.nan)
    trajectory[checkpoint_rows[0]] = states = reference.states[0]
    first, interval_count, restart_count, failure = 0, _MAX_INTERVALS_PER_SEGMENT, 0, ""
    while first < len(checkpoints) - 1:
        last = min(first + interval_count, len(checkpoints) - 1)
        first_row, last_row = checkpoint_rows[first], checkpoint_rows[last]
        can_restart = may_restart and last - first > 1
        try:
            segment_times = grid[first_row : last_row + 1]
            segment = integrator.integrate(states[:, None], segment_times, is_dosed=first == 0, breakpoints=breakpoints)
        except SimulationError as error:
            if not can_restart:
                trajectory[first_row + 1 :], failure = np.nan, str(error)
                break
            states, interval_count = reference.states[first], (last - first) // 2
            restart_count += 1
            continue
        trajectory[first_row + 1 : last_row + 1] = _reset_counters(segment[..., 0].T, reset_rows, first_row)[1:]

        errors = trajectory[checkpoint_rows[first + 1 : last + 1]] - reference.states[first + 1 : last + 1]
        drifts = (np.abs(errors) / reference.state_scales).max(axis=1) / reference.allowed_drift
        if can_restart and drifts.max() > (_NEGLIGIBLE_DRIFT if restart_count else 1.0):
            # The intervals without drift are kept, and the next segment is not much longer than they are.
            kept_count = int(np.argmax(drifts > _NEGLIGIBLE_DRIFT))
            first, interval_count = first + kept_count, min(kept_count + 1, last - first - 1)
            states = reference.states[first]
            restart_count += 1
        else:
            first, interval_count = last, min(interval_count + 1, _MAX_INTERVALS_PER_SEGMENT)
            states = trajectory[last_row]
    return Verification(trajectory[np.searchsorted(grid, times)], restart_count, failure)


def _reset_counters(segment: np.ndarray, reset_rows: Mapping[int, np.ndarray], first_row: int) -> np.ndarray:
    """Subtract from each counter, in place, its value at its previous reset, so that no reset interrupts the solver.

    `segment` is shaped (times, states), and begins at `first_row` of the grid to which `reset_rows` refer.
    """
    for state_index, grid_rows in reset_rows.items():
        rows = grid_rows[(grid_rows >= first_row) & (grid_rows < first_row + len(segment))] - first_row
        offsets = np.r_[0.0, segment[rows, state_index]]
        segment[:, state_index] -= offsets[np.searchsorted(rows, np.arange(len(segment)))]
    return segment
