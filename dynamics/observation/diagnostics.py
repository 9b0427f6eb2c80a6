"""Whether a model's predictions follow the data, or miss them by more than noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from scipy.special import chdtri

from dynamics.observation.model import Noise, ObservationModel
from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.series import estimate_noise_sd, estimate_quantisation_sd

# These four are thresholds on `relative_rmse`.
MAX_ACCEPTABLE_ERROR = 0.1
_MIN_POOR_ERROR = 0.5**0.5  # half of the variance is left
_ERROR_OF_MEAN = 0.9
_NEGLIGIBLE_ERROR = 1e-4  # what rounding or an ODE solver leaves in simulated data

_WRAP_PERIODS = (2 * np.pi, 360.0)
_NORMAL_ABSOLUTE_QUARTILE = 0.3186  # the lower quartile of |z| for a standard normal z
_ERROR_OF_ZERO = 0.9  # of the data's norm: a prediction of zero would do about as well
_CHANCE_GAIN = 10.0  # in deviance: about what a search gains from noise with each parameter
_SIGNIFICANCE_LEVEL = 1e-3  # of the test for given standard deviations that are too small
_OUTLIER_RATIO = 6.0  # to the residual that four in five stay below


@dataclass(frozen=True)
class ResidualDiagnostics:
    """Of one series."""

    label: str
    relative_rmse: float  # over the standard deviation of the data
    autocorrelation: float  # at lag 1; zero unless significant
    error_to_noise_ratio: float  # the RMSE over the noise that the series shows without any model
    outlier_times: tuple[float, ...]
    is_no_better_than_zero: bool
    sd_ratio: float  # of the residuals to the user's standard deviations, if significantly above 1; otherwise 1
    wrap_period: float  # if the data are an angle that wraps where the prediction does not; otherwise 0
    is_piecewise_smooth: bool  # whether the data's noise, between any jumps, is far smaller than the error
    is_periodic: bool = False  # whether the residuals oscillate, too fast for `autocorrelation` to show it

    @property
    def is_negligible(self) -> bool:
        return self.relative_rmse <= _NEGLIGIBLE_ERROR

    @property
    def is_systematic(self) -> bool:
        has_pattern = self.autocorrelation > 0 or self.error_to_noise_ratio > 5 or self.is_periodic
        return self.relative_rmse > _NEGLIGIBLE_ERROR and has_pattern

    @property
    def explains_nothing(self) -> bool:
        """Whether zero would predict as well or, where the data are more than noise, their mean would."""
        is_like_mean = self.is_systematic and self.is_piecewise_smooth and self.relative_rmse > _ERROR_OF_MEAN
        return self.is_no_better_than_zero or is_like_mean

    @property
    def has_lack_of_fit(self) -> bool:
        return self.is_systematic and self.relative_rmse > MAX_ACCEPTABLE_ERROR and self.error_to_noise_ratio > 2


def compute_residual_diagnostics(
    observations: ObservationModel,
    predicted: np.ndarray,
    noise: Noise,
    parameter_count: int,
    has_given_sd: Sequence[bool],
    row_orders: Sequence[np.ndarray] = (),
) -> list[ResidualDiagnostics]:
    """Return the diagnostics of each series. `predicted` is shaped (rows, series).

    A pattern is sought in the order of the rows, and in each of `row_orders`.
    """
    residuals, result = observations.compute_residuals(predicted, noise)[0], []
    for index, (series, model) in enumerate(zip(observations.series, noise, strict=True)):
        columns = np.array([observations.times, predicted[:, index], observations.data[:, index], residuals[:, index]])
        is_used = observations.is_uncensored[:, index]
        candidates = [
            _compute_series_diagnostics(series.label, model, columns[:, rows], parameter_count, has_given_sd[index])
            for rows in (is_used, *(order[is_used[order]] for order in row_orders))
        ]
        result.append(max(candidates, key=lambda candidate: candidate.autocorrelation))
    return result


def _compute_series_diagnostics(
    label: str, noise: NoiseModel, columns: np.ndarray, parameter_count: int, has_given_sd: bool
) -> ResidualDiagnostics:
    times, predicted, data, residuals = columns
    raw_errors, wrap_period = _compute_relative_errors(predicted, data), _detect_wrap_period(data, predicted)
    raw_data, predicted, data = data, noise.apply_variance_stabilizer(predicted), noise.apply_variance_stabilizer(data)
    stabilized_errors = raw_errors if data is raw_data else _compute_relative_errors(predicted, data)
    # An error has to show on both axes: large values alone, or small ones alone, do not reject a model.
    relative_rmse, error_to_noise_ratio = np.minimum(raw_errors, stabilized_errors).tolist()
    distances = np.abs(predicted - data)
    is_outlier = distances > max(_OUTLIER_RATIO * float(np.quantile(distances, 0.8)), 0.05 * float(data.std()))
    relative_norm = float(np.linalg.norm(distances) / (np.linalg.norm(data) + 1e-300))
    is_like_zero = (
        relative_norm > _ERROR_OF_ZERO and -2 * len(data) * np.log(relative_norm) < _CHANCE_GAIN * parameter_count
    )
    chi_square = float(residuals @ residuals)
    is_overdispersed = has_given_sd and chi_square > chdtri(len(data), _SIGNIFICANCE_LEVEL)
    return ResidualDiagnostics(
        label=label,
        relative_rmse=relative_rmse,
        autocorrelation=detect_lag_one_correlation(residuals) if relative_rmse > _NEGLIGIBLE_ERROR else 0.0,
        error_to_noise_ratio=error_to_noise_ratio,
        outlier_times=tuple(times[is_outlier].tolist()),
        is_no_better_than_zero=bool(is_like_zero),
        sd_ratio=(chi_square / len(data)) ** 0.5 if is_overdispersed else 1.0,
        wrap_period=wrap_period,
        is_piecewise_smooth=float(np.sqrt(np.mean(distances**2))) > 5 * _estimate_model_free_sds(data.tobytes())[1],
    )


def detect_lag_one_correlation(residuals: np.ndarray) -> float:
    """Return the correlation of adjacent residuals, or zero if it is within three standard errors of none.

    One large residual can hide a pattern in all the others, so failing that they are clipped.
    """
    limit = 4 * float(np.median(np.abs(residuals)))
    for values in (residuals, residuals.clip(-limit, limit)):
        correlation = float(values[1:] @ values[:-1]) / (float(values @ values) + 1e-300)
        if correlation * np.sqrt(len(values)) > 3:
            return correlation
    return 0.0


@lru_cache(maxsize=16)
def _estimate_model_free_sds(data_bytes: bytes) -> tuple[float, float]:
    """Return the noise sd of float64 data, and that between their jumps. Cached, since a fit is diagnosed often."""
    data = np.frombuffer(data_bytes)
    return estimate_noise_sd(data), _estimate_noise_between_jumps(data)


def _estimate_noise_between_jumps(data: np.ndarray) -> float:
    """Return the noise's sd from the lower quartile of the second differences, which frequent jumps do not raise."""
    if len(data) < 4:
        return float(data.std())
    quartile = float(np.quantile(np.abs(np.diff(data, 2)), 0.25))
    return max(quartile / (_NORMAL_ABSOLUTE_QUARTILE * 6**0.5), estimate_quantisation_sd(data))


