"""Delay, fractional and stochastic equations: their formulas and time grids, for the kernel in `trapezoidal`."""

from __future__ import annotations

import itertools
import math

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, differentiate, substitute_values
from dynamics.forms.equations import MIDDLE, STEP, Equations, Rows, average_jumps, build_nodes, sample_inputs
from dynamics.forms.trapezoidal import FIRST_STATE, LOG_RATE_SPACING, Plan, evaluate_program, integrate_trapezoidal
from dynamics.models.forms import DELAY
from dynamics.shooting.machine_code import compile_program

_GRADED_MESH = 2.0 ** -np.arange(0.5, 30, 0.5)  # fractions of the span: a fractional solution is singular at its start


class TrapezoidalSolver:
    """A solution is shaped (rows, quantities).

    The quantities are the states; and if `is_filtered`, also their variances, the observables and the observables'
    standard deviations. All are as predicted from the earlier rows.
    """

    def __init__(self, equations: Equations):
        self.equations, form, states = equations, equations.form, equations.states
        self.is_filtered = bool(form.forcing and equations.noise_scales)
        delays = sorted(sp.Tuple(*equations.slopes.values()).atoms(DELAY), key=sp.default_sort_key)
        delayed = {delay: sp.Symbol(f"_past_{index}") for index, delay in enumerate(delays)}
        stored = [*equations.slopes, *equations.inputs]
        self.delay_sources = np.array([stored.index(delay.args[0].name) for delay in delays], np.int64)
        self.has_history = np.array([delay.args[0].name in form.history for delay in delays], bool)
        self.has_fitted_start = np.array([str(value).startswith("_start") for value in equations.initial_states])
        self.dosed_states = np.array([stored.index(state) for state, _ in equations.doses], np.int64)
        self.counter_states = np.array([stored.index(state) for state in equations.counters], np.int64)

        pairs = itertools.product(states, states) if self.is_filtered else ()
        covariances = {pair: sp.Symbol(f"_covariance_{index}") for index, pair in enumerate(pairs)}
        expected_drifts = [
            sp.Add(rhs, *(differentiate(differentiate(rhs, a), b) * entry / 2 for (a, b), entry in covariances.items()))
            for rhs in equations.slopes.values()
        ]
        histories = [form.history.get(delay.args[0].name, sp.S.Zero) for delay in delays]
        self.formulas = (
            *(average_jumps(drift.xreplace(delayed), [*states, *delayed.values()]) for drift in expected_drifts),
            *(form.forcing.get(name, sp.S.Zero) for name in equations.slopes),
            *(form.orders.get(name, sp.S.One) for name in equations.slopes),
            *equations.initial_states,
            *(delay.args[1] for delay in delays),
            # To evaluate a history, the kernel puts its time in the slot of the delayed value.
            *(
                substitute_values(history, {TIME: slot})
                for history, slot in zip(histories, delayed.values(), strict=True)
            ),
            *equations.observables,
            *equations.noise_scales,
            *(amount for _, amount in equations.doses),
        )
        names = (*equations.inputs, *equations.columns, *equations.constants)
        self.slots = (TIME, MIDDLE, STEP, *states, *delayed.values(), *covariances.values(), *map(sp.Symbol, names))

    def prepare_run(self, rows: Rows) -> TrapezoidalRun:
        return TrapezoidalRun(self, rows)


