"""What `pinn.fit` returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from dynamics.errors import InputError
from dynamics.models.definition import Model
from dynamics.results.record import Adequacy, Minimum, PredictiveCheck, SolverName, Status, Verdict, is_usable_fit
from dynamics.statistics.estimates import Band, Estimate, RunCovariance, Score
from dynamics.statistics.metrics import ErrorMetrics
from dynamics.table import Table

if TYPE_CHECKING:
    from pinn.estimation.interfaces import Solution
    from pinn.solvers.collocation.network import WindowedNetwork
    from pinn.solvers.collocation.outputs import Weights


@dataclass(frozen=True)
class Curve:
    """A parameter that the model declares as varying."""

    verdict: Verdict
    band: Band  # at the table's rows
    dense: Band  # at `Fit.dense_times`
    weights: Weights
    evidence: float  # log Bayes factor for varying over constant
    confounded_with: tuple[str, ...]  # parameters that could take over its changes, were both free
    uninformed: tuple[tuple[float, float], ...]  # spans of time about which the data say nothing
    drift: float = 0.0  # the sd of a slow change that could have gone unseen by the end of the data
    ruled_out: float = 0.0  # of a constant: over half of the time, a lasting change of this size would have been seen

    @property
    def network(self) -> WindowedNetwork:
        """From time to the value, as a torch module."""
        return self.weights.to_torch()


@dataclass(frozen=True)
class FittedSeries:
    """One measured quantity beside the model's, at the table's rows."""

    label: str  # the table side, as the user wrote it
    data: np.ndarray  # NaN where blank
    fitted: np.ndarray  # from the solver
    simulated: np.ndarray  # from integrating the fitted model; NaN if that failed
    errors: ErrorMetrics  # simulated against data
    noise_kind: str
    noise_level: float  # an sd, of the logarithm if lognormal; the scale of Student's t; for counts, the overdispersion
    noise_parts: Mapping[str, float] = field(default_factory=dict)  # its floor, correlation, limits and runs' levels


@dataclass(frozen=True)
class Trajectory:
    """One run on a grid fine enough to plot."""

    name: str
    times: np.ndarray
    states: Mapping[str, Band]  # from the solver
    simulated: Mapping[str, np.ndarray]  # states, from integrating the fitted model
    observed: Mapping[str, np.ndarray]  # each measured quantity along `simulated`
    start: Mapping[str, Estimate]
    weights: Weights | None  # see `build_state_networks`
    positions: np.ndarray | None = None  # in space, one for each of `times`, which then repeat

    @property
    def network(self) -> WindowedNetwork:
        """From time to the states, as a torch module."""
        if self.weights is None:
            raise InputError("This fit has no network of its states. Use the run's `times` and `states` instead.")
        return self.weights.to_torch()


@dataclass(frozen=True)
class RandomConstant:
    sd: float  # between runs; of its logarithm if it is log-normal
    sd_interval: tuple[float, float]
    shrinkage: float
    by_run: Mapping[str, tuple[Estimate, float]]  # each run's own value, and its shrinkage


@dataclass(frozen=True)
class PopulationSummary:
    constants: Mapping[str, RandomConstant]
    typical_predictions: np.ndarray  # (rows, series)
    predictive_checks: Mapping[str, PredictiveCheck]


@dataclass(frozen=True)
class Fit:
    """States and parameters in the user's units, keyed by the model's safe names."""

    status: Status
    adequacy: Adequacy | None  # None if the model was only evaluated
    message: str  # why it failed, stopped or is poor; otherwise empty
    notes: tuple[str, ...]  # sentences that the reader should see beside the answer
    model: Model
    table: Table
    constants: Mapping[str, Estimate]  # also curves found constant; a per-run constant is "name[run]"
    correlations: np.ndarray  # between `constants`, in their order
    curves: Mapping[str, Curve]
    dense_times: np.ndarray
    states: Mapping[str, Band]  # at the table's rows
    measurements: Mapping[str, FittedSeries]  # by the model side
    runs: tuple[Trajectory, ...]
    joints: tuple[RunCovariance, ...]  # one for each run
    steps: int  # of Gauss-Newton
    seconds: float
    solution: Solution = field(repr=False, compare=False)  # lets a refit start from here; not part of a saved result
    score: Score | None = None  # None after a recipe, which seeks no likelihood
    minima: tuple[Minimum, ...] = ()
    population: PopulationSummary | None = None
    better_point: Solution | None = field(default=None, repr=False, compare=False)  # one that a profile has found

    @property
    def solver(self) -> SolverName:
        return self.solution.solver.name

    @property
    def is_usable(self) -> bool:
        """Whether it may be taken as an answer."""
        return is_usable_fit(self.status, self.adequacy)
