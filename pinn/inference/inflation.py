"""How much wider the errors are than independent noise would make them.

To first order a constant is a weighted sum of the data, so its variance under any noise follows from those weights:
under noise that is autocorrelated or grows with the value, and under runs that each deviate from the model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from dynamics.observation.autocorrelation import estimate_autocorrelation
from dynamics.observation.diagnostics import ResidualDiagnostics, compute_autocorrelation_inflation
from dynamics.observation.selection import compute_variances_over_floors
from dynamics.statistics.estimates import compute_t_quantile
from pinn.estimation.interfaces import MAX_DENSE_PARAMETER_COUNT, Posterior, Solution
from pinn.estimation.refits import list_spatial_groups

_MIN_ROWS_TO_DETERMINE_FLOOR = 100
_SIGNIFICANCE_LEVEL = 0.1  # of the test for runs that disagree; a false alarm only widens an interval a little


@dataclass(frozen=True)
class VarianceInflation:
    """Factors on standard errors."""

    parameter_factors: np.ndarray
    autocorrelation_factor: float = 1.0  # on the fitted values, and so on bands
    heterogeneous_indices: tuple[int, ...] = ()  # the parameters on which the runs disagree
    sd_ratio: float = 1.0  # for standard deviations that the user has understated
    floor_factors: np.ndarray | float = 1.0  # the part of `parameter_factors` that is due to an uncertain noise floor

    @property
    def band_factor(self) -> float:
        """Bands depend on all parameters at once."""
        indices = list(self.heterogeneous_indices)
        return max(
            self.autocorrelation_factor * self.sd_ratio,
            float(np.median(self.parameter_factors[indices])) if indices else 1.0,
        )


def compute_variance_inflation(
    solution: Solution, posterior: Posterior, diagnostics: Sequence[ResidualDiagnostics]
) -> VarianceInflation:
    problem, hyperparameters, observations = solution.problem, solution.hyperparameters, solution.problem.observations
    space, run_count = problem.parameters, len(problem.source.runs)
    if problem.has_random_effects or observations.is_plain_least_squares:
        return VarianceInflation(np.ones(len(space)))
    on_values = max(compute_autocorrelation_inflation(observations, diagnostics) / hyperparameters.max_tempering, 1.0)
    factors, floor_factors = np.full(len(space), on_values), np.ones(len(space))
    if all(series.is_negligible for series in diagnostics):
        return VarianceInflation(factors, on_values)
    is_shared = np.array([not definition.per_run for definition in space.definitions], bool) | (run_count == 1)
    shared = np.flatnonzero(is_shared & space.has_role("model"))[:MAX_DENSE_PARAMETER_COUNT]
    residuals = observations.compute_residuals(solution.predicted, hyperparameters.noise)[0]
    spatial_groups = list_spatial_groups(problem)
    if hyperparameters.curve_priors or spatial_groups or problem.free_parameter_count > MAX_DENSE_PARAMETER_COUNT:
        weights = posterior.compute_influence(shared)
    else:
        directions = posterior.compute_fitted_directions()
        weights = directions[:, :, shared]
        factors, over_floors, on_values = _compute_noise_factors(solution, residuals, directions, diagnostics)
        floor_factors = np.maximum(over_floors / factors, 1.0)
        factors = factors * floor_factors
    if any(observations.find_run_scales(index, noise) for index, noise in enumerate(solution.measurement_noise)):
        # A run's own scale rests on the few differences between its rows.
        factors *= compute_t_quantile(2 / 3 * (len(observations.data) / run_count - 1)) / compute_t_quantile(math.inf)
    sd_ratio = max(series.sd_ratio for series in diagnostics)
    factors *= sd_ratio
    # The weights are roots of Fisher's information, so these are the scores at unit variance.
    information_factors = observations.compute_information_factors(solution.predicted, hyperparameters.noise)
    residuals = np.nan_to_num(residuals / information_factors) / hyperparameters.tempering
    # Errors that a whole profile or one sensor shares do not fade as those of an autoregression do.
    for groups in spatial_groups if on_values * sd_ratio > 1 else ():
        factors[shared] = np.maximum(factors[shared], _compute_cluster_factors(weights, residuals, groups))
        on_values = max(on_values, float(np.max(factors, initial=1.0)) / sd_ratio)
    between_runs = np.ones(len(shared))
    if not problem.is_filtered:  # much of a filter's score lies in the variances of its innovations
        between_runs = _compute_cluster_factors(weights, residuals, observations.run_index)
    heterogeneous = shared[between_runs > factors[shared]]
    factors[shared] = np.maximum(factors[shared], between_runs)
    return VarianceInflation(factors, on_values, tuple(heterogeneous.tolist()), sd_ratio, floor_factors)


def _compute_noise_factors(
    solution: Solution, residuals: np.ndarray, directions: np.ndarray, diagnostics: Sequence[ResidualDiagnostics]
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the factors on the parameters for autocorrelation and for an uncertain floor, and on the fitted values."""
    observations = solution.problem.observations
    hyperparameters = solution.hyperparameters
    count = len(solution.problem.parameters)
    value_basis = np.zeros_like(directions)
    value_basis[observations.is_measured] = np.linalg.qr(directions[observations.is_measured])[0]
    weights = np.concatenate([directions[:, :, :count], value_basis], axis=2)
    white = np.sum(weights**2, axis=0)
    autocorrelated, over_floors = white.copy(), white.copy()
    for index, (series, noise, mask) in enumerate(
        zip(observations.series, hyperparameters.noise, observations.is_uncensored.T, strict=True)
    ):
        if diagnostics[index].is_negligible:
            continue
        series_weights = weights[mask, index]
        series_residuals = residuals[mask, index]
        is_run_start = observations.find_run_starts(mask)
        estimate = estimate_autocorrelation(
            series_residuals, is_run_start, series_weights, is_noise_named=not series.noise.is_selectable
        )
        autocorrelated[index] += estimate.compute_sum_variances(series_weights, is_run_start) - np.sum(
            series_weights**2, axis=0
        )
        values = solution.predicted[mask, index]
        has_one_scale = (
            noise.distribution.is_gaussian and noise.is_censored is None and not np.ndim(noise.scale_factors)
        )
        if series.noise.is_selectable and has_one_scale and len(values) < _MIN_ROWS_TO_DETERMINE_FLOOR:
            over_floors[index] = compute_variances_over_floors(
                series_residuals, noise.compute_sd(values), values, series_weights
            )
    variances = np.array([autocorrelated, over_floors]) / np.reshape(hyperparameters.tempering, (-1, 1)) ** 2
    ratios = np.sqrt(variances.sum(axis=1) / (white.sum(axis=0) + 1e-300))
    on_values = max(float(np.sqrt(np.mean(ratios[0, count:] ** 2))), 1.0) if value_basis.size else 1.0
    return np.fmax(ratios[0, :count], 1.0), np.fmax(ratios[1, :count], 1.0), on_values