class TrapezoidalRun:
    """One run, which a call integrates under given constants. `nodes` and `path` are those of the last call."""

    def __init__(self, solver: TrapezoidalSolver, rows: Rows):
        equations, form, state_count = solver.equations, solver.equations.form, len(solver.equations.slopes)
        self.solver, self.rows, self.schedule = solver, rows, rows.to_schedule(equations)
        self.first_constant = len(solver.slots) - len(equations.constants)
        state_slots = range(FIRST_STATE, FIRST_STATE + state_count)
        self.program = compile_program(
            solver.formulas, solver.slots, state_slots, frozenset(range(self.first_constant))
        )
        self.covariance = np.zeros((state_count, state_count))
        self.dose_times = self.schedule.dose_times

        stops = rows.times
        if form.orders:
            stops = np.r_[stops, rows.start + (rows.times[-1] - rows.start) * _GRADED_MESH]
        self.fixed_nodes = build_nodes(self.schedule, stops, form.step, form.halvings)
        self._set_nodes(self.fixed_nodes)
        self.work = len(self.nodes) * (1 + len(self.plan.decay_rates) // 30)
        self.lags = np.empty(0)  # for which `nodes` holds the delayed jumps

    def _set_nodes(self, nodes: np.ndarray) -> None:
        solver, rows, schedule = self.solver, self.rows, self.schedule
        form, state_count = solver.equations.form, len(self.covariance)
        decay_rates = np.empty(0)
        if form.orders:
            slowest, fastest = 1e-6 / np.ptp(nodes), 40 / np.diff(nodes).min()
            decay_rates = np.exp(np.arange(math.log(slowest), math.log(fastest), LOG_RATE_SPACING))
        inputs = sample_inputs(rows.inputs, nodes)
        row_inputs = np.array([*(signal.at(rows.times) for signal in rows.inputs), *rows.columns])
        self.nodes = nodes
        self.plan = Plan(
            nodes=nodes,
            inputs=inputs,
            delay_sources=solver.delay_sources,
            has_history=solver.has_history,
            has_fitted_start=solver.has_fitted_start,
            decay_rates=decay_rates,
            row_nodes=np.searchsorted(nodes, rows.times),
            row_inputs=row_inputs.reshape(-1, len(rows.times)).T.copy(),
            gains=rows.compute_nudging_gains(form.pull),
            is_filtered=solver.is_filtered,
            dose_nodes=np.searchsorted(nodes, self.dose_times),
            dose_counts=schedule.dose_counts[schedule.dose_counts.any(axis=1)],
            dosed_states=solver.dosed_states,
            reset_nodes=np.searchsorted(nodes, schedule.reset_times),
            is_reset=schedule.is_reset,
            counter_states=solver.counter_states,
        )
        self.path = np.zeros((len(nodes), state_count + len(rows.inputs)))
        # A jump in an input is stored as its midpoint, which keeps its time when it is read with a delay.
        self.path[:, state_count:] = (np.r_[inputs[:1, 0], inputs[:, 1]] + np.r_[inputs[:, 0], inputs[-1:, 1]]) / 2

    def _add_delayed_jumps(self, slots: np.ndarray) -> None:
        """Add a node one lag after the start and after each dose, since a step across a jump is of first order.

        The other nodes stay fixed, so the solution is continuous in the lags.
        """
        first_lag, start, end = 4 * len(self.covariance), self.schedule.start, self.schedule.end
        lags = evaluate_program(self.program, slots)[first_lag : first_lag + len(self.solver.delay_sources)]
        if np.array_equal(lags, self.lags):
            return
        self.lags = lags
        times = np.add.outer(np.r_[start, self.dose_times], lags)
        self._set_nodes(np.union1d(self.fixed_nodes, times[(times > start) & (times < end)]))

    def __call__(
        self, constants: np.ndarray, data: np.ndarray | None = None, random: np.random.Generator | None = None
    ) -> np.ndarray:
        """Return the solution, or with `random` a sample path. A filter sets `covariance`, of the last states."""
        state_count, slots = len(self.covariance), np.zeros(self.program.slots)
        slots[self.first_constant : self.first_constant + len(constants)] = constants
        if len(self.dose_times):
            self._add_delayed_jumps(slots)
        increments = random.standard_normal((len(self.nodes), state_count)) if random else np.empty((0, state_count))
        row_count, observable_count = self.rows.data.shape
        quantity_count = 2 * (state_count + observable_count) if self.plan.is_filtered else state_count
        out = np.full((row_count, quantity_count), np.nan)
        data = np.ascontiguousarray(self.rows.data if data is None else data)
        integrate_trapezoidal(self.program, self.plan, slots, data, increments, self.path, self.covariance, out)
        return out
