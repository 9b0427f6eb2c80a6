"""The interfaces between the solvers, which only minimise, and everything that is built on them.

Costs are in nats. Chi-squares and deviances are twice that. Arrays over parameters follow `problem.parameters`, in the
user's units, and arrays over measurements are shaped (rows, series) like `problem.observations.data`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
import sympy as sp

from dynamics.expressions import compile_array_function
from dynamics.observation.model import Noise
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.estimates import RunCovariance
from pinn.estimation.curve_prior import CurvePriors
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.splines import SoftClip, SplineBasis, SplineCurve

MAX_DENSE_PARAMETER_COUNT = 60  # parameters and initial states whose influence on every row is computed


@dataclass(frozen=True, eq=False)
class Hyperparameters:
    """What a solver holds fixed, but for the noise parameters of a problem that `fits_noise_jointly`."""

    noise: Noise
    curve_priors: CurvePriors = field(default_factory=dict)  # of the free curves; the others are constants
    # How much larger autocorrelated noise is, on the slow scales of a curve, than its scale: for all series, or each.
    tempering: np.ndarray | float = 1.0
    autocorrelations: np.ndarray | None = None  # of AR(1) noise in each series; None for independent noise

    @property
    def max_tempering(self) -> float:
        return float(np.max(self.tempering))


@dataclass(frozen=True, eq=False)
class InitialGuess:
    """A `warm_start` may solve another problem on the same rows. What it shares with this one is carried over."""

    hyperparameters: Hyperparameters
    values: Mapping[str, float] = field(default_factory=dict)  # by parameter name; they override the warm start's
    warm_start: BaseSolution | None = None
    strategy: Any = None  # for a cold start: how the solver that made this guess proceeds from it
    is_independent: bool = True  # False if it derives from another start, whose optimum it then cannot confirm
    compares_noises: bool = False  # whether it should be run under each plausible kind of noise

    def with_hyperparameters(self, **changes: Any) -> InitialGuess:
        return replace(self, hyperparameters=replace(self.hyperparameters, **changes))


@dataclass(frozen=True, eq=False)
class LocalOptimum:
    """Where one start ended. `cost` and `values` are comparable between the starts of one search."""

    solution: Solution
    cost: float
    values: Mapping[str, float]
    converged: bool
    is_independent: bool = True


@dataclass(frozen=True)
class MultistartLimits:
    """How many starts a solver needs. Work is in units of roughly a second, and is the same on every machine."""

    tolerance: float  # the difference in cost up to which two optima are the same
    min_start_count: int = 1
    min_agreeing_count: int = 1  # of independent starts
    max_stalled_work: float = math.inf  # without a better optimum
    max_extra_work: float = 0.0  # on further starts for as long as the residuals leave doubt
    profiles_noise: bool = False  # whether a cold start optimises the noise scales itself


@dataclass(frozen=True, eq=False)
class OutputGrid:
    """Times in all runs, ascending within each."""

    times: np.ndarray
    run_starts: np.ndarray  # the index of each run's first time, and one past the last
    positions: np.ndarray | None = None  # in space, one for each time

    @property
    def run_slices(self) -> list[slice]:
        return list(map(slice, self.run_starts[:-1], self.run_starts[1:]))


@dataclass(frozen=True)
class Inflation:
    """How the errors of a posterior are widened."""

    factor: float = 1.0
    # Parameters that only a curve's prior determines, by index, each with an error to allow for.
    free_errors: Mapping[int, float] = field(default_factory=dict)


NO_INFLATION = Inflation()


@dataclass(frozen=True, eq=False)
class TermRegression:
    """To second order, a curve f would leave the chi-square |weights f(points) - target|²."""

    points: Mapping[sp.Symbol, np.ndarray]  # time, and the states and inputs if they have one value there
    free_values: np.ndarray  # of the free curve at the points
    weights: np.ndarray  # a matrix; for a long curve, its diagonal
    target: np.ndarray

    def whiten(self, values: np.ndarray) -> np.ndarray:
        """Map (curves, points) to (rows, curves)."""
        return np.asarray(self.weights @ values.T if self.weights.ndim == 2 else (values * self.weights).T)

    def evaluate(self, formula: sp.Expr) -> np.ndarray:
        return compile_array_function(list(self.points), [formula])(*self.points.values())[0]

    def compute_delta_chi_square(self, formula: sp.Expr) -> float:
        """Return what `formula` would add to the free curve's chi-square."""
        new, free = (self.whiten(values) - self.target for values in (self.evaluate(formula), self.free_values))
        return float(new @ new - free @ free)


