"""Keep a fixed-step integrator from stepping over a pulse, by adding nodes where its grid does not resolve one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, compile_array_function, substitute_values
from dynamics.forms.equations import Equations, Rows
from dynamics.forms.in_space import FiniteVolumeSolver
from dynamics.forms.in_time import TrapezoidalSolver
from dynamics.models.events import Events, find_events
from dynamics.models.forms import DELAY, DX
from dynamics.models.narrow_pulses import find_dependent_states, has_narrow_pulse

_STEPS_PER_INTERVAL = 4  # between two breakpoints that are closer than the grid's step
_MAX_REFINEMENTS = 3  # for events in the states, which move when a pulse is first resolved
_MAX_CACHED_PLANS = 8
_MAX_PROBE_TIME_COUNT = 2049
_PROBE_POSITION_COUNT = 17


def prepare_run(solver: FiniteVolumeSolver | TrapezoidalSolver, rows: Rows) -> Any:
    """Return the solver's integrator of one run, which refines its grid if the equations can form a pulse."""
    equations = solver.equations
    states = [state for state in equations.states if state not in _find_unmonitored_states(equations)]
    events = find_events([*equations.slopes.values(), *equations.form.formulas], states)
    events = events.select_within([TIME, *states, *map(sp.Symbol, (*equations.constants, *equations.inputs))])
    events = events.select(lambda formula, _: not formula.has(DELAY))
    return RefiningRun(solver, rows, events) if events else solver.prepare_run(rows)


def _find_unmonitored_states(equations: Equations) -> set[sp.Symbol]:
    """A sample path has no smooth event functions, and a field has one for each cell."""
    if equations.form.space:
        return set(equations.states)
    slopes = dict(zip(equations.states, equations.slopes.values(), strict=True))
    return find_dependent_states(slopes, map(sp.Symbol, equations.form.forcing))


def check_state_pulses(solver: FiniteVolumeSolver | TrapezoidalSolver, rows: Rows, constants: np.ndarray) -> None:
    """Raise `InputError` if the solution meets a narrow pulse that `prepare_run` cannot locate."""
    equations, form = solver.equations, solver.equations.form
    formulas = sp.Tuple(*equations.slopes.values(), *form.formulas)
    delayed = {delay: sp.Dummy() for delay in formulas.atoms(DELAY)}
    formulas = formulas.xreplace(delayed).replace(DX, lambda argument: argument)
    timing = [*_find_unmonitored_states(equations), *delayed.values()]
    if not find_events(formulas, timing).select(lambda event, _: event.has(*timing)):
        return
    nodes = solver.prepare_run(rows).nodes
    times = nodes[np.unique(np.linspace(0, len(nodes) - 1, _MAX_PROBE_TIME_COUNT).round().astype(int))]
    positions = np.linspace(*form.space.ends, _PROBE_POSITION_COUNT) if form.space else np.zeros(1)
    probed, added = rows.insert_blank_rows(np.repeat(times, len(positions)), np.tile(positions, len(times)))
    solution = prepare_run(solver, probed)(constants)[added].reshape(len(times), len(positions), -1)
    if not np.isfinite(solution).all():  # the caller reports a solution that blows up
        return
    values = dict(zip(map(sp.Symbol, equations.constants), constants.tolist(), strict=True))
    inputs = {sp.Symbol(name): signal.at(times) for name, signal in zip(equations.inputs, rows.inputs, strict=True)}
    for index, position in enumerate(positions):
        trajectory = {TIME: times, **inputs, **dict(zip(equations.states, solution[:, index].T, strict=False))}
        for delay, symbol in delayed.items():
            source, lag = delay.args
            trajectory[symbol] = np.interp(times - float(substitute_values(lag, values)), times, trajectory[source])
        if form.space:
            trajectory[sp.Symbol(form.space.name)] = np.full(len(times), position)
        if any(has_narrow_pulse(formula, trajectory, values, timing) for formula in formulas):
            raise InputError(
                f"{form.name} together with a narrow pulse that is timed by a state is not supported, since the solver "
                "could step over it. Write the pulse as a formula of t, or widen it to 2% of the state's range."
            )


class RefiningRun:
    """Behaves like the result of `prepare_run`. Its grid depends on the constants, since they may move a pulse."""

    def __init__(self, solver: FiniteVolumeSolver | TrapezoidalSolver, rows: Rows, events: Events):
        equations = solver.equations
        self.solver, self.rows = solver, rows
        self.time_events, self.state_events = events.split_by_states(equations.states)
        self.symbols = [TIME, *map(sp.Symbol, (*equations.constants, *equations.inputs)), *equations.states]
        self.is_timing = np.array(
            [sp.Tuple(*events.formulas).has(sp.Symbol(name)) for name in equations.constants], bool
        )
        self.base: Any = solver.prepare_run(rows)
        self.latest: Any = self.base
        self.plans: dict[bytes, tuple[np.ndarray, Any]] = {}

    @property
    def work(self) -> int:
        return int(self.latest.work)

    @property
    def covariance(self) -> np.ndarray:
        return np.asarray(self.latest.covariance)

    def __call__(self, constants: np.ndarray, *arguments: Any) -> np.ndarray:
        key = constants[self.is_timing].tobytes()
        if key not in self.plans:
            if len(self.plans) == _MAX_CACHED_PLANS:
                self.plans.clear()
            stops = self._locate(self.time_events, constants, self.base)
            self.plans[key] = stops, self._prepare_refined_run(stops)
        stops, self.latest = self.plans[key]
        result = self.latest(constants, *arguments)
        for _ in range(_MAX_REFINEMENTS):
            if not self.state_events or not np.isfinite(result).all():
                break
            added = self._locate(self.state_events, constants, self.latest)
            if not len(added):
                break
            stops = np.union1d(stops, added)
            self.latest = self._prepare_refined_run(stops)
            result = self.latest(constants, *arguments)
        return np.asarray(result)

    def _prepare_refined_run(self, stops: np.ndarray) -> Any:
        return self.solver.prepare_run(replace(self.rows, breakpoints=stops)) if len(stops) else self.base

    def _locate(self, events: Events, constants: np.ndarray, run: Any) -> np.ndarray:
        """Return the nodes that `run` lacks. Events in the states are located along its last solution."""
        if not events:
            return np.empty(0)
        function, state_count = compile_array_function(self.symbols, events.formulas), len(self.solver.equations.states)

        def evaluate(times: np.ndarray) -> np.ndarray:
            states: Any = np.zeros(state_count)
            if events is self.state_events:
                states = [np.interp(times, run.nodes, column) for column in run.path.T[:state_count]]
            return function(times, *constants, *(signal.at(times) for signal in self.rows.inputs), *states)

        breakpoints = events.locate(evaluate, run.nodes, only_if_unresolved=True)
        is_short = np.diff(breakpoints) < self.solver.equations.form.step
        inner = np.linspace(breakpoints[:-1][is_short], breakpoints[1:][is_short], _STEPS_PER_INTERVAL + 1)[1:-1]
        return np.union1d(breakpoints, inner)
