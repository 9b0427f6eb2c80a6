"""The result of any job. Its fields are those of result.json, format 1: add to them, but never rename or remove one.

Dicts are keyed by the user's names. Formulas use the safe identifiers that `Record.symbols` lists.
A number that is not finite is None, or NaN within an array; both are saved as null.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
from sympy import Expr

from dynamics.errors import InputError, suggest_name
from dynamics.models.reactions import quote_species
from dynamics.results.system import System, SystemRun
from dynamics.statistics.estimates import Band, Estimate
from dynamics.statistics.metrics import ErrorMetrics
from dynamics.tables.zones import TimeZone, format_timestamp

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.table import Table

FORMAT = 1
_MAX_REPEATED_SPECIES = 3  # a larger stoichiometric coefficient is written as a number

SolverName = Literal["collocation", "shooting"]
Status = Literal["converged", "out-of-budget", "failed", "evaluated"]
Adequacy = Literal["within-noise", "approximate", "poor"]
Verdict = Literal["varying", "constant", "undetermined"]
Mark = Literal["supported", "ambiguous", "approximate", "unexplained"]
MARKS = get_args(Mark)  # best first


@dataclass(frozen=True)
class FrontEntry:
    """A formula on the Pareto front: no smaller one is as accurate."""

    formula: Expr
    size: float
    relative_error: float | None


@dataclass(frozen=True)
class Parameter:
    """A constant has the first three fields. A curve has a `verdict`, and the first three too if it is constant."""

    value: float | None = None
    std_error: float | None = None
    interval: tuple[float | None, float | None] | None = None
    confounded_with: tuple[str, ...] = ()
    verdict: Verdict | None = None
    formula: Expr | None = None  # None if no short formula holds
    rivals: tuple[Expr, ...] = ()
    template: Expr | None = None  # the formula with `constants` in place of its numbers
    constants: dict[str, Parameter] = field(default_factory=dict)
    search: str | None = None
    relative_error: float | None = None  # of the formula, against the network's curve
    uninformed: tuple[tuple[float, float], ...] = ()  # time intervals on which the data carry no information
    front: tuple[FrontEntry, ...] = ()
    profile: tuple[tuple[float, float], ...] = ()  # values, each with the rise in deviance when it is fixed there
    spread: float | None = None  # of a random constant: the sd between runs, of its logarithm if it is log-normal
    spread_interval: tuple[float | None, float | None] | None = None
    shrinkage: float | None = None  # 0 if each run's value is set by its data, and 1 if by the population


@dataclass(frozen=True)
class Minimum:
    """An optimum, and how many starts reached it."""

    log_likelihood: float
    starts: int
    constants: dict[str, float]


@dataclass(frozen=True)
class Evidence:
    """The support for a discovered or distilled formula."""

    mark: Mark
    rivals: tuple[Expr, ...]
    search: str
    relative_error: float | None  # against the network's derivatives, or against a distilled target
    reason: str
    template: Expr
    constants: dict[str, Parameter]
    front: tuple[FrontEntry, ...]


@dataclass(frozen=True)
class Reaction:
    """One reaction of a mechanism. A species changes at `rate` times its count in `products` less `reactants`."""

    reaction: str  # as `format_reaction` writes it
    reactants: dict[str, int]
    products: dict[str, int]
    rate: Expr
    template: Expr  # `rate` with `constants` in place of its numbers
    constants: dict[str, Parameter]
    mark: Mark | None = None  # None if the user gave the reaction
    reason: str = ""


def format_reaction(reactants: dict[str, int], products: dict[str, int]) -> str:
    """Return text such as "A + A -> B". An empty side, which stands for unmeasured species, is written 0.

    The text is a valid key of a model file's [reactions], so a name such as `3-PG` is in backticks.
    """

    def format_species(name: str, count: int) -> str:
        if count > _MAX_REPEATED_SPECIES:
            return f"{count} {quote_species(name)}"
        return " + ".join([quote_species(name)] * count)

    sides = ([format_species(name, count) for name, count in side.items() if count] for side in (reactants, products))
    return " -> ".join(" + ".join(side) or "0" for side in sides)


@dataclass(frozen=True)
class RivalSystem:
    """A complete system that the data do not rule out."""

    equations: dict[str, Expr]
    gap: float  # its score minus the answer's, in nats
    reactions: tuple[str, ...] = ()  # its mechanism, if reactions were sought


@dataclass(frozen=True)
class ConservedTotal:
    """A weighted sum of states that stays constant."""

    formula: Expr
    values: tuple[float, ...]  # in each run


@dataclass(frozen=True)
class Truth:
    """Relative L2 errors against a formula that the user knows to be true."""

    formula: Expr
    formula_error: float | None
    network_error: float | None


@dataclass(frozen=True)
class Misfit:
    """Error metrics of a prediction against the data."""

    mae: float | None
    mse: float | None
    rmse: float | None
    relative_l2: float | None


@dataclass(frozen=True)
class Measurement:
    """A measured quantity beside the answer's prediction of it, at the table's rows."""

    label: str
    data: np.ndarray
    predicted: np.ndarray
    errors: Misfit
    noise: dict[str, str | float | None] = field(default_factory=dict)
    other_errors: dict[str, Misfit] = field(default_factory=dict)  # "formulas": with formulas for the curves
    typical: np.ndarray | None = None  # of a population: the prediction from its typical values


@dataclass(frozen=True)
class PredictiveCheck:
    """Percentiles of one series in bins of time, beside their range over studies simulated from the population."""

    percentiles: tuple[int, ...]
    times: np.ndarray
    observed: tuple[np.ndarray, ...]
    simulated: tuple[Band, ...]


@dataclass(frozen=True)
class Data:
    """The columns that the job used, sorted by run and time. Distillation has no times."""

    source: str
    columns: dict[str, np.ndarray]
    time_name: str | None = None
    time_unit: str = ""
    origin: str | None = None  # the date from which times count in days, with its UTC offset if it has one
    times: np.ndarray | None = None
    run_name: str | None = None
    run_names: tuple[str, ...] = ()
    run_index: np.ndarray | None = None
    steps: tuple[str, ...] = ()  # how the table's rows were chosen or reshaped
    space_name: str | None = None
    positions: np.ndarray | None = None
    zone: TimeZone | None = None  # None if it was not recorded; `origin` is then in UTC

    @staticmethod
    def from_table(table: Table, names: Iterable[str]) -> Data:
        """Keep only the columns in `names`: results get shared, and the other columns may be private."""
        return Data(
            source=get_file_name(table.source),
            columns={name: table.get_values_or_limits(name) for name in names},
            time_name=table.time_name,
            time_unit=table.time_unit,
            origin=None
            if table.origin is None
            else format_timestamp(table.origin.to_pydatetime(warn=False), table.zone),
            zone=table.zone,
            times=table.times,
            run_name=table.run_name,
            run_names=table.run_names,
            run_index=table.run_index,
            steps=table.steps,
        )

    def to_user_times(self, times: np.ndarray) -> np.ndarray:
        """Return `times` as the user wrote them: dates in the table's local time, if they were dates."""
        if self.origin is None:
            return times
        from dynamics.tables.dates import convert_to_dates

        return convert_to_dates(self.origin, times, self.zone)


