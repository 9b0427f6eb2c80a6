"""Measurement noise as a Kalman filter takes it: Gaussian, with a variance that is linear in a few levels.

Arrays over values are shaped (rows, series).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

ADDITIVE, PROPORTIONAL = range(2)

# Beyond this, a prediction could be a scaled-down copy of the data, and so reveal where the noise is large.
_MAX_RELATIVE_SD = 0.4
_RESTART_FRACTION = 0.02  # of the present variance
_MIN_RESIDUAL_DERIVATIVE = 1e-8  # times a series' magnitude; a value with less carries no information


@dataclass(frozen=True, eq=False)
class VarianceComponents:
    """Additive plus proportional noise. A value's variance is `min_variances` plus the sum of `levels` × `profiles`.

    `run_scales` multiplies the standard deviations, and is None if all runs have the same noise.
    """

    levels: np.ndarray  # (components, series): the additive variance, and the squared relative sd
    profiles: np.ndarray  # (components, rows, series)
    min_variances: np.ndarray  # (series,): of rounding, which no fit can remove
    run_scales: np.ndarray | None = None  # (runs, series); `profiles` already allow for them

    def with_levels(self, levels: np.ndarray) -> VarianceComponents:
        levels = levels.copy()
        levels[PROPORTIONAL] = np.minimum(levels[PROPORTIONAL], _MAX_RELATIVE_SD**2)
        return replace(self, levels=levels)

    def with_positive_levels(self, magnitudes: np.ndarray) -> VarianceComponents:
        """Return this noise with every level just large enough for a multiplicative update to raise it again.

        `magnitudes` holds the root mean square of each series.
        """
        min_levels = np.empty_like(self.levels)
        min_levels[ADDITIVE] = _RESTART_FRACTION * np.quantile(self.variances, 0.05, axis=0)
        min_levels[PROPORTIONAL] = _RESTART_FRACTION * np.median(self.variances, axis=0) / magnitudes**2
        return self.with_levels(np.maximum(self.levels, min_levels))

    @cached_property
    def variances(self) -> np.ndarray:
        return np.asarray(self.min_variances + (self.levels[:, None] * self.profiles).sum(axis=0))

    def compute_variances(self, predicted: np.ndarray, runs: np.ndarray | None = None) -> np.ndarray:
        """Return the variance of one measurement of `predicted` (..., series) in `runs` (...), or in a typical run."""
        scales = 1.0 if runs is None or self.run_scales is None else self.run_scales[runs]
        additive, proportional = self.levels[ADDITIVE] * scales**2, self.levels[PROPORTIONAL] * scales**2
        return np.asarray(self.min_variances + additive + proportional * predicted**2)


def build_variance_components(
    levels: np.ndarray,
    predicted: np.ndarray,
    weights: np.ndarray,
    min_variances: np.ndarray,
    run_scales: np.ndarray | None = None,
) -> VarianceComponents:
    """Return the noise with these `levels` about `predicted`. `weights` holds each value's relative precision."""
    profiles = np.array([1 / weights, predicted**2 / weights])
    return VarianceComponents(levels, profiles, min_variances, run_scales).with_levels(levels)


def build_additive_levels(variances: np.ndarray) -> np.ndarray:
    """Return the `levels` of purely additive noise with these `variances`, one for each series."""
    return np.array([variances, np.zeros(len(variances))])


def build_pseudo_observations(
    predicted: np.ndarray, residuals: np.ndarray, derivatives: np.ndarray, magnitudes: np.ndarray
) -> tuple[np.ndarray, VarianceComponents]:
    """Return Gaussian values and their noise, which give any distribution's Gauss-Newton model about `predicted`.

    For whitened `residuals` r with `derivatives` r' by the prediction ŷ, the value is ŷ - r / r' and its variance
    1 / r'². `magnitudes` holds the size of each series.
    """
    min_derivatives = _MIN_RESIDUAL_DERIVATIVE / magnitudes
    derivatives = np.where(np.abs(derivatives) < min_derivatives, min_derivatives, derivatives)
    levels, min_variances = build_additive_levels(np.ones(len(magnitudes))), np.zeros(len(magnitudes))
    noise = build_variance_components(levels, predicted, derivatives**2, min_variances)
    return predicted - residuals / derivatives, noise
