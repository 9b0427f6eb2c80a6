"""Autocorrelated noise, as a first-order autoregression that restarts in each run."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial import Polynomial

from dynamics.statistics.estimates import compute_covering_variance

_MAX_AUTOCORRELATION = 1 - 1e-8  # a stationary process needs less than 1
_PENALTY = 4.0  # in deviance: independent noise gains as much about once in forty tables
_NAMED_NOISE_PENALTY = 9.0  # three standard errors


@dataclass(frozen=True)
class AutocorrelationEstimate:
    """The restricted likelihood of each autocorrelation in `grid`, whose first element is 0."""

    grid: np.ndarray
    deviance_gains: np.ndarray  # over independent noise
    variance_ratios: np.ndarray  # of the noise, over that which independent noise would have
    penalty: float = _PENALTY

    @property
    def penalized_gain(self) -> float:
        """In deviance. It is 0 if the noise counts as independent."""
        return max(float(self.deviance_gains.max()) - self.penalty, 0.0)

    def compute_sum_variances(self, weights: np.ndarray, is_run_start: np.ndarray) -> np.ndarray:
        """Return the variances of sums of the noise with these `weights` (rows, sums), averaged over `grid`."""
        if not self.penalized_gain:
            return np.asarray(np.sum(weights**2, axis=0))
        odds = np.exp((self.deviance_gains - self.deviance_gains.max()) / 2) * np.gradient(self.grid)
        variances = self.variance_ratios[:, None] * _compute_sum_variances(weights, is_run_start, self.grid)
        return compute_covering_variance(odds, variances)


def estimate_autocorrelation(
    residuals: np.ndarray,
    is_run_start: np.ndarray,
    fitted_directions: np.ndarray,
    max_autocorrelation: float = 1.0,
    is_noise_named: bool = False,
) -> AutocorrelationEstimate:
    """Use the restricted likelihood, since `fitted_directions` (rows, any) have absorbed the slow noise.

    A noise that the user named counts as independent until that is clearly wrong.
    """
    row_count = len(residuals)
    columns, residual_dof = append_to_basis(fitted_directions, residuals)
    if residual_dof < 4 or not residuals.any():
        return AutocorrelationEstimate(np.zeros(1), np.zeros(1), np.ones(1))
    # Even in the logarithm of the correlation time, up to the length of a run.
    grid = 1 - np.geomspace(1, max(1 - max_autocorrelation, is_run_start.sum() / row_count), 24)
    first, current, previous = columns[is_run_start], columns[~is_run_start], columns[np.roll(~is_run_start, -1)]
    rho, cross = grid[:, None, None], current.T @ previous
    innovation_grams = current.T @ current - rho * (cross + cross.T) + rho**2 * (previous.T @ previous)
    grams = first.T @ first + innovation_grams / (1 - rho**2 + 1e-300)
    log_determinants = np.linalg.slogdet(grams[:, :-1, :-1])[1]
    log_squares = np.linalg.slogdet(grams)[1] - log_determinants
    deviances = residual_dof * log_squares + log_determinants + len(current) * np.log1p(-(grid**2))
    penalty = _NAMED_NOISE_PENALTY if is_noise_named else _PENALTY
    estimate = AutocorrelationEstimate(grid, deviances[0] - deviances, np.exp(log_squares - log_squares[0]), penalty)
    if not estimate.penalized_gain:
        return estimate
    # A lack of fit is smoother than any autoregression. The noise must be large enough to leave these residuals too.
    expected_squares = row_count - _compute_sum_variances(columns[:, :-1], is_run_start, grid).sum(axis=1)
    min_ratios = residual_dof / expected_squares.clip(min=1e-3)
    return replace(estimate, variance_ratios=np.maximum(estimate.variance_ratios, min_ratios))


def append_to_basis(directions: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, int]:
    """Return an orthonormal basis of `directions` with `residuals` as a last column, and the residual dof."""
    normalized = directions / (np.linalg.norm(directions, axis=0) + 1e-300)
    basis, singular_values, _ = np.linalg.svd(normalized, full_matrices=False)
    basis = basis[:, singular_values > 1e-6]
    return np.c_[basis, residuals], len(residuals) - basis.shape[1]


def _compute_sum_variances(weights: np.ndarray, is_run_start: np.ndarray, autocorrelations: np.ndarray) -> np.ndarray:
    """Return the variances of weighted sums of noise of unit variance, shaped (autocorrelations, sums)."""
    total = np.zeros((len(autocorrelations), weights.shape[1]))
    for run_weights in np.split(weights, np.flatnonzero(is_run_start)[1:]):
        row_count = len(run_weights)
        power = np.abs(np.fft.rfft(run_weights, 2 * row_count, axis=0)) ** 2
        lagged_products = np.fft.irfft(power, axis=0)[:row_count]
        total += 2 * autocorrelations[:, None] ** np.arange(row_count) @ lagged_products - lagged_products[0]
    return total


def whiten_ar1(values: np.ndarray, is_run_start: np.ndarray, autocorrelation: float) -> np.ndarray:
    """Return the innovations of an AR(1) process along the first axis, scaled to the variance of `values`."""
    innovations = (values - autocorrelation * np.roll(values, 1, axis=0)) / math.sqrt(1 - autocorrelation**2)
    innovations[is_run_start] = values[is_run_start]
    return np.asarray(innovations)


@dataclass(frozen=True)
class Ar1Optimum:
    autocorrelation: float
    sd: float  # of the process, not of its innovations
    log_likelihood_gain: float  # over independent noise at its own best sd


def maximize_ar1_likelihood(residuals: np.ndarray, is_run_start: np.ndarray) -> Ar1Optimum:
    """Maximise the exact Gaussian likelihood over the sd and a non-negative autocorrelation rho together.

    With the sd profiled out, the deviance is n log S(rho) - run_count log(1 - rho^2), where S is a quadratic. So the
    stationary points are the roots of a cubic.
    """
    current, previous, first = residuals[~is_run_start], np.roll(residuals, 1)[~is_run_start], residuals[is_run_start]
    total = float(residuals @ residuals)
    if not 0 < total < math.inf or not len(current):
        return Ar1Optimum(0.0, math.sqrt(total / len(residuals)), 0.0)
    squares = Polynomial([total, -2 * current @ previous, previous @ previous - first @ first]) / total
    derivative = len(residuals) * squares.deriv() * Polynomial([1, 0, -1]) + Polynomial([0, 2 * len(first)]) * squares
    candidates = np.r_[0.0, derivative.roots().real].clip(0, _MAX_AUTOCORRELATION)
    ratios = squares(candidates).clip(min=1e-15)
    gains = (len(first) * np.log1p(-(candidates**2)) - len(residuals) * np.log(ratios)) / 2
    best = gains.argmax()
    variance = total * ratios[best] / len(residuals) / (1 - candidates[best] ** 2)
    return Ar1Optimum(float(candidates[best]), math.sqrt(variance), float(gains[best]))
