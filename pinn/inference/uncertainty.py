"""Intervals and bands in the user's units, widened where the Laplace approximation would promise too much."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dynamics.observation.diagnostics import ResidualDiagnostics
from dynamics.statistics.estimates import Band, Estimate, RunCovariance, compute_t_quantile
from pinn.estimation.interfaces import Inflation, OutputGrid, Solution
from pinn.estimation.refits import find_links
from pinn.estimation.splines import SUPPORT
from pinn.inference.inflation import VarianceInflation, compute_variance_inflation

_CONFOUNDED_CORRELATION = 0.995  # knowing one would cut the other's error tenfold
_KNOT_COUNT_RANGE = 5, 65  # a curve's error is smoother than the curve
_MAX_SAVED_COVARIANCE_COUNT = 300_000  # between knots, over all runs
_MAX_ROOT_SIZE = 5_000_000  # the entries that the knots need


class Uncertainty:
    """Values that were only evaluated, and so are not `is_fitted`, have none."""

    def __init__(self, solution: Solution, diagnostics: Sequence[ResidualDiagnostics], is_fitted: bool = True):
        self.solution, problem, space = solution, solution.problem, solution.problem.parameters
        priors = solution.hyperparameters.curve_priors
        linear = solution.linearize(for_errors=True)
        self.posterior = linear.build_posterior(
            {name: prior.with_uncertain_shape(problem.span) for name, prior in priors.items()}
        )
        self.fitted_dof = float(self.posterior.compute_leverages().sum())
        self.residual_dof, self.bias_factor = (
            _compute_residual_dof(solution, self.fitted_dof) if is_fitted else (math.inf, 0.0)
        )
        self.quantile, self.links = compute_t_quantile(self.residual_dof), find_links(solution)
        self.variance_inflation = VarianceInflation(np.ones(len(space)))
        if is_fitted:
            self.variance_inflation = compute_variance_inflation(solution, self.posterior, diagnostics)
        covariance = self.posterior.compute_covariance()
        self.laplace_errors = np.sqrt(covariance.diagonal())
        self.correlations = covariance / np.outer(self.laplace_errors, self.laplace_errors)
        errors = self.laplace_errors * self.bias_factor * self.variance_inflation.parameter_factors
        self.errors = np.sqrt(errors**2 + solution.numerical_variances)
        self.is_unidentified = self.posterior.find_unidentified() & is_fitted

        # Only a curve's prior, not the data, determines a constant that is confounded with it. The bands must allow
        # for such a constant being wrong by its whole magnitude.
        free_errors = {}
        for index, symbol in enumerate(space.symbols[symbol_index] for symbol_index in space.symbol_index):
            if self.links[symbol] and symbol not in priors and index not in space.prior_indices:
                self.is_unidentified[index] = True
                free_errors[index] = max(abs(solution.parameters[index]), space.magnitudes[index])
        self.inflation = Inflation(self.bias_factor * self.variance_inflation.band_factor, free_errors)

    def build_estimate(self, index: int, value: float, std_error: float) -> Estimate:
        """Return the Wald interval of the parameter at `index`. That of a positive one is even in its logarithm."""
        space, half_width = self.solution.problem.parameters, self.quantile * std_error
        low, high = value - half_width, value + half_width
        if space.is_log_scaled[index] and value > 0 and math.isfinite(std_error):
            factor = math.exp(min(half_width / value, 700))
            definition = space.definitions[index]
            if definition.in_logs or definition.random or std_error < value:
                low, high = value / factor, value * factor
            else:  # a value near its bound of zero says nothing of the magnitude
                high = max(high, value * math.exp(self.quantile))
        low, high = np.clip([low, high], *space.bounds[:, index]).tolist()
        return Estimate(float(value), float(std_error), (low, high))

    def compute_intervals(self) -> dict[int, Estimate]:
        """Return the estimate of each of the model's constants, by index."""
        solution, space, estimates = self.solution, self.solution.problem.parameters, {}
        symbols, is_reported = np.array(space.symbols, str)[space.symbol_index], space.has_role("model")
        values, errors = solution.parameters, np.where(self.is_unidentified, np.inf, self.errors)
        for index in np.flatnonzero(
            is_reported & ~np.isin(symbols, list(solution.hyperparameters.curve_priors))
        ).tolist():
            estimate = self.build_estimate(index, values[index], errors[index])
            is_confounded = (np.abs(self.correlations[index]) > _CONFOUNDED_CORRELATION) & estimate.is_weakly_identified
            is_confounded |= np.isin(symbols, list(self.links[symbols[index]]))
            is_confounded[index] = False
            partners = tuple(space.names[other] for other in np.flatnonzero(is_confounded & is_reported))
            estimates[index] = replace(estimate, confounded_with=partners)
        return estimates

    def compute_state_bands(self, grid: OutputGrid) -> tuple[dict[str, Band], np.ndarray]:
        """Return each state's band, and the standard errors shaped (times, states)."""
        states, errors = self.solution.evaluate_states(grid), self.posterior.compute_state_errors(grid, self.inflation)
        triples = zip(self.solution.problem.model.states, states.T, self.quantile * errors.T, strict=True)
        return {name: Band(values, values - widths, values + widths) for name, values, widths in triples}, errors

    def select_knots(self) -> np.ndarray:
        """Return the times at which the errors of the free curves are saved."""
        solution, problem = self.solution, self.solution.problem
        if not (curve_count := len(solution.hyperparameters.curve_priors)):
            return np.empty(0)
        by_file_size = math.isqrt(_MAX_SAVED_COVARIANCE_COUNT // len(problem.source.runs))
        max_count = min(by_file_size, _MAX_ROOT_SIZE // SUPPORT // solution.variable_count) // curve_count
        count = min(2 * solution.spline_basis.cell_count + 1, int(np.clip(max_count, *_KNOT_COUNT_RANGE)))
        return np.linspace(problem.start, problem.end, count)

    def compute_run_covariances(self, knots: np.ndarray | None = None) -> list[RunCovariance]:
        """Return the errors that a forecast of each run inherits."""
        knots = self.select_knots() if knots is None else knots
        return self.posterior.compute_run_covariances(knots, self.inflation, self.residual_dof)


def _compute_residual_dof(solution: Solution, fitted_dof: float) -> tuple[float, float]:
    """Return those of Student's t, and the factor on errors for a variance that maximum likelihood underestimates."""
    problem = solution.problem
    if problem.has_random_effects:
        run_count = len(problem.source.runs)
        return run_count - 1.0, math.sqrt(run_count / (run_count - 1))
    value_count = int(problem.observations.is_measured.sum())
    residual_dof = max(value_count - fitted_dof, 1.0)
    if not problem.fits_noise_jointly:
        return residual_dof if problem.observations.has_free_scales else math.inf, 1.0
    pairs = zip(solution.has_given_sd, solution.hyperparameters.noise, strict=True)
    if all(is_given or noise.distribution.is_count for is_given, noise in pairs):
        return math.inf, 1.0
    return residual_dof, math.sqrt(value_count / residual_dof)
