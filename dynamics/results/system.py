"""The answer as a closed system: all that forecasts and exports need, and part of the saved format.

Every name here is a safe identifier, except for the keys of `observed`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, Literal

import numpy as np
from sympy import Expr, Symbol

from dynamics.expressions import parse_formula, substitute_values
from dynamics.models.definition import Dosing, InfusionChannel, Model
from dynamics.models.experiments import Experiment, Signal
from dynamics.models.forms import EquationClass
from dynamics.models.smoothing import DEFAULT_RAMP_WIDTH
from dynamics.statistics.estimates import RunCovariance

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.models.problem import Problem

_DOSE_SHIFT = 1e-8  # of a run's span: bounds the shift that orders a dose before a sample at the same time
_JUMP_DURATION = 1e-6  # of a linear input's span: the ramp that stands for a jump to new values


@dataclass(frozen=True)
class Tabulated:
    """A function of time given by a table. Beyond the table, it keeps its end values."""

    times: np.ndarray
    values: np.ndarray
    between: Literal["hold", "linear", "smooth"]

    @classmethod
    def from_signal(cls, signal: Signal) -> Tabulated:
        """Return a measured input, without the rows at which it neither jumps nor changes its gradient."""
        is_kept = np.isin(signal.times, [signal.times[0], *signal.breaks, signal.times[-1]])
        return cls(signal.times[is_kept], signal.values[is_kept], "hold" if signal.held else "linear")

    @property
    def signal(self) -> Signal:
        return Signal(self.times, self.values, self.between == "hold")

    def with_later_values(self, times: np.ndarray, values: np.ndarray) -> Tabulated:
        """Return this input before the first of ascending `times`, and `values` from there on."""
        is_last = np.diff(times, append=np.inf) > 0  # of two rows at one time the later one holds, as in a fit
        earlier_times = self.times[self.times < times[0]]
        if self.between == "linear" and self.times[0] < times[0] <= self.times[-1]:
            # Without this knot, the interpolation towards values[0] would begin at the previous knot.
            earlier_times = np.union1d(earlier_times, times[0] - _JUMP_DURATION * np.ptp(self.times))
        earlier_values = self.signal.at(earlier_times)
        return Tabulated(np.r_[earlier_times, times[is_last]], np.r_[earlier_values, values[is_last]], self.between)


@dataclass(frozen=True)
class Dose:
    """A jump in a state. A sample at the same time comes before it, unless that is the run's start.

    A reset is a dose whose amount depends on the states. Simultaneous doses all use the states from before them.
    """

    state: str
    time: float
    amount: Expr


@dataclass(frozen=True)
class Infusion:
    """Infusions into `state` with a given rate. Each lasts `factor` times its duration in one of the `channels`."""

    state: str
    factor: Expr
    channels: tuple[InfusionChannel, ...]


@dataclass(frozen=True)
class NudgingData:
    """Measurements that nudge a run's states, as in its fit. `values` has a column for each observed quantity."""

    times: np.ndarray
    positions: np.ndarray
    values: np.ndarray
    levels: np.ndarray  # the noise's standard deviation in each column


@dataclass(frozen=True)
class SystemRun:
    """One run of the system.

    `values` holds the constants, the states at `start` and the states at `end`. `covariance` is of these, followed
    by each curve and then each discrepancy at the system's `knots`. The states at `start` include the doses at that
    time, unless one of those is a reset, which could not be subtracted again.
    """

    name: str
    start: float
    end: float
    values: np.ndarray
    covariance: np.ndarray
    inputs: dict[str, Tabulated] = field(default_factory=dict)
    doses: tuple[Dose, ...] = ()  # beside the system's, which all runs share
    guide: NudgingData | None = None
    initial: dict[str, Expr] = field(
        default_factory=dict
    )  # its initial formulas, if other runs start from a steady state

    @staticmethod
    def from_exact_values(times: np.ndarray, values: np.ndarray, inputs: dict[str, Tabulated]) -> SystemRun:
        """Return a run from the first to the last of `times`, whose `values` have no errors."""
        return SystemRun("", float(times[0]), float(times[-1]), values, np.zeros((len(values), len(values))), inputs)


