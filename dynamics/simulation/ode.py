"""The integrator of ordinary equations: LSODA on all members at once, from each breakpoint to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import sympy as sp

from dynamics.models.breakpoints import find_turning_points
from dynamics.models.event_location import exclude_end_points
from dynamics.models.events import Events, build_search_grid, find_events
from dynamics.models.schedule import build_schedule
from dynamics.results.ramps import with_ramps
from dynamics.results.system import System, SystemRun
from dynamics.simulation.changes import Changes
from dynamics.simulation.ensemble import Ensemble, compute_error_factor, compute_state_scales
from dynamics.simulation.evaluator import MAX_VALUES_PER_BLOCK, Block, SystemEvaluator
from dynamics.simulation.solver import MAX_STEPS, EventMonitor, integrate

DEFAULT_TOLERANCE = 1e-10


def integrate_ode(
    system: System, run: SystemRun, times: np.ndarray, changes: Changes, tolerance: float, max_steps: int
) -> Iterator[Block]:
    """Yield the ensemble's states at strictly ascending `times`. Before the first, the run goes as it was fitted."""
    system = with_ramps(system, run)
    ensemble = Ensemble.from_differences(system, run, compute_error_factor(system, run), "central")
    fitted = SystemEvaluator(ensemble, Changes())
    changed = SystemEvaluator(ensemble, changes) if changes else fitted
    integrator = OdeIntegrator(changed, tolerance, max_steps)
    begin = float(times[0])
    if begin <= run.start:
        states = changed.compute_initial_states(begin, fitted.compute_undosed_initial_states())
    else:
        onset = system.find_change_onset(run, begin) if changes else begin
        if onset >= run.end:
            anchor, states = run.end, ensemble.final_states
        elif system.find_start_resets(run):
            anchor, states = run.start, fitted.compute_initial_states(run.start, ensemble.initial_states)
        else:
            anchor, states = run.start, ensemble.initial_states
        fitted_integrator = OdeIntegrator(fitted, tolerance, max_steps) if changes else integrator
        states = fitted_integrator.integrate(states, np.unique([anchor, onset]), is_dosed=anchor == run.start)[:, -1]
        states = integrator.integrate(states, np.unique([onset, begin]), is_dosed=False)[:, -1]
        states = changed.replace_states(states, changes.states)
    for block in integrator.iter_blocks(states, times, is_dosed=begin <= run.start, resumes_at_end=not changes):
        yield Block(changed, block)


