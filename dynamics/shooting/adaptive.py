"""The adaptive integrator of a problem: from each run's parameters to its states and their sensitivities."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import sympy as sp

from dynamics.expressions import STEP_FUNCTIONS, TIME, differentiate, substitute_values
from dynamics.models.events import build_search_grid, find_events, locate_at_values
from dynamics.models.problem import Problem
from dynamics.models.schedule import build_run_schedules
from dynamics.models.smoothing import find_steps, reduce_size_for_windows, smooth_steps
from dynamics.shooting.kernels import integrate_runs
from dynamics.shooting.machine_code import Program, compile_program
from dynamics.shooting.observer import SEGMENT_TIME, TOLERANCE, Grid, Observer, resolve_initial_states
from dynamics.shooting.segments import pack_schedules
from dynamics.shooting.stepping import FIRST_STATE, EventProgram

_RAMP_WIDTH = 100  # in tolerances: wide enough for the integrator to resolve
_STEPS_PER_SEGMENT = 300


class SensitivityIntegrator(Observer):
    """Integrates ordinary equations with their sensitivities, through doses, counter resets and steady states."""

    def __init__(self, problem: Problem, outputs: Sequence[sp.Expr], columns: dict[str, np.ndarray]):
        model, amounts = problem.model, [dose.amount for dose in problem.model.doses]
        super().__init__(problem, outputs, columns, [*model.equations.values(), *model.initial.values(), *amounts])
        # Within a segment, a piecewise linear input is its intercept at t = 0 plus a rate times t.
        self.linear_inputs = [index for index, name in enumerate(model.inputs) if name in self.rates]
        lines = {sp.Symbol(name): sp.Symbol(name) + sp.Symbol(rate) * TIME for name, rate in self.rates.items()}

        def resolve_formulas(formulas: Iterable[sp.Expr]) -> tuple[sp.Expr, ...]:
            return tuple(substitute_values(model.substitute_known(formula), lines) for formula in formulas)

        self.negligible, states = 1e-3 * _estimate_smallest_scale(problem), set(map(sp.Symbol, model.states))
        rhs, switches, known_steps = _extract_switches(resolve_formulas(model.equations.values()), states)
        guesses = {sp.Symbol(name): spec.guess for name, spec in model.parameters.items() if spec.guess is not None}
        grid = build_search_grid(min(run.start for run in self.runs), max(run.end for run in self.runs))
        self.known_switches = locate_at_values(find_events(known_steps), {}, grid)
        expected_event_count = len(locate_at_values(find_events(rhs), guesses, grid))
        rhs = _smooth_remaining_steps(rhs, states, self.negligible)
        self.events = find_events(rhs, states)
        self.formulas = (
            rhs,
            resolve_formulas(map(resolve_initial_states(model).get, model.states)),
            resolve_formulas(amounts),
            switches,
        )
        self.time_scale = max(run.end - run.start for run in self.runs) or 1.0
        self.segments = pack_schedules(
            build_run_schedules(problem, self.known_switches),  # the kernel finds the switches that may be fitted
            self.linear_inputs,
            [model.states.index(dose.state) for dose in model.doses],
            np.isin(model.states, model.counters),
            has_shared_parameters=not any(spec.per_run or spec.random for spec in model.parameters.values()),
        )
        self.extra_step_count = _STEPS_PER_SEGMENT * (int(np.diff(self.segments.offsets).max()) + expected_event_count)

    @cached_property
    def _state_programs(self) -> tuple[Program, ...]:
        return self._compile_programs(0)

    @cached_property
    def _sensitivity_programs(self) -> tuple[Program, ...]:
        return self._compile_programs(self.direction_count)

    @cached_property
    def _event_program(self) -> EventProgram:
        return EventProgram(
            compile_program(self.events.formulas, self.slots, range(0)), np.array(self.events.kinds, np.int64)
        )

    def _compile_programs(self, directions: int) -> tuple[Program, ...]:
        varied = range(FIRST_STATE, FIRST_STATE + self.state_count + directions)
        moving = frozenset([0, *range(FIRST_STATE, FIRST_STATE + self.state_count)])
        rhs, *others = self.formulas
        return compile_program(rhs, self.slots, varied, moving), *(
            compile_program(formulas, self.slots, varied) for formulas in others
        )

    def integrate(
        self,
        parameters: np.ndarray,
        seeds: np.ndarray | None,
        tolerance: float,
        grid: Grid | None = None,
        runs: np.ndarray | None = None,
        max_steps: int = 100_000,
    ) -> np.ndarray:
        """Return the states, shaped (times, states, 1 + directions), by default at the table's rows. NaN on failure.

        `parameters` are shaped (runs, names), and so are `seeds`, their derivatives by the optimiser's coordinates.
        """
        grid, programs = grid or self.row_grid, self._state_programs if seeds is None else self._sensitivity_programs
        out = np.zeros((len(grid.times), self.state_count, 1 if seeds is None else 1 + self.direction_count))
        accuracy = tolerance, self.negligible, float(self.time_scale)
        runs = np.arange(len(self.runs)) if runs is None else runs
        seeds, max_steps = parameters if seeds is None else seeds, max_steps + self.extra_step_count
        events = self._event_program
        self.step_count += integrate_runs(
            programs, events, self.segments, parameters, seeds, grid.times, grid.first, runs, accuracy, max_steps, out
        )
        return out


def _estimate_smallest_scale(problem: Problem) -> float:
    """Return the smallest RMS of a series, divided by any large factor of its observable, and at most 1."""
    model, sizes = problem.model, [1.0]
    guesses = {sp.Symbol(name): sp.Float(parameter.guess or 1.0) for name, parameter in model.parameters.items()}
    for series in problem.series:
        terms = sp.Add.make_args(model.substitute_known(series.formula).xreplace(guesses))
        factors = [abs(float(term.as_coeff_Mul()[0])) for term in terms if term.free_symbols]
        sizes.append(float(np.sqrt(np.nanmean(series.values**2))) / max([1.0, *factors]))
    return min(filter(None, sizes))


def _extract_switches(
    formulas: Sequence[sp.Expr], states: set[sp.Symbol]
) -> tuple[tuple[sp.Expr, ...], tuple[sp.Expr, ...], list[sp.Expr]]:
    """Return `formulas` with their steps in time constant within a segment, and what gives the times of those steps.

    That is the roots of the linear steps, which may be fitted, and the other steps that depend on the time alone.
    """
    held, switch_times, known_steps = {}, set(), []
    for step in sp.Tuple(*formulas).atoms(*STEP_FUNCTIONS):
        argument = step.args[0]
        if not argument.free_symbols & states and (rate := differentiate(argument, TIME)) != 0 and not rate.has(TIME):
            held[step] = step.xreplace({TIME: SEGMENT_TIME})
            switch_times.add(-argument.xreplace({TIME: sp.S.Zero}) / rate)
        elif argument.free_symbols == {TIME}:
            held[step] = substitute_values(step, {TIME: SEGMENT_TIME})
            known_steps.append(step)
    held_formulas = tuple(formula.xreplace(held) for formula in formulas)
    return held_formulas, tuple(sorted(switch_times, key=sp.default_sort_key)), known_steps


def _smooth_remaining_steps(
    formulas: Sequence[sp.Expr], states: set[sp.Symbol], negligible: float
) -> tuple[sp.Expr, ...]:
    """Replace any other step in the time or a state by a narrow ramp, since the sensitivities jump there."""
    steps = find_steps(formulas, {TIME, *states})
    widths = {}
    for step in steps:
        terms = sp.Add.make_args(step.args[0])
        size = sp.sqrt(sum(term**2 for term in terms) + 1e-100) if len(terms) > 1 else negligible
        widths[step] = _RAMP_WIDTH * TOLERANCE * reduce_size_for_windows(size, step, steps, states)
    return tuple(smooth_steps(formula, widths) if formula.has(*steps) else formula for formula in formulas)
