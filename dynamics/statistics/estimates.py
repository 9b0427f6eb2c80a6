"""Estimated parameters and curves, with their uncertainty."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Estimate:
    """A constant with its standard error and 95% interval."""

    value: float
    std_error: float
    interval: tuple[float, float]
    confounded_with: tuple[str, ...] = ()
    profile: tuple[tuple[float, float], ...] = ()  # the profile likelihood, as (fixed value, deviance increase)

    @property
    def is_weakly_identified(self) -> bool:
        """Whether the parameter is weakly identified. With a smaller error, the log-likelihood is nearly quadratic."""
        return self.std_error > 0.1 * abs(self.value)


@dataclass(frozen=True)
class Score:
    """A fit's log-likelihood, its effective parameter count and its sample count.

    A curve adds its effective degrees of freedom to the parameter count.
    """

    log_likelihood: float
    parameter_count: float
    sample_count: int
    autocorrelation_gain: float = 0.0  # the part of `log_likelihood` that is due to AR(1) noise

    @property
    def aic(self) -> float:
        return 2 * self.parameter_count - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return math.log(self.sample_count) * self.parameter_count - 2 * self.log_likelihood


@dataclass(frozen=True)
class Band:
    """A curve with its pointwise 95% limits."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class RunCovariance:
    """The estimates and their covariance from which one run is forecast.

    `values` holds the constants in `names`, then the run's initial states, then its final states. `covariance` covers
    these, followed by each of `curves` at the times `knots`. `residual_dof` is that of Student's t.
    """

    names: tuple[str, ...]
    values: np.ndarray
    covariance: np.ndarray
    residual_dof: float = math.inf
    curves: tuple[str, ...] = ()
    knots: tuple[float, ...] = ()


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 97.5% quantile of Student's t: the half-width of a 95% interval, in standard errors."""
    from scipy.special import stdtrit  # slow to import, which must not delay input validation

    return float(stdtrit(max(degrees_of_freedom, 1.0), 0.975))


def compute_covering_variance(weights: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the variance of the normal whose 95% interval covers 95% of a zero-mean normal mixture, by bisection.

    `weights` has shape (components,) and need not sum to 1. `variances` has shape (components, quantities).
    The variance of the mixture itself would be dominated by its least probable components.
    """
    from scipy.special import ndtr  # slow to import, which must not delay input validation

    log_variances = np.log(variances.clip(min=1e-300))
    low, high = log_variances.min(axis=0), log_variances.max(axis=0)
    for _ in range(16):
        middle = (low + high) / 2
        tail_probabilities = ndtr(-compute_t_quantile(math.inf) * np.exp((middle - log_variances) / 2))
        is_too_narrow = weights @ tail_probabilities > 0.025 * weights.sum()
        low, high = np.where(is_too_narrow, middle, low), np.where(is_too_narrow, high, middle)
    return np.asarray(np.exp(high))


def build_estimate(value: float, std_error: float, degrees_of_freedom: float) -> Estimate:
    half_width = compute_t_quantile(degrees_of_freedom) * std_error
    return Estimate(float(value), float(std_error), (float(value - half_width), float(value + half_width)))
