"""The integrator of delay, fractional, stochastic and spatial equations: fixed steps, one member after another.

These equations have a memory, so they are integrated from the start of the run, and changes switch on when they are
due. Under process noise each member is a sample path, with its own draw of the uncertain quantities.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME
from dynamics.forms.equations import Equations, Rows
from dynamics.forms.fixed_step import build_solver
from dynamics.forms.pulses import check_state_pulses, prepare_run
from dynamics.models.breakpoints import find_turning_points
from dynamics.models.experiments import Signal
from dynamics.models.forms import DELAY
from dynamics.results.system import NudgingData, System, SystemRun
from dynamics.simulation.changes import Changes
from dynamics.simulation.ensemble import MAX_PATH_COUNT, Ensemble, compute_error_factor
from dynamics.simulation.evaluator import MAX_VALUES_PER_BLOCK, Block, SystemEvaluator
from dynamics.simulation.solver import build_divergence_error

_MIN_PATH_COUNT = 200
_MAX_WORK = 2e7  # of all members together: beyond it the grid is not refined, and a band takes fewer paths
_GRID_TOLERANCE = 1e-3  # relative to the range of an output
_BATCH_SIZE = 50  # members whose curves are evaluated together
_NOISE_DRAW_COUNT = 12  # of the measurements that nudge the states
_NOISE_STEP = 1e-4  # in standard deviations of those measurements


def integrate_fixed_step(
    system: System,
    run: SystemRun,
    times: np.ndarray,
    positions: np.ndarray | None,
    outputs: Sequence[sp.Expr],
    changes: Changes,
    path_count: int,
    seed: int,
) -> Iterator[Block]:
    """Yield the ensemble's states at ascending `times`, on a grid that is refined until `outputs` converge."""
    assert system.form is not None
    if system.form.space and times[0] < run.start:
        raise InputError("A model in space cannot begin before its run does. Leave out --since.")
    positions = np.zeros(len(times)) if positions is None else positions
    # Sample paths restart from the filter's final states, since those take account of the data.
    is_resumed = (times >= run.end - 1e-9 * (run.end - run.start)) & bool(system.form.forcing)
    parts = [np.ones(len(times), bool)] if changes else [part for part in (~is_resumed, is_resumed) if part.any()]
    for part in parts:
        integrator = _FixedStepIntegrator(system, run, times[part], positions[part], changes, is_resumed[part][0])
        ensemble, states = integrator.integrate_ensemble(outputs, path_count, np.random.default_rng(seed))
        evaluator, block_length = SystemEvaluator(ensemble, changes), max(MAX_VALUES_PER_BLOCK // states[:, 0].size, 1)
        for first_row in range(0, states.shape[1], block_length):
            yield Block(evaluator, states[:, first_row : first_row + block_length])


@dataclass(frozen=True)
class _SmoothSignal(Signal):
    """An input that is a function of time. Only at `times` does it need a node."""

    function: Callable[[np.ndarray], np.ndarray]

    def at(self, times: np.ndarray | float) -> np.ndarray:
        return self.function(np.asarray(times, float))

    @property
    def breaks(self) -> np.ndarray:
        return self.times


class _FixedStepIntegrator:
    """Integrates from the run's initial states, or from its final states if `is_resumed`."""

    def __init__(
        self,
        system: System,
        run: SystemRun,
        times: np.ndarray,
        positions: np.ndarray,
        changes: Changes,
        is_resumed: bool,
    ):
        self.system, self.run, self.times, self.positions, self.is_resumed = system, run, times, positions, is_resumed
        self.evaluator = SystemEvaluator(Ensemble(system, run), changes)
        begin = float(times[0])
        start = min(run.end if is_resumed else run.start, begin)
        change_time = begin if begin > start else None
        doses = _resolve_doses(self.evaluator, change_time)
        dose_indices = {kind: index for index, kind in enumerate(dict.fromkeys(kind for _, kind in doses))}
        self.equations = replace(_build_equations(self.evaluator, change_time, is_resumed), doses=list(dose_indices))

        self.inputs = self.evaluator.inputs.copy()
        if change_time is not None:
            for name, table in changes.inputs.items():
                later_times = np.r_[begin, table.times[table.times > begin]]
                self.inputs[name] = run.inputs[name].with_later_values(later_times, table.signal.at(later_times)).signal
        turning_points = [find_turning_points(curve.times, curve.values) for curve in system.curves.values()]
        self.curve_breakpoints = np.concatenate([self.evaluator.ensemble.data_span, *turning_points])

        empty = np.empty(0)
        self.nudging = run.guide or NudgingData(empty, empty, np.empty((0, len(system.observed))), empty)
        is_used = self.nudging.times <= (begin if changes else times[-1])
        self.noise_draw_count = _NOISE_DRAW_COUNT if is_used.any() else 0
        measured = Rows(
            start,
            self._list_inputs(self.evaluator.ensemble)[0],
            self.nudging.times[is_used],
            self.nudging.positions[is_used],
            self.nudging.values[is_used],
            doses=[(time, dose_indices[kind]) for time, kind in doses],
        )
        self.rows, self.output_rows = measured.insert_blank_rows(times, positions)

    def integrate_ensemble(
        self, outputs: Sequence[sp.Expr], path_count: int, random: np.random.Generator
    ) -> tuple[Ensemble, np.ndarray]:
        """Return the ensemble and its states, shaped (states, times, members)."""
        system, run = self.system, self.run
        _, initial_indices, final_indices, _ = system.split_values(np.arange(len(run.values)))
        factor = compute_error_factor(system, run, (initial_indices if self.is_resumed else final_indices).tolist())
        constants = self._stack_constants(self.evaluator.ensemble)[0]
        check_state_pulses(build_solver(self.equations), self.rows, constants)

        if self.equations.form.forcing:
            solver, solve, _, _ = self._refine_grid(outputs, constants, _MIN_PATH_COUNT)
            draw_count = max(int(np.clip(_MAX_WORK / solve.work, _MIN_PATH_COUNT, MAX_PATH_COUNT)), path_count)
            deviations = factor @ random.normal(size=(draw_count, factor.shape[1])).T
            ensemble = Ensemble(system, run, deviations, scheme="sampling")
            states = np.stack(self._solve_members(ensemble, range(draw_count), solver, solve, None, random), axis=2)
            self._check_finite(states)
            return ensemble, states

        source_count = factor.shape[1]
        solver, solve, estimate, comparison = self._refine_grid(
            outputs, constants, source_count + self.noise_draw_count
        )
        self._check_finite(estimate[..., None])
        # Two more sources of error: the noise of the measurements that nudge, and the grid.
        extra_steps = [*np.full(self.noise_draw_count, _NOISE_STEP * np.sqrt(_NOISE_DRAW_COUNT)), 1.0]
        ensemble = Ensemble.from_differences(system, run, factor, "forward", extra_steps)
        members = [estimate, *self._solve_members(ensemble, range(1, 1 + source_count), solver, solve)]
        for _ in range(self.noise_draw_count):
            data = self.rows.data + _NOISE_STEP * self.nudging.levels * random.normal(size=self.rows.data.shape)
            members.append(solve(constants, data)[self.output_rows].T)
        members.append(np.where(np.isfinite(comparison), comparison, estimate))
        return ensemble, np.stack(members, axis=2)

    def _refine_grid(
        self, outputs: Sequence[sp.Expr], constants: np.ndarray, member_count: int
    ) -> tuple[Any, Any, np.ndarray, np.ndarray]:
        """Halve the steps until `outputs` converge, or `member_count` solutions would take too much work.

        The fit's grid need not suit other constants, another start or a longer span. Returns the solver, its function
        for this run, the states (states, times), and those on the last other grid, which shows their error.
        """
        form = self.equations.form
        evaluate = self.evaluator.compile(self.evaluator.resolve(outputs), is_output=True)

        def solve_on_grid(halvings: int) -> tuple[Any, Any, np.ndarray, np.ndarray]:
            solver = build_solver(replace(self.equations, form=replace(form, halvings=halvings)))
            solve = prepare_run(solver, self.rows)
            states = solve(constants)[self.output_rows].T
            values = evaluate(self.times[:, None], states[..., None], positions=self.positions[:, None])
            return solver, solve, states, values[..., 0]

        halvings = form.halvings
        solver, solve, states, values = solve_on_grid(halvings)
        comparison = states
        while member_count and 4 * solve.work < _MAX_WORK:
            halvings += 1
            finer = solve_on_grid(halvings)
            _, finer_solve, comparison, finer_values = finer
            with np.errstate(all="ignore"):
                sizes = np.maximum(np.ptp(finer_values, axis=1), _GRID_TOLERANCE * np.abs(finer_values).max(axis=1))
                errors = np.sqrt(np.mean((finer_values - values) ** 2, axis=1))
            if (errors <= _GRID_TOLERANCE * sizes).all() or finer_solve.work * member_count > _MAX_WORK:
                break
            comparison = states
            solver, solve, states, values = finer
        return solver, solve, states, comparison

    def _solve_members(
        self, ensemble: Ensemble, indices: range, solver: Any, solve: Any, *arguments: Any
    ) -> list[np.ndarray]:
        """Return the states of the members at `indices`. `solve` is the `solver`'s function for the estimate."""
        constants, members = self._stack_constants(ensemble), []
        for first in range(0, len(indices), _BATCH_SIZE):
            batch = indices[first : first + _BATCH_SIZE]
            for index, inputs in zip(batch, self._list_inputs(ensemble.select_members(batch)), strict=True):
                has_perturbed_inputs = ensemble.time_deviations[:, index].any()
                solve_member = prepare_run(solver, replace(self.rows, inputs=inputs)) if has_perturbed_inputs else solve
                members.append(solve_member(constants[index], *arguments)[self.output_rows].T)
        return members

    def _stack_constants(self, ensemble: Ensemble) -> np.ndarray:
        """Return a row for each member: its constants, then the states to start from, before any dose."""
        if self.is_resumed:
            states = ensemble.final_states
        else:
            states = SystemEvaluator(ensemble, Changes()).compute_undosed_initial_states()
        return np.ascontiguousarray(np.vstack([ensemble.constants, states]).T)

    def _list_inputs(self, ensemble: Ensemble) -> list[list[Signal]]:
        """Return for each member its curves, the run's inputs, and its drifts and discrepancies."""

        @lru_cache(maxsize=4)  # the members mostly share their nodes
        def evaluate_members(times: bytes) -> list[np.ndarray]:
            t = np.frombuffer(times)[:, None]
            tables = [*ensemble.evaluate_curves(t), *ensemble.evaluate_parameter_errors(t)]
            return [np.broadcast_to(table, (len(t), ensemble.member_count)) for table in tables]

        def build_signal(index: int, member: int) -> Signal:
            def evaluate(times: np.ndarray) -> np.ndarray:
                return evaluate_members(times.tobytes())[index][:, member].reshape(times.shape)

            return _SmoothSignal(self.curve_breakpoints, np.empty(0), False, evaluate)

        curve_count, inputs = len(self.system.curves), []
        for member in range(ensemble.member_count):
            signals = [build_signal(index, member) for index in range(curve_count + len(self.evaluator.error_symbols))]
            inputs.append([*signals[:curve_count], *self.inputs.values(), *signals[curve_count:]])
        return inputs

    def _check_finite(self, states: np.ndarray) -> None:
        is_finite = np.isfinite(states).all(axis=(0, 2))
        if not is_finite.all():
            raise build_divergence_error(self.times[np.argmin(is_finite)])


def _resolve_doses(evaluator: SystemEvaluator, change_time: float | None) -> list[tuple[float, tuple[str, sp.Expr]]]:
    """Return each dose's time, with its state and resolved amount. Those before `change_time` are the fitted ones."""
    system, form = evaluator.system, evaluator.system.form
    assert form is not None
    if evaluator.changes.doses is not None and (form.space or form.forcing or form.orders):
        raise InputError(f"Doses together with {form.name} are not supported. Leave out --dose.")
    onset = -np.inf if change_time is None else system.find_change_onset(evaluator.ensemble.run, change_time)
    earlier = [
        (dose, system.substitute_known(dose.amount, evaluator.fitted_formulas))
        for dose in system.doses
        if dose.time < onset
    ]
    later = [(dose, evaluator.resolve([dose.amount])[0]) for dose in evaluator.doses if dose.time >= onset]
    return [(dose.time, (dose.state, amount)) for dose, amount in (*earlier, *later)]


def _build_equations(evaluator: SystemEvaluator, change_time: float | None, is_resumed: bool) -> Equations:
    """Return the equations with the changes from `change_time` on, or throughout if that is None.

    Their constants are the system's, then the states to start from.
    """
    system, changes = evaluator.system, evaluator.changes
    assert system.form is not None
    if changes.states and change_time is not None:
        raise InputError(f"With {system.form.name}, --start holds only at the start of the run. Leave out --since.")
    substitutions = evaluator.fitted_formulas | dict(changes.formulas)
    if change_time is not None:
        for name, new in changes.formulas.items():
            old = evaluator.fitted_formulas.get(name, system.known.get(name, sp.Symbol(name)))
            substitutions[name] = old + sp.Heaviside(TIME - change_time) * (new - old)

    def resolve(formula: sp.Expr) -> sp.Expr:
        return system.substitute_known(formula, substitutions)

    form = system.form.map_formulas(resolve)
    right_hand_sides = {state: resolve(formula) for state, formula in system.slopes.items()}
    _check_lags_and_orders(right_hand_sides.values(), list(form.orders.values()))
    if form.forcing:  # a sample path is only of first order
        form = replace(form, halvings=form.halvings + 1)

    initial_symbols = {state: sp.Symbol(f"_first_{state}") for state in system.slopes}
    initial = {} if form.space else dict(initial_symbols)
    if not is_resumed:
        initial |= {state: resolve(formula) for state, formula in system.initial.items()}
    initial |= {state: sp.Float(value) for state, value in changes.states.items()}
    constants = [*system.constants, *map(str, initial_symbols.values())]
    inputs = [*system.curves, *evaluator.inputs, *map(str, evaluator.error_symbols)]
    # A count would nudge only its own counter, which here is a running total and never resets.
    observables = [
        sp.S.Zero if system.is_counted(name) else system.substitute_known(formula)
        for name, formula in system.observed.items()
    ]
    return Equations(form, right_hand_sides, initial, constants, inputs, observables)


def _check_lags_and_orders(right_hand_sides: Iterable[sp.Expr], orders: Sequence[sp.Expr]) -> None:
    delays = sp.Tuple(*right_hand_sides).atoms(DELAY)
    lags = [delay.args[1] for delay in delays]
    if any(lag.is_negative for lag in lags) or any(order.is_number and not 0 < order <= 1 for order in orders):
        raise InputError("A lag cannot be negative, and an order lies above 0 and up to 1. Set another value.")
    if sp.Tuple(*orders, *lags).has(TIME):
        raise InputError("A lag or an order cannot change during a run. Set it to a number, and leave out --since.")
    if not all(delay.args[0].is_Symbol for delay in delays):
        raise InputError("An input that is delayed cannot be set. Give its values with --inputs.")