def _compute_cluster_factors(weights: np.ndarray, residuals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the factor on each error by the cluster-robust variance, where it is significantly larger, or else 1."""
    order = np.argsort(groups, kind="stable")
    starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    scores = np.add.reduceat(np.einsum("rsk,rs->rk", weights, residuals)[order], starts)
    variances = np.add.reduceat(np.sum(weights**2, axis=1)[order], starts)
    totals = variances.sum(axis=0) + 1e-300
    leverages = variances / totals
    # At an optimum, only a prior or a part in the noise's scale keeps the scores from summing to zero.
    scores -= leverages * scores.sum(axis=0)
    dofs = 1 / (np.sum(leverages**2, axis=0) + 1e-300) - 1  # groups that say little count for little
    # The fit has followed each group by its leverage, which hides that much of the group's score.
    ratios = np.sum(scores**2 / (1 - leverages).clip(min=0.05), axis=0) / totals
    factors = np.ones(len(ratios))
    for index in np.flatnonzero((dofs > 0.5) & (dofs < len(starts))):
        if ratios[index] * dofs[index] > chdtri(dofs[index], _SIGNIFICANCE_LEVEL):
            factors[index] = np.sqrt(ratios[index]) * compute_t_quantile(dofs[index]) / compute_t_quantile(math.inf)
    return factors
