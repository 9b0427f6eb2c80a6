"""The noise distributions. To add one, subclass `LocationScale` or `Distribution`, and list it in `DISTRIBUTIONS`.

A distribution is expressed as a signed residual r, where r² / 2 is the negative log-density less its value for an exact
prediction. So every solver can minimise it as a sum of squares.

Every method takes arrays with one element for each measured value. `scale` is a number or such an array.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

_MIN_COUNT_MEAN = 1e-3  # a lower mean continues along the tangent, so that a negative one has a gradient


class Distribution(ABC):
    name: str  # in the model file and in result.json
    scale_label = "scale"  # in reports
    sd_per_scale: float | None = None  # if given, reports show the standard deviation beside the scale
    has_scale = True
    scale_bounds = (0.0, math.inf)
    is_logarithmic = False  # whether the noise applies to the logarithm of the value
    is_count = False
    has_constant_variance = False  # on its own axis; if False, reports divide each residual by its sd
    is_gaussian = False  # only these can be censored, or go through a Kalman filter
    is_smooth = True  # False for a density with a corner, which collocation and Laplace's method cannot take
    is_heavy_tailed = False  # whether outliers are expected, and need no note

    @abstractmethod
    def whiten(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the residuals and their derivatives by `predicted`."""

    @abstractmethod
    def compute_log_peak(self, data: np.ndarray, scale: Any) -> np.ndarray:
        """Return the log-density of each value if it were predicted exactly."""

    @abstractmethod
    def differentiate_by_log_scale(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> np.ndarray:
        """Return the derivative of each negative log-density by the logarithm of `scale`."""

    @abstractmethod
    def compute_information(self, predicted: np.ndarray, scale: Any) -> tuple[np.ndarray, Any]:
        """Return the root of Fisher's information on the prediction, and the information on the log of `scale`."""

    @abstractmethod
    def sample(self, predicted: np.ndarray, scale: Any, rng: np.random.Generator) -> np.ndarray: ...

    def estimate_scale(self, predicted: np.ndarray, data: np.ndarray) -> float | None:
        """Return the maximum-likelihood scale, or None to iterate on `differentiate_by_log_scale`."""
        return None

    def apply_variance_stabilizer(self, values: np.ndarray, scale: float) -> np.ndarray:
        """Return `values` on an axis where the noise is about equally large everywhere."""
        return values


class LocationScale(Distribution):
    """A symmetric density of z = (predicted - data) / scale.

    A subclass gives `name`, `log_peak`, `compute_cost` and `draw`. The rest follows from those.
    """

    has_constant_variance = True
    log_peak: float  # the log-density of z at 0

    @abstractmethod
    def compute_cost(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the negative log-density less its value at 0, and its derivative. Both must be accurate near 0."""

    @abstractmethod
    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` values of z."""

    def whiten(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> tuple[np.ndarray, np.ndarray]:
        z = (predicted - data) / scale
        z = np.copysign(np.maximum(np.abs(z), 1e-6 if self.is_smooth else 1e-12), z)  # the derivative is 0/0 at 0
        cost, cost_derivative = self.compute_cost(z)
        ratio = np.sqrt(2 * cost) / np.abs(z)
        return (predicted - data) / scale * ratio, cost_derivative / (z * ratio * scale)

    def compute_log_peak(self, data: np.ndarray, scale: Any) -> np.ndarray:
        return np.asarray(np.full(len(data), self.log_peak) - np.log(scale))

    def differentiate_by_log_scale(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> np.ndarray:
        z = (predicted - data) / scale
        return np.asarray(1 - z * self.compute_cost(z)[1])

    def compute_information(self, predicted: np.ndarray, scale: Any) -> tuple[np.ndarray, Any]:
        location_information, scale_information = self._standard_information
        return np.full(len(predicted), math.sqrt(location_information)) / scale, scale_information

    @cached_property
    def _standard_information(self) -> tuple[float, float]:
        """Fisher's information on the location and on the log-scale, by the trapezoid rule in log z."""
        z = np.geomspace(1e-12, 1e12, 600)
        with np.errstate(all="ignore"):
            cost, cost_derivative = np.nan_to_num(self.compute_cost(z), nan=np.inf, posinf=1e100).clip(max=1e100)
        weights = np.exp(-cost) * z
        location, log_scale = np.average([cost_derivative**2, (1 - z * cost_derivative) ** 2], axis=1, weights=weights)
        return float(location), float(log_scale)

    def sample(self, predicted: np.ndarray, scale: Any, rng: np.random.Generator) -> np.ndarray:
        return np.asarray(predicted + scale * self.draw(len(predicted), rng))


class Normal(LocationScale):
    name, scale_label, is_gaussian = "normal", "sd", True
    log_peak = -math.log(2 * math.pi) / 2

    def compute_cost(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return z**2 / 2, z

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=count)

    def whiten(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> tuple[np.ndarray, np.ndarray]:
        return (predicted - data) / scale, np.ones_like(predicted) / scale


class LogNormal(Normal):
    name, scale_label, is_logarithmic = "lognormal", "sd of log", True


class Student(LocationScale):
    """With four degrees of freedom."""

    name, is_heavy_tailed, sd_per_scale = "student", True, math.sqrt(2)
    log_peak = math.log(3 / 8)

    def compute_cost(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 2.5 * np.log1p(z**2 / 4), 5 * z / (4 + z**2)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.standard_t(4, count)


class Laplace(LocationScale):
    name, is_smooth, is_heavy_tailed = "laplace", False, True
    log_peak = -math.log(2)
    _CORNER_RADIUS = 1e-7  # far below anything that a likelihood shows

    def compute_cost(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        magnitude = np.hypot(z, self._CORNER_RADIUS)
        return z**2 / (magnitude + self._CORNER_RADIUS), z / magnitude

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.laplace(size=count)


class LogLaplace(Laplace):
    name, scale_label, is_logarithmic = "log-laplace", "scale of log", True


class NegativeBinomial(Distribution):
    """The scale is the dispersion α in variance = mean + α mean². The residuals are deviance residuals."""

    name, scale_label, is_count = "negative-binomial", "dispersion", True
    scale_bounds = (math.exp(-14), math.exp(3))

    def _compute_deviance(self, mean: np.ndarray, data: np.ndarray, scale: Any) -> np.ndarray:
        from scipy.special import xlogy  # SciPy is slow to load, and input errors must not wait for it

        size = 1 / scale
        return np.asarray(2 * (xlogy(data, data / mean) - (data + size) * np.log1p((data - mean) / (mean + size))))

    def whiten(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> tuple[np.ndarray, np.ndarray]:
        mean = np.maximum(predicted, _MIN_COUNT_MEAN)
        sd = np.sqrt(mean + scale * mean**2)
        pearson = (mean - data) / sd
        is_close = np.abs(mean - data) < 1e-5 * mean
        deviance = np.abs(self._compute_deviance(mean, data, scale))
        residuals = np.where(is_close, pearson, np.sign(pearson) * np.sqrt(deviance))
        derivatives = np.divide(pearson, residuals, out=np.ones_like(mean), where=~is_close) / sd
        return residuals + derivatives * (predicted - mean), derivatives

    def compute_log_peak(self, data: np.ndarray, scale: Any) -> np.ndarray:
        from scipy.special import gammaln, xlogy

        size = 1 / scale
        log_binomial = gammaln(data + size) - gammaln(size) - gammaln(data + 1)
        return np.asarray(log_binomial - size * np.log1p(data / size) + xlogy(data, data / (data + size)))

    def differentiate_by_log_scale(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> np.ndarray:
        from scipy.special import digamma

        mean, size = np.maximum(predicted, _MIN_COUNT_MEAN), 1 / scale
        by_size = digamma(data + size) - digamma(size) - np.log1p(mean / size) + (mean - data) / (mean + size)
        return np.asarray(size * by_size)

    def compute_information(self, predicted: np.ndarray, scale: Any) -> tuple[np.ndarray, Any]:
        """The information on the dispersion is that of a normal distribution with the same variance."""
        mean = np.maximum(predicted, _MIN_COUNT_MEAN)
        return 1 / np.sqrt(mean + scale * mean**2), (scale * mean / (1 + scale * mean)) ** 2 / 2

    def sample(self, predicted: np.ndarray, scale: Any, rng: np.random.Generator) -> np.ndarray:
        mean = np.nan_to_num(predicted).clip(0, 1e15)
        if self.has_scale:
            mean = mean * rng.gamma(1 / scale, scale, len(mean))
        return np.asarray(rng.poisson(mean), float)

    def estimate_scale(self, predicted: np.ndarray, data: np.ndarray) -> float | None:
        from scipy.optimize import minimize_scalar
        from scipy.special import gammaln

        mean = np.maximum(predicted, _MIN_COUNT_MEAN)

        def compute_cost(log_size: float) -> float:
            size = np.exp(log_size)
            terms = gammaln(data + size) - gammaln(size) - size * np.log1p(mean / size) - data * np.log(size + mean)
            return -float(terms.sum())

        bounds = -np.log(self.scale_bounds[::-1])
        return float(np.exp(-minimize_scalar(compute_cost, bounds=bounds, method="bounded").x))

    def apply_variance_stabilizer(self, values: np.ndarray, scale: float) -> np.ndarray:
        root = math.sqrt(max(scale, 1e-12))
        return np.asarray(np.arcsinh(root * np.sqrt(np.maximum(values, 0))) / root)


class Poisson(NegativeBinomial):
    """The limit of no dispersion. Its scale is always 0."""

    name, has_scale = "poisson", False

    def _compute_deviance(self, mean: np.ndarray, data: np.ndarray, scale: Any) -> np.ndarray:
        from scipy.special import xlogy

        return np.asarray(2 * (xlogy(data, data / mean) - data + mean))

    def compute_log_peak(self, data: np.ndarray, scale: Any) -> np.ndarray:
        from scipy.special import gammaln, xlogy

        return np.asarray(xlogy(data, data) - data - gammaln(data + 1))

    def differentiate_by_log_scale(self, predicted: np.ndarray, data: np.ndarray, scale: Any) -> np.ndarray:
        return np.zeros(len(data))

    def estimate_scale(self, predicted: np.ndarray, data: np.ndarray) -> float | None:
        return 0.0


DISTRIBUTIONS: dict[str, Distribution] = {
    distribution.name: distribution
    for distribution in (Normal(), LogNormal(), Poisson(), NegativeBinomial(), Student(), Laplace(), LogLaplace())
}


def get_distribution(kind: str) -> Distribution:
    """Return the distribution named `kind`, or the normal one for a kind that names none, such as "auto"."""
    return DISTRIBUTIONS.get(kind, DISTRIBUTIONS[Normal.name])