def _detect_wrap_period(data: np.ndarray, predicted: np.ndarray) -> float:
    """Return 2 pi or 360 if `data` jump by that period where `predicted` does not, and are smooth once unwrapped."""
    for period in _WRAP_PERIODS:
        if not 0.5 * period < np.ptp(data) < 1.2 * period:
            continue
        is_jump = np.abs(np.diff(data)) > period / 2
        if len(data) < 4 or not is_jump.any() or np.median(np.abs(np.diff(data - predicted))[is_jump]) < period / 2:
            continue
        curvatures = np.abs(np.diff(np.unwrap(data, period=period), 2))
        if np.quantile(curvatures[is_jump[1:] | is_jump[:-1]], 0.75) < 0.1 * period:
            return period
    return 0.0


def _compute_relative_errors(predicted: np.ndarray, data: np.ndarray) -> tuple[float, float]:
    """Return the RMSE over the standard deviation of the data, and over their model-free noise."""
    rmse, magnitude = float(np.sqrt(np.mean((predicted - data) ** 2))), float(np.abs(data).max()) or 1.0
    noise_sd = _estimate_model_free_sds(data.tobytes())[0]
    if len(data) > 30:  # that estimate is a median, so noise that grows with the value needs the residuals too
        noise_sd = max(noise_sd, float(np.std(np.diff(predicted - data))) / 2**0.5)
    return rmse / max(float(data.std()), 0.01 * magnitude), rmse / max(noise_sd, 1e-12 * magnitude)


def find_lack_of_fit(diagnostics: Sequence[ResidualDiagnostics]) -> list[ResidualDiagnostics]:
    """Return those that noise cannot explain. A short series cannot prove its error systematic, so it takes several."""
    misfits = [series for series in diagnostics if series.has_lack_of_fit]
    is_proven = any(series.autocorrelation for series in misfits) or 2 * len(misfits) >= len(diagnostics)
    return misfits if is_proven else []


def classify_adequacy(
    diagnostics: Sequence[ResidualDiagnostics],
) -> tuple[Literal["within-noise", "approximate", "poor"], list[ResidualDiagnostics]]:
    """Return how well the model fits, and the series that make it no better."""
    poor = [series for series in find_lack_of_fit(diagnostics) if series.relative_rmse > _MIN_POOR_ERROR]
    poor = poor or [series for series in diagnostics if series.wrap_period]
    if poor:
        return "poor", poor
    if all(series.explains_nothing for series in diagnostics):
        return "poor", list(diagnostics)
    inexact = [series for series in diagnostics if series.is_systematic or series.sd_ratio > 1]
    return "approximate" if inexact else "within-noise", inexact


def describe_errors(diagnostics: Sequence[ResidualDiagnostics]) -> str:
    return " and ".join(f"'{series.label}' by {series.relative_rmse:.0%}" for series in diagnostics)


def compute_autocorrelation_inflation(
    observations: ObservationModel, diagnostics: Sequence[ResidualDiagnostics], min_autocorrelation: float = 0.0
) -> float:
    """Return the factor on standard errors if the residuals follow a first-order autoregression."""
    if observations.is_plain_least_squares:
        return 1.0
    autocorrelation = max(min_autocorrelation, *(series.autocorrelation for series in diagnostics))
    return float(np.sqrt(min((1 + autocorrelation) / (1 - autocorrelation + 1e-12), len(observations.data))))