class OdeIntegrator:
    """`tolerance` is relative, and `max_steps` limits the evaluations between two breakpoints.

    `state_scales` sets the absolute tolerances. By default they follow from the states at the ends of the run.
    """

    def __init__(
        self,
        evaluator: SystemEvaluator,
        tolerance: float = DEFAULT_TOLERANCE,
        max_steps: int = MAX_STEPS,
        state_scales: np.ndarray | None = None,
    ):
        system, ensemble = evaluator.system, evaluator.ensemble
        self.evaluator, self.tolerance, self.max_steps = evaluator, tolerance, max_steps
        self.state_scales = compute_state_scales(system, ensemble.run) if state_scales is None else state_scales
        formulas = evaluator.resolve(system.slopes.values())
        continuous = (*system.curves, *(name for name, signal in evaluator.inputs.items() if not signal.held))
        self.time_events, state_events = _find_time_and_state_events(formulas, tuple(system.slopes), continuous)
        self.monitor = self._build_monitor(state_events) if state_events else None
        self._bind_segment: Callable[[float, float], Callable[[float, np.ndarray], np.ndarray]]
        if ensemble.member_count == 1:
            from dynamics.simulation.native import NativeRightHandSide  # loads LLVM

            self._bind_segment = NativeRightHandSide(evaluator, formulas).bind_segment
        else:
            self._evaluate_members = evaluator.compile(formulas)
            self._bind_segment = self._bind_members

    def find_breakpoints(self, start: float, end: float) -> np.ndarray:
        """Return the schedule's boundaries, which include the times at which any member's equations switch or peak.

        Events that depend on the states are left to the monitor.
        """
        evaluator, ensemble = self.evaluator, self.evaluator.ensemble
        turning_points = [find_turning_points(curve.times, curve.values) for curve in evaluator.system.curves.values()]
        boundaries = build_schedule(
            start,
            end,
            list(evaluator.inputs.values()),
            doses=[(dose.time, 0) for dose in evaluator.doses],  # the evaluator looks up a dose's amount by its time
            dose_count=1,
            breakpoints=np.concatenate([[ensemble.run.end], *turning_points]),
        ).boundaries
        if not self.time_events:
            return boundaries
        evaluate, states = evaluator.compile(self.time_events.formulas), ensemble.initial_states[:, :1]
        grid = build_search_grid(start, end, boundaries)
        return np.union1d(boundaries, self.time_events.locate(lambda times: evaluate(times[:, None], states), grid))

    def integrate(
        self, states: np.ndarray, times: np.ndarray, *, is_dosed: bool, breakpoints: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the blocks of `iter_blocks` as one array."""
        return np.concatenate(list(self.iter_blocks(states, times, is_dosed=is_dosed, breakpoints=breakpoints)), axis=1)

    def iter_blocks(
        self,
        states: np.ndarray,
        times: np.ndarray,
        *,
        is_dosed: bool,
        resumes_at_end: bool = False,
        breakpoints: np.ndarray | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield the states at strictly ascending `times` in consecutive blocks, shaped (states, times, members).

        `states`, shaped (states, members), hold at `times[0]`, and include the doses at that time if `is_dosed`.
        With `resumes_at_end`, the trajectory continues from the fitted final states, which a chaotic one has long
        since left. `breakpoints` may hold the result of `find_breakpoints` for a span that contains `times`.
        """
        yield states[:, None].copy()
        if len(times) == 1:
            return
        evaluator, ensemble = self.evaluator, self.evaluator.ensemble
        if breakpoints is None:
            breakpoints = self.find_breakpoints(times[0], times[-1])
        inner = breakpoints[slice(*np.searchsorted(breakpoints, times[[0, -1]]))]
        stops = np.unique(np.concatenate([times[:: max(MAX_VALUES_PER_BLOCK // states.size, 1)], times[-1:], inner]))
        options = {
            "scale": np.tile(np.maximum(self.state_scales, np.abs(states[:, 0])), ensemble.member_count),
            "tolerance": self.tolerance,
            "max_steps": self.max_steps,
            "bandwidth": len(states) - 1 if ensemble.member_count > 1 else None,
            "monitor": self.monitor,
        }
        is_resumed = [name not in evaluator.system.counters for name in evaluator.state_names]
        rows = np.searchsorted(times, stops, side="right").tolist()
        for (left, right), (first_row, end_row) in zip(pairwise(stops.tolist()), pairwise(rows), strict=True):
            if resumes_at_end and left == ensemble.run.end:
                states = np.where(np.c_[is_resumed], ensemble.final_states, states)
            if left > times[0] or not is_dosed:
                states = states + evaluator.compute_dose_increments(left, states)
            right_hand_side = self._bind_segment(left, right)
            if self.time_events:
                right_hand_side = exclude_end_points(right_hand_side, left, right)
            grid = np.concatenate([[left], times[first_row:end_row], [right]])
            solution = integrate(right_hand_side, states.T.ravel(), grid, **options)  # type: ignore[arg-type]
            block = solution.reshape(len(grid), ensemble.member_count, -1).transpose(2, 0, 1)
            states = block[:, -1].copy()
            if end_row > first_row:
                yield block[:, 1:-1]

    def _bind_members(self, left: float, right: float) -> Callable[[float, np.ndarray], np.ndarray]:
        """Return the right-hand side of all members' states, one member after another, between two breakpoints."""
        member_count, midpoint = self.evaluator.ensemble.member_count, (left + right) / 2
        return lambda t, flat: self._evaluate_members(t, flat.reshape(member_count, -1).T, midpoint).T.ravel()

    def _build_monitor(self, events: Events) -> EventMonitor:
        """The monitor evaluates `events` along the estimate, which is the first member."""
        evaluate, state_count = self.evaluator.compile(events.formulas), len(self.state_scales)

        def evaluate_estimate(times: np.ndarray, flat: np.ndarray) -> np.ndarray:
            return evaluate(times[:, None], flat[:state_count, :, None])[..., 0]

        return EventMonitor(evaluate_estimate, np.array(events.kinds), state_count)


@lru_cache(maxsize=64)  # each run of a table has the same formulas
def _find_time_and_state_events(
    formulas: tuple[sp.Expr, ...], state_names: tuple[str, ...], continuous_names: tuple[str, ...]
) -> tuple[Events, Events]:
    events = find_events(formulas, map(sp.Symbol, (*state_names, *continuous_names)))
    return events.split_by_states(list(map(sp.Symbol, state_names)))