@dataclass(frozen=True, eq=False)
class RandomEffect:
    """One constant that each run draws from a population. The arrays have an element for each run."""

    sd: float  # of its logarithm if it is log-scaled
    sd_relative_error: float
    shrinkage: float
    run_values: np.ndarray
    run_std_errors: np.ndarray
    run_shrinkages: np.ndarray


class BasePosterior(Protocol):
    """The Gaussian posterior about a solution, as every solver gives it."""

    def compute_covariance(self) -> np.ndarray:
        """Return that of the parameters."""

    def compute_run_covariances(self, knots: np.ndarray, inflation: Inflation, dof: float) -> list[RunCovariance]: ...


class Posterior(BasePosterior, Protocol):
    """The Gaussian posterior of a `LinearModel` under some priors on its curves."""

    chi_square: float  # with all priors, after the Gauss-Newton step
    log_determinant: float  # of its precision, less that of the curves' priors
    penalty: float  # the part of the chi-square that is due to the priors, before the step

    def predict_after_step(self) -> np.ndarray: ...

    def compute_leverages(self) -> np.ndarray:
        """Return the degrees of freedom that the fit takes from each series."""

    def find_unidentified(self) -> np.ndarray:
        """Return which parameters only the solver's own regularisation holds in place."""

    def compute_influence(self, indices: np.ndarray) -> np.ndarray:
        """Return how far these parameters follow each whitened value, shaped (rows, series, indices)."""

    def compute_fitted_directions(self) -> np.ndarray:
        """Return the influence on all parameters, then on the open initial states.

        There are no columns if those are more than `MAX_DENSE_PARAMETER_COUNT`.
        """

    def compute_constants_log_determinant(self) -> float:
        """Return that of the precision of the same columns, which is their complexity penalty in deviance."""

    def compute_curve_errors(self, name: str, times: np.ndarray, inflation: Inflation = NO_INFLATION) -> np.ndarray:
        """Return the standard errors of a free curve before its clip."""

    def compute_innovations(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each whitened innovation of a curve's prior, and the fraction of it that the data determine."""

    def compute_last_cell_root(self, name: str, inflation: Inflation) -> np.ndarray:
        """Return S such that SᵀS is the covariance of a spline's last cell's coefficients, then of its offset."""

    def compute_state_errors(self, grid: OutputGrid, inflation: Inflation) -> np.ndarray:
        """Return the standard errors of the states, shaped (times, states)."""

    def estimate_random_effects(self, inflation: Inflation) -> dict[str, RandomEffect]:
        return {}


class LinearModel(Protocol):
    """The Gauss-Newton model of a problem about a solution."""

    def compute_evidence(self, priors: CurvePriors) -> tuple[float, float]:
        """Return the `chi_square` and the `log_determinant` of the posterior under `priors`, at less cost."""

    def build_posterior(self, priors: CurvePriors | None = None) -> Posterior:
        """By default, the priors are the solution's."""

    def with_autocorrelation(self, autocorrelations: np.ndarray, innovation_sds: np.ndarray) -> LinearModel:
        """Return the model whose whitened residuals r have innovations (r - autocorrelation r_previous) / sd."""


class BaseSolution(Protocol):
    """A point of a problem, usually an optimum, as every solver gives it."""

    problem: EstimationProblem  # a solver may refine the grid of the one that it was given
    converged: bool
    objective: float  # what was minimised, up to a constant that depends on the hyperparameters

    @property
    def hyperparameters(self) -> Hyperparameters: ...

    @property
    def parameters(self) -> np.ndarray: ...

    @property
    def predicted(self) -> np.ndarray: ...

    @property
    def marginal_log_likelihood(self) -> float | None:
        """Of a population or a filter, whose likelihood is no sum over the residuals."""
        return None


class Solution(BaseSolution, Protocol):
    """All that inference sees of a solver."""

    solver: Solver
    step_count: int  # these two include those of its warm starts
    work: float
    is_integrated: bool  # False if the states obey the equations only as far as the solver has converged

    @property
    def cost(self) -> float:
        """The negative logarithm of the likelihood times the constants' priors."""

    @property
    def infeasibility(self) -> float:
        """By how much `cost` would rise, and has been raised, for the states to obey the equations."""
        return 0.0

    @property
    def auxiliary_parameter_count(self) -> int:
        """What a problem that `fits_noise_jointly` has fitted beside its `free_parameter_count`."""
        return 0

    @property
    def measurement_noise(self) -> Noise:
        """That of `hyperparameters`, except for a filter, whose residuals are innovations."""
        return self.hyperparameters.noise

    @property
    def has_given_sd(self) -> list[bool]:
        """Whether each series' noise has no fitted scale."""
        return [series.sds is not None for series in self.problem.fitted.series]

    @property
    def numerical_variances(self) -> np.ndarray | float:
        """Of the parameters, from errors beside the noise, such as a grid's."""
        return 0.0

    @property
    def notes(self) -> Sequence[str]:
        """What the reader should know of how it was found."""
        return ()

    @property
    def parameter_magnitudes(self) -> dict[str, float]:
        """By symbol, as this solution shows them."""

    @property
    def spline_basis(self) -> SplineBasis:
        """That of its curves in time, or that they would have."""

    @property
    def curve_times(self) -> np.ndarray:
        """Ascending times that cover the runs as finely as the curves need."""

    @property
    def variable_count(self) -> int:
        """The size of its linear systems."""

    @property
    def is_profile_cheap(self) -> bool:
        """Whether a profile likelihood takes under about a second."""

    @property
    def is_refit_costly(self) -> bool:
        """Whether a refit takes a good part of a second."""

    def to_initial_guess(self) -> InitialGuess:
        return InitialGuess(self.hyperparameters, warm_start=self, is_independent=False)

    def linearize(self, *, for_errors: bool = False, holds_confounded: bool = True) -> LinearModel:
        """One `for_errors` has Fisher's information. It `holds_confounded` constants as `find_held_constants` says."""

    def linearize_term(self, name: str) -> TermRegression:
        """Return what the data say about one free curve.

        States, constants and other curves are integrated out, so a formula is not held to features of the curve that a
        confounded constant could supply.
        """

    def refine_discretization(self, halve_cells: bool = False) -> Solution:
        """Return the same point on a mesh as fine as the noise asks for. It is this object if none is finer."""

    def sample_arguments(self) -> list[np.ndarray]:
        """Return the arguments of the problem's formulas at points spread over all runs."""

    def get_spline(self, name: str) -> SplineCurve | None:
        """Return a free curve, unless it is represented as a function of the states."""

    def evaluate_curve(self, name: str, times: np.ndarray) -> tuple[np.ndarray, SoftClip]:
        """Return the values of a free curve before its clip, and that clip."""

    def build_plot_grid(self) -> OutputGrid: ...

    def build_row_grid(self) -> OutputGrid:
        """Return the grid of every row of `problem.source`."""
        source = self.problem.source
        positions = source.table.column(source.model.space_column) if source.model.space_column else None
        run_starts = np.array([0, *(run.rows.stop for run in source.runs)])
        return OutputGrid(self.problem.row_times, run_starts, positions)

    def evaluate_states(self, grid: OutputGrid) -> np.ndarray:
        """Return them shaped (times, states)."""

    def evaluate_observables(self, grid: OutputGrid, states: np.ndarray | None = None) -> np.ndarray:
        """Return each series along `states`, by default its own, shaped (times, series)."""

    def compute_relative_effects(self) -> np.ndarray:
        """Return how far the prediction follows a relative change in each parameter alone. Above 1, it shows."""

    def find_parameters_at_limits(self) -> np.ndarray:
        """Return which parameters have no bound, and are held by a limit of the solver's own."""
        return np.zeros(len(self.problem.parameters), bool)

    def sample_population(self, rng: np.random.Generator | None) -> np.ndarray:
        """Return data simulated for new subjects or, with no `rng`, the prediction from the typical values."""
        raise TypeError("this solution has no population")

    def get_verification_inputs(self) -> tuple[Sequence[sp.Expr], OutputGrid, np.ndarray]:
        """Unless it `is_integrated`, return its equations with their ramps, checkpoints, and the states' magnitudes."""
        raise TypeError("this solution is integrated, so it needs no verification")

    def export_state_networks(self) -> Sequence[Any]:
        """Return the weights of each run's network, if the solver has trained any."""
        return ()


class Adaptation(Protocol):
    """The statistical steps that a solver with several stages runs between them."""

    def fit_curves(self, solution: Solution) -> Solution: ...

    def select_noise(self, solution: Solution) -> Solution: ...


class BaseSolver(Protocol):
    """What every solver does."""

    def generate_initial_guesses(
        self, problem: EstimationProblem, noise: Noise, seed: int, optima: Sequence[LocalOptimum], batch_size: int
    ) -> Iterator[list[InitialGuess]]:
        """Yield batches that can run in parallel. The caller keeps `optima` up to date, best first.

        The guesses and their order do not depend on `batch_size`, which is the number of workers.
        """

    def minimize(
        self,
        problem: EstimationProblem,
        initial_guess: InitialGuess,
        *,
        fixed_values: Mapping[str, float] | None = None,
        tolerance: float = 0.5,
        max_step_count: int = 12,
        deadline: Deadline | None = None,
    ) -> BaseSolution | None:
        """Return the local optimum, or None if the equations blow up.

        `tolerance` on the objective and `max_step_count`, in Gauss-Newton steps, apply to a warm start. With no steps,
        the result is the initial guess itself.
        """


class Solver(BaseSolver, Protocol):
    """A solver that `fit` can select. Its solutions support all of inference."""

    name: Literal["collocation", "shooting"]

    def check_solution(self, solution: Solution) -> None:
        """Raise `UnsupportedFeatureError` if the fit has revealed a feature that this solver cannot take."""
        return

    def get_multistart_limits(self, problem: EstimationProblem) -> MultistartLimits: ...

    def build_search_problem(self, problem: EstimationProblem) -> EstimationProblem:
        """Return the problem on which to run the starts, which may be a cheaper one."""
        return problem

    def build_constant_guess(self, solution: Solution) -> InitialGuess:
        """Return a start for the problem of `solution` with every curve held constant."""
        return solution.to_initial_guess().with_hyperparameters(curve_priors={}, tempering=1.0)

    def minimize(
        self,
        problem: EstimationProblem,
        initial_guess: InitialGuess,
        *,
        fixed_values: Mapping[str, float] | None = None,
        tolerance: float = 0.5,
        max_step_count: int = 12,
        deadline: Deadline | None = None,
    ) -> Solution | None: ...

    def finalize_search(
        self, problem: EstimationProblem, optima: Sequence[LocalOptimum], adaptation: Adaptation, deadline: Deadline
    ) -> list[LocalOptimum]:
        """Return the `optima` of the search problem with the best of them, which comes first, solving `problem`."""
        return list(optima)

    def finalize(self, solution: Solution, deadline: Deadline) -> Solution:
        """Return `solution` converged to the accuracy of an answer."""
