"""The input of the fixed-step solvers: closed equations, the rows of one run, and its time grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import FitError
from dynamics.expressions import TIME, add_switch_guards, differentiate, substitute_values
from dynamics.models.experiments import Signal
from dynamics.models.forms import EquationClass
from dynamics.models.schedule import RunSchedule, build_schedule

MIDDLE, STEP = sp.symbols("_middle _step")  # the midpoint and the length of the current time step
_MAX_STEP_COUNT = 20_000_000


@dataclass(frozen=True)
class Equations:
    """Equations with every known parameter substituted. Only delay equations take `doses` and `counters`."""

    form: EquationClass
    slopes: Mapping[str, sp.Expr]  # state -> its right-hand side
    initial: Mapping[str, sp.Expr]  # in space, a state that is left out starts from its first measured profile
    constants: Sequence[str]
    inputs: Sequence[str]
    observables: Sequence[sp.Expr]
    noise_scales: Sequence[sp.Expr] = ()  # of the observables; only a Kalman filter needs them
    columns: Sequence[str] = ()  # that the noise scales use
    doses: Sequence[tuple[str, sp.Expr]] = ()  # the state and the amount of each
    counters: Sequence[str] = ()  # the states that `Rows.resets` sets to zero

    @property
    def states(self) -> list[sp.Symbol]:
        return list(map(sp.Symbol, self.slopes))

    @property
    def initial_states(self) -> list[sp.Expr]:
        """Each state's initial value, with those of the other states that it uses substituted."""
        values = {state: self.initial.get(state.name, sp.S.Zero) for state in self.states}
        while any(value.free_symbols & values.keys() for value in values.values()):
            values = {state: substitute_values(value, values) for state, value in values.items()}
        return list(values.values())


@dataclass(frozen=True)
class Rows:
    """The output points of one run, in order of time and then of position, and the measurements at them."""

    start: float
    inputs: Sequence[Signal]
    times: np.ndarray
    positions: np.ndarray
    data: np.ndarray  # (rows, observables), NaN where blank
    columns: Sequence[np.ndarray] = field(default_factory=list)
    breakpoints: np.ndarray = field(default_factory=lambda: np.empty(0))  # extra nodes, which resolve pulses
    doses: Sequence[tuple[float, int]] = ()  # times, each with an index into `Equations.doses`
    resets: Sequence[np.ndarray] = ()  # for each of `Equations.counters`, the times just after which it is zero

    def insert_blank_rows(self, times: np.ndarray, positions: np.ndarray) -> tuple[Rows, np.ndarray]:
        """Return the rows with blank ones inserted, after any at the same time, and the indices of the new rows."""
        all_times = np.r_[self.times, times]
        order = np.argsort(all_times, kind="stable")
        rows = replace(
            self,
            times=all_times[order],
            positions=np.r_[self.positions, positions][order],
            data=np.vstack([self.data, np.full((len(times), self.data.shape[1]), np.nan)])[order],
            columns=[np.r_[column, np.zeros(len(times))][order] for column in self.columns],
        )
        return rows, np.argsort(order)[len(self.times) :]

    def compute_nudging_gains(self, nudging_rate: float) -> np.ndarray:
        """Return the fraction of its residual by which each row moves the states: 1 - exp(-rate * time since data)."""
        measured_times = np.unique(np.r_[self.start, self.times[np.isfinite(self.data).any(axis=1)]])
        previous_times = measured_times[(np.searchsorted(measured_times, self.times) - 1).clip(0)]
        return np.asarray(-np.expm1(-nudging_rate * (self.times - previous_times)))

    def to_schedule(self, equations: Equations) -> RunSchedule:
        """Return the schedule up to the last row. It spans one step if every row is at the start time."""
        end = self.times[-1] if self.times[-1] > self.start else self.start + equations.form.step
        return build_schedule(
            self.start,
            end,
            self.inputs,
            doses=self.doses,
            dose_count=len(equations.doses),
            resets=self.resets or [np.empty(0) for _ in equations.counters],
            breakpoints=self.breakpoints,
        )


def build_nodes(schedule: RunSchedule, stops: np.ndarray, step: float, halvings: int) -> np.ndarray:
    """Return the ends of all time steps, which include `stops` and the schedule's breakpoints."""
    stops = np.union1d(stops.clip(schedule.start, schedule.end), schedule.breakpoints)
    step_counts = np.ceil(np.diff(stops) / step - 1e-3).clip(1) * 2**halvings
    if step_counts.sum() > _MAX_STEP_COUNT:
        raise FitError(
            f"The model needs over {_MAX_STEP_COUNT:,} steps to reach t = {schedule.end:.6g}. Take a shorter span."
        )
    return np.unique(np.interp(np.arange(step_counts.sum() + 1), np.r_[0, step_counts.cumsum()], stops))


def sample_inputs(inputs: Sequence[Signal], nodes: np.ndarray) -> np.ndarray:
    """Return the inputs just after the start of each step and just before its end, shaped (steps, 2, inputs)."""
    values = np.zeros((len(nodes) - 1, 2, len(inputs)))
    for index, signal in enumerate(inputs):
        values[:, :, index] = signal.at(np.c_[nodes[:-1], nodes[:-1] if signal.held else nodes[1:]])
    return values


def average_jumps(
    formula: sp.Expr, states: Sequence[sp.Symbol], along: sp.Symbol = TIME, middle: Any = MIDDLE, width: Any = STEP
) -> sp.Expr:
    """Replace each jump in the coordinate `along` by its mean over the step or cell with this `middle` and `width`.

    That keeps the order of convergence, and makes the solution differentiable in the position of the jump.
    """
    means = {}
    for jump in formula.atoms(sp.Heaviside, sp.sign):
        argument = jump.args[0]
        if not argument.has(*states) and (rate := differentiate(argument, along)) != 0 and not rate.has(along):
            offset = argument.xreplace({along: middle}) / (sp.Abs(rate, evaluate=False) * width)
            sign = sp.Min(sp.Max(2 * offset, -1, evaluate=False), 1, evaluate=False)
            means[jump] = sign if isinstance(jump, sp.sign) else (1 + sign) / 2
        elif along == TIME and argument.has(TIME) and not argument.has(*states):
            # By the secant over each half of the step, which is exact where the nodes lie on the roots.
            samples = [substitute_values(argument, {TIME: middle + offset * width}) for offset in (-0.5, 0, 0.5)]
            sign = sum(
                (first + last) / (sp.Abs(first, evaluate=False) + sp.Abs(last, evaluate=False) + 1e-300) / 2
                for first, last in pairwise(samples)
            )
            means[jump] = sign if isinstance(jump, sp.sign) else (1 + sign) / 2
    if means and along == TIME:
        return add_switch_guards(formula, lambda jump, _: means.get(jump))
    return formula.xreplace(means)