@dataclass(frozen=True)
class Run:
    """One experiment on a grid fine enough to plot."""

    name: str
    times: np.ndarray
    start: dict[str, Parameter]
    states: dict[str, np.ndarray]  # from integrating the answer
    predicted: dict[str, np.ndarray]  # each measurement along `states`
    bands: dict[str, Band] = field(default_factory=dict)  # the network's states
    with_formulas: dict[str, np.ndarray] = field(default_factory=dict)  # `predicted`, with formulas for the curves
    positions: np.ndarray | None = None  # in space, one for each of `times`, which then repeat


@dataclass(frozen=True)
class DenseCurve:
    """A parameter's curve on a grid fine enough to plot."""

    times: np.ndarray
    band: Band
    formula: np.ndarray | None


@dataclass(frozen=True)
class HeldRun:
    """The prediction for one run's held-out rows, on a grid fine enough to plot."""

    name: str
    times: np.ndarray
    predicted: dict[str, Band]
    positions: np.ndarray | None = None


@dataclass(frozen=True)
class Holdout:
    """The rows that the job never saw, beside its predictions of them."""

    rule: str
    times: np.ndarray
    run_names: tuple[str, ...]
    run_index: np.ndarray
    measurements: dict[str, Measurement]
    runs: tuple[HeldRun, ...]
    positions: np.ndarray | None = None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Record:
    """The result of a job. The solvers fill it, and saving, text, report, forecast and export only read it."""

    format: int = FORMAT
    kind: Literal["fit", "discover", "distil"]
    status: Status
    message: str = ""
    adequacy: Adequacy | None = None
    log_likelihood: float | None = None
    autocorrelation_gain: float | None = None  # the part of it that is due to AR(1) noise; None if saved by 0.3.0
    log_prior: float | None = None
    solver: SolverName | None = None  # the one that gave the answer; None if saved by 0.3.0, or without a model
    aic: float | None = None
    bic: float | None = None
    minima: tuple[Minimum, ...] = ()
    notes: tuple[str, ...]
    symbols: dict[str, str]
    equations: dict[str, Expr]
    evidence: dict[str, Evidence] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    known: dict[str, Expr] = field(default_factory=dict)
    correlations: dict[str, dict[str, float | None]] = field(default_factory=dict)
    reactions: tuple[Reaction, ...] = ()
    rival_systems: tuple[RivalSystem, ...] = ()
    conserved: tuple[ConservedTotal, ...] = ()
    next_start: dict[str, float] | None = None
    network_error: float | None = None  # of the neural right-hand side, re-integrated
    truth: dict[str, Truth] = field(default_factory=dict)
    model: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    data: Data
    measurements: dict[str, Measurement]
    curves: dict[str, Band] = field(default_factory=dict)  # states and varying parameters at the table's rows
    dense_curves: dict[str, DenseCurve] = field(default_factory=dict)
    runs: tuple[Run, ...] = ()
    holdout: Holdout | None = None
    predictive_checks: dict[str, PredictiveCheck] = field(default_factory=dict)
    parameter_table: tuple[dict[str, str], ...] = ()  # of a PEtab problem: its rows, with the estimates put in
    system: System | None = None
    networks: dict[str, dict[str, Any]] = field(default_factory=dict)  # weights, as nested lists

    @property
    def is_usable(self) -> bool:
        """Whether it may be taken as an answer."""
        return is_usable_fit(self.status, self.adequacy)

    def get_user_name(self, identifier: str) -> str:
        """Return the user's name for a safe identifier."""
        return self.symbols.get(identifier, identifier)

    def select_run(self, run: str | None = None) -> tuple[System, SystemRun]:
        """Return the run of that name, by default the first, and the system with that run's doses."""
        if self.system is None:
            raise InputError("This result has no differential equations. Use one of `fit` or `discover`.")
        if not self.is_usable:
            raise InputError("This fit failed, so its model is not one to use.")
        runs = {fitted.name: fitted for fitted in self.system.courses}
        if run is not None and str(run) not in runs:
            choices = ", ".join(list(runs)[:20])
            raise InputError(f"There is no fitted run {run!r}.{suggest_name(str(run), runs)} There are: {choices}.")
        selected = self.system.courses[0] if run is None else runs[str(run)]
        return with_run_doses(self.system, selected), selected