@dataclass(frozen=True, kw_only=True)
class System:
    """Equations with everything that a simulation needs. The names of the fields are fixed by the saved format."""

    slopes: dict[str, Expr]  # the right-hand side of each state
    observed: dict[str, Expr]  # by the names of the result's measurements
    constants: tuple[str, ...]  # those that were fitted, including those of the curves' formulas
    known: dict[str, Expr] = field(default_factory=dict)  # given or found; each uses only those before it
    curves: dict[str, Tabulated] = field(default_factory=dict)  # those that have no formula
    knots: tuple[float, ...] = ()
    initial: dict[str, Expr] = field(default_factory=dict)
    doses: tuple[Dose, ...] = ()
    infusions: tuple[Infusion, ...] = ()  # their channels are inputs, and already terms of the `slopes`
    counters: tuple[str, ...] = ()  # states that count from one row to the next
    freedom: float | None = None  # degrees of freedom of Student's t; None if the noise scale was known
    courses: tuple[SystemRun, ...]  # the fitted runs
    drifts: dict[str, float] = field(default_factory=dict)  # sd of an undetected change by the end of the data
    # Formulas that may be wrong. A discrepancy of zero is added to each, with errors at the knots. The table gives the
    # sd of its further change by the time since the end of the data.
    discrepancies: dict[str, Tabulated] = field(default_factory=dict)
    network: System | None = None  # a neural right-hand side to integrate instead, since no formula matches it
    form: EquationClass | None = None  # None if the equations are ordinary
    # Of the ramp that replaces a step in a state, relative to the size of its argument. With 0, steps stay as written.
    ramp_width: float = DEFAULT_RAMP_WIDTH

    def split_values(self, values: np.ndarray) -> list[np.ndarray]:
        """Split the rows of `values` into the constants, initial states, final states, and curves at the knots."""
        return np.split(values, len(self.constants) + len(self.slopes) * np.arange(3))

    def find_start_resets(self, run: SystemRun) -> tuple[Dose, ...]:
        """Return the doses at `run.start` whose amounts depend on the states."""
        states = [Symbol(name) for name in self.slopes]
        return tuple(dose for dose in run.doses if dose.time == run.start and dose.amount.has(*states))

    def find_change_onset(self, run: SystemRun, time: float) -> float:
        """Return when changes at `time` take effect: before any dose that is timed just ahead of a sample there."""
        tolerance = _DOSE_SHIFT * (run.end - run.start) + 16 * math.ulp(time)
        earliest = max(time - tolerance, run.start)
        return min((dose.time for dose in self.doses if earliest < dose.time < time), default=time)

    def is_counted(self, measurement: str) -> bool:
        """Whether a measured quantity is an increase since the row before."""
        return measurement in self.observed and self.observed[measurement].has(*map(Symbol, self.counters))

    def substitute_known(self, formula: Expr, replacements: Mapping[str, Expr] | None = None) -> Expr:
        """Return `formula` with the known parameters written out. `replacements` override parameters."""
        return _substitute_known(formula, tuple(self.known.items()), tuple((replacements or {}).items()))


@lru_cache(maxsize=1024)  # each run of a table has the same formulas
def _substitute_known(
    formula: Expr, known: tuple[tuple[str, Expr], ...], replacements: tuple[tuple[str, Expr], ...]
) -> Expr:
    changes = {Symbol(name): value for name, value in replacements}
    for name, definition in reversed(known):
        formula = substitute_values(formula, {Symbol(name): changes.get(Symbol(name), definition)})
    return substitute_values(formula, changes)


def build_system(problem: Problem, run_covariances: Sequence[RunCovariance], curves: Mapping[str, Tabulated]) -> System:
    """Return the system of a model with no open term. `curves` holds the varying parameters that have no formula."""
    model, table, first = problem.model, problem.table, run_covariances[0]

    def build_run(run: Experiment, estimates: RunCovariance) -> SystemRun:
        inputs, doses = build_input_tables(model, run.inputs), list_run_doses(model, run)
        return SystemRun(run.name, run.start, run.end, estimates.values, estimates.covariance, inputs, doses)

    shared_doses = [
        Dose(dose.state, table.parse_time(time), dose.amount) for dose in _list_shared_doses(model) for time in dose.at
    ]
    return System(
        slopes=dict(model.equations),
        observed={model.symbols.get(series.name, series.name): series.formula for series in problem.series},
        constants=first.names,
        known=_parse_known_parameters(model),
        curves={name: curves[name] for name in first.curves},
        knots=first.knots,
        initial=dict(model.initial),
        doses=tuple(shared_doses),
        infusions=tuple(Infusion(dose.state, dose.factor, dose.channels) for dose in model.doses if dose.channels),
        counters=model.counters,
        form=model.form,
        freedom=first.residual_dof if math.isfinite(first.residual_dof) else None,
        courses=tuple(map(build_run, problem.runs, run_covariances)),
    )


def _list_shared_doses(model: Model) -> list[Dosing]:
    """Return the boluses that all runs receive at the same times."""
    doses = (dose for index, dose in enumerate(model.doses) if not model.is_reset_dose(index))
    return [dose for dose in doses if not (dose.column or dose.infusion or dose.sampled_after)]


def list_run_doses(model: Model, run: Experiment) -> tuple[Dose, ...]:
    """Return the doses of `run` that the system's shared ones do not cover."""
    shared, doses = _list_shared_doses(model), []
    for time, index in run.all_doses:
        dose = model.doses[index]
        if dose not in shared and time >= run.start:
            doses.append(Dose(dose.state, time, dose.amount))
    return tuple(doses)


def build_input_tables(model: Model, signals: Sequence[Signal]) -> dict[str, Tabulated]:
    return dict(zip(model.inputs, map(Tabulated.from_signal, signals), strict=True))


def _parse_known_parameters(model: Model) -> dict[str, Expr]:
    """Return them as the user wrote them, so that changing one also changes those that are defined by it."""
    symbols = {name: Symbol(identifier) for identifier, name in model.symbols.items()}
    known = dict(model.known)
    for name, entry in model.document.get("parameters", {}).items():
        if isinstance(entry, str):
            known[symbols[name].name] = parse_formula(entry, symbols)
    dependencies = {name: set(map(str, formula.free_symbols)) & set(known) for name, formula in known.items()}
    return {name: known[name] for name in TopologicalSorter(dependencies).static_order()}
