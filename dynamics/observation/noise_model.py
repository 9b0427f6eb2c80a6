"""One series' noise: a distribution with its parameters, on the axis that it applies to, with any censoring."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dynamics.observation.distributions import DISTRIBUTIONS, Distribution

_FLOOR_STEP = 1e-6  # relative, for a finite difference
_SCALE_TOLERANCE = 1e-5  # relative
_MAX_SCALE_ITERATION_COUNT = 60


class Costs(NamedTuple):
    """One element for each measured value."""

    negative_log_densities: np.ndarray
    by_log_scale: np.ndarray  # their derivatives by the logarithm of the scale
    residuals: np.ndarray
    by_prediction: np.ndarray  # the derivatives of the residuals


@dataclass(frozen=True)
class NoiseModel:
    """`scale` means what the distribution's `scale_label` says.

    Logarithmic noise turns additive for values below `floor`, so that zeros and negative values can occur. With no
    floor it applies to the logarithm exactly. `scale_factors` multiply the scale for each value.
    """

    kind: str
    scale: float
    floor: float = 0.0
    scale_factors: np.ndarray | float = field(default=1.0, compare=False)
    is_censored: np.ndarray | None = field(default=None, compare=False)  # the values that are only upper limits
    has_exact_tail: bool = False  # no tangent in place of the logarithm far below a value

    @classmethod
    def from_floor(cls, scale: float, floor: float) -> NoiseModel:
        """Return normal noise that is proportional to values above `floor`, and additive below it."""
        return cls("lognormal", scale, floor)

    @property
    def distribution(self) -> Distribution:
        return DISTRIBUTIONS[self.kind]

    @property
    def _scales(self) -> Any:
        return self.scale * self.scale_factors

    def _transform(self, predicted: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """Return both on the distribution's axis, and the derivative of the first."""
        if not self.distribution.is_logarithmic:
            return predicted, data, 1.0
        if not self.floor:
            return np.log(predicted / data), np.zeros(len(data)), 1 / predicted
        # Far below the datum the logarithm continues as its tangent, so a wrong sign has a gradient.
        is_in_tail = (predicted * data < 0.1 * data**2) & (not self.has_exact_tail)
        anchor = np.where(is_in_tail, 0.1 * data, predicted)
        derivative = 1 / np.hypot(anchor, self.floor)
        transformed = np.arcsinh(anchor / self.floor) + derivative * (predicted - anchor)
        return transformed, np.arcsinh(data / self.floor), derivative

    def _whiten_uncensored(self, predicted: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        predicted, data, derivative = self._transform(predicted, data)
        residuals, derivatives = self.distribution.whiten(predicted, data, self._scales)
        return residuals, derivatives * derivative

    def whiten(self, predicted: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the deviance residuals, and their derivatives by the prediction."""
        residuals, derivatives = self._whiten_uncensored(predicted, data)
        if self.is_censored is not None:
            deviances, hazards = _compute_censored_deviance(residuals[self.is_censored])
            residuals[self.is_censored] = np.sqrt(deviances)
            derivatives[self.is_censored] *= hazards / np.sqrt(deviances + 1e-300)
        return residuals, derivatives

    def apply_variance_stabilizer(self, values: np.ndarray) -> np.ndarray:
        """Return `values` on an axis where this noise is about equally large everywhere."""
        if self.distribution.is_logarithmic:
            return np.asarray(np.arcsinh(values / self.floor) if self.floor else np.log(values))
        return self.distribution.apply_variance_stabilizer(values, self.scale)

    def _compute_axis_widths(self, values: np.ndarray) -> Any:
        """Return the change in each value that is one unit on the distribution's axis."""
        return np.hypot(values, self.floor) if self.distribution.is_logarithmic else 1.0

    def compute_sd(self, values: np.ndarray) -> np.ndarray:
        """Return the sd of normal noise that is as informative about each of `values`, without `scale_factors`."""
        root_information = self.distribution.compute_information(values, self.scale)[0]
        return np.asarray(self._compute_axis_widths(values) / root_information)

    def compute_deviance(self, predicted: np.ndarray, data: np.ndarray) -> float:
        """Return twice the negative log-likelihood, less log 2π for each value."""
        return -2 * self.sum_log_densities(predicted, data) - len(data) * math.log(2 * math.pi)

    def sum_log_densities(self, predicted: np.ndarray, data: np.ndarray) -> float:
        """Of `data` in its own units, with every constant of the density."""
        return float(np.sum(self._compute_log_peaks(data) - self.whiten(predicted, data)[0] ** 2 / 2))

    def _compute_log_peaks(self, data: np.ndarray) -> np.ndarray:
        peaks = self.distribution.compute_log_peak(data, self._scales) - np.log(self._compute_axis_widths(data))
        return np.asarray(peaks if self.is_censored is None else np.where(self.is_censored, 0.0, peaks))

    def _differentiate_by_log_scale(self, predicted: np.ndarray, data: np.ndarray) -> np.ndarray:
        derivatives = self.distribution.differentiate_by_log_scale(*self._transform(predicted, data)[:2], self._scales)
        if self.is_censored is not None:
            z = self._whiten_uncensored(predicted, data)[0][self.is_censored]
            derivatives[self.is_censored] = -z * _compute_censored_deviance(z)[1]
        return derivatives

    def compute_costs(self, predicted: np.ndarray, data: np.ndarray) -> Costs:
        residuals, derivatives = self.whiten(predicted, data)
        costs = residuals**2 / 2 - self._compute_log_peaks(data)
        return Costs(costs, self._differentiate_by_log_scale(predicted, data), residuals, derivatives)

    def differentiate_by_log_floor(self, predicted: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivatives of each residual at a fixed sd, and of the logarithm of that sd."""
        residuals = self.whiten(predicted, data)[0]
        shifted = replace(self, floor=self.floor * (1 + _FLOOR_STEP)).whiten(predicted, data)[0]
        log_sd_derivatives = 1 / (1 + (data / self.floor) ** 2)
        if self.is_censored is not None:
            log_sd_derivatives[self.is_censored] = 0.0
        return (shifted - residuals) / _FLOOR_STEP + residuals * log_sd_derivatives, log_sd_derivatives

    def compute_information_factors(self, predicted: np.ndarray, data: np.ndarray) -> Any:
        """Return the factors that turn the derivatives of `whiten` into roots of Fisher's information."""
        if self.distribution.is_gaussian:
            return 1.0
        predicted, data, _ = self._transform(predicted, data)
        expected = self.distribution.compute_information(predicted, self._scales)[0]
        return expected / self.distribution.whiten(predicted, data, self._scales)[1]

    def compute_scale_information(self, predicted: np.ndarray) -> Any:
        """Return each value's Fisher information on the logarithm of the scale."""
        return self.distribution.compute_information(predicted, self._scales)[1]

    def sample(self, predicted: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return measurements such as this noise gives about `predicted`."""
        if not self.distribution.is_logarithmic:
            return self.distribution.sample(predicted, self._scales, rng)
        transformed = self.distribution.sample(self.apply_variance_stabilizer(predicted), self._scales, rng)
        return np.asarray(self.floor * np.sinh(transformed) if self.floor else np.exp(transformed))

    def estimate_scale(self, predicted: np.ndarray, data: np.ndarray, residual_dof: float) -> NoiseModel:
        """Return this noise at the scale that the residuals show, which have `residual_dof` degrees of freedom."""
        if (scale := self.distribution.estimate_scale(predicted, data)) is not None:
            return replace(self, scale=scale)
        noise, has_closed_form = self, self.distribution.is_gaussian and self.is_censored is None
        for _ in range(1 if has_closed_form else _MAX_SCALE_ITERATION_COUNT):
            factor = noise._compute_scale_factor(predicted, data, residual_dof)
            noise = replace(noise, scale=noise.scale * factor + 1e-300)
            if not abs(factor - 1) > _SCALE_TOLERANCE:
                break
        return noise

    def _compute_scale_factor(self, predicted: np.ndarray, data: np.ndarray, residual_dof: float) -> float:
        """Return the factor on the scale of one fixed-point iteration on the likelihood equation."""
        if self.distribution.is_gaussian:
            squares = self.whiten(predicted, data)[0] ** 2
        else:
            squares = np.maximum(1 - self._differentiate_by_log_scale(predicted, data), 1e-16)
        if self.is_censored is not None:  # a limit bears on the scale only as far as the prediction exceeds it
            censored_squares = -self._differentiate_by_log_scale(predicted, data)[self.is_censored]
            squares[self.is_censored] = np.maximum(censored_squares, 0.0)
            residual_dof = max(residual_dof - len(censored_squares), 0.5)
        return float(np.sqrt(squares.sum() / residual_dof))

    def with_min_relative_scale(self, fraction: float, magnitude: float) -> NoiseModel:
        """Return this noise, raised if need be to `fraction` of a series' `magnitude`."""
        if self.distribution.is_count:
            return self
        min_scale = fraction if self.distribution.is_logarithmic else fraction * magnitude
        return replace(self, scale=max(self.scale, min_scale))


def _compute_censored_deviance(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the deviance of a value below its limit, for a prediction `z` sds above it, and half its derivative."""
    from scipy.special import erfcx, log_ndtr  # slow to load, and input errors must not wait for it

    return -2 * log_ndtr(-z), math.sqrt(2 / math.pi) / erfcx(np.maximum(z, -30) / math.sqrt(2))