def with_run_doses(system: System, run: SystemRun) -> System:
    """Return `system` with the doses and the initial formulas that belong to `run` alone. A second call adds none."""
    included = set(map(id, system.doses))  # by identity, since a run's dose may equal a shared one
    doses = (*system.doses, *(dose for dose in run.doses if id(dose) not in included))
    return replace(system, doses=doses, initial=system.initial | run.initial)


def with_network_system(result: Record) -> Record:
    """Return `result` with the neural right-hand side as its system, if no formula matches that."""
    return replace(result, system=result.system.network) if result.system and result.system.network else result


def is_usable_fit(status: Status, adequacy: Adequacy | None) -> bool:
    """Whether the optimiser did not fail, and the model explains the data."""
    return status != "failed" and adequacy != "poor"


def to_finite_or_none(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None


def build_misfit(errors: ErrorMetrics) -> Misfit:
    return Misfit(
        to_finite_or_none(errors.mae),
        to_finite_or_none(errors.mse),
        to_finite_or_none(errors.rmse),
        to_finite_or_none(errors.relative_l2),
    )


def build_constant(estimate: Estimate) -> Parameter:
    low, high = estimate.interval
    numbers = (
        to_finite_or_none(estimate.value),
        to_finite_or_none(estimate.std_error),
        (to_finite_or_none(low), to_finite_or_none(high)),
    )
    return Parameter(*numbers, estimate.confounded_with, profile=estimate.profile)


def get_file_name(source: str) -> str:
    """Return `source` without its directories, which describe the user's machine and not the data."""
    return Path(source).name.encode(errors="replace").decode()
