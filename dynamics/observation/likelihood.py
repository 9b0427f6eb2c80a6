"""The maximised log-likelihood of a fit, with AR(1) noise where the model file leaves the noise open.

The reported estimates assume independent noise. Under AR(1) noise they are not the optimum, and the log-likelihood at
them can fall when a parameter is added. So the parameters are refitted here, for the score only.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dynamics.observation.autocorrelation import maximize_ar1_likelihood, whiten_ar1
from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.selection import list_noise_floors
from dynamics.observation.series import estimate_quantisation_sd
from dynamics.statistics.estimates import Score

_MAX_REFIT_COUNT = 30
_LOG_LIKELIHOOD_TOLERANCE = 1e-3
_SOLVER_RELATIVE_ERROR = 1e-6  # smaller residuals are the solver's error, whose smoothness says nothing of the model


@dataclass(frozen=True)
class SeriesLikelihood:
    """The measured values of one series, in row order, with their noise model."""

    data: np.ndarray
    is_run_start: np.ndarray
    noise: NoiseModel
    is_noise_selectable: bool  # False if the model file names the noise, which then keeps its textbook density
    autocorrelation: float = 0.0

    def compute_log_density(self, predicted: np.ndarray) -> float:
        """Return the joint log-density of `data` in its own units."""
        log_likelihood = self.noise.sum_log_densities(predicted, self.data)
        if not self.autocorrelation:
            return log_likelihood
        residuals = self.noise.whiten(predicted, self.data)[0]
        innovations = whiten_ar1(residuals, self.is_run_start, self.autocorrelation)
        log_determinant = np.count_nonzero(~self.is_run_start) * math.log1p(-(self.autocorrelation**2))
        return log_likelihood + float(residuals @ residuals - innovations @ innovations - log_determinant) / 2

    @property
    def selectable_parameter_count(self) -> int:
        """The noise parameters whose number depends on the selection: a scale, a floor and an autocorrelation."""
        return self.noise.distribution.has_scale + self.noise.distribution.is_logarithmic + (self.autocorrelation > 0)


@dataclass(frozen=True)
class AutocorrelationGain:
    """The difference between the optimum under AR(1) noise and the fit under independent noise."""

    log_likelihood: float
    parameter_count: int
    autocorrelations: tuple[float, ...]  # one for each series

    @staticmethod
    def create_zero(series_count: int) -> AutocorrelationGain:
        return AutocorrelationGain(0.0, 0, (0.0,) * series_count)

    @property
    def penalized(self) -> float:
        """Half of the reduction in AIC."""
        return self.log_likelihood - self.parameter_count

    def add_to(self, score: Score) -> Score:
        """Return `score`, which assumes independent noise, with this gain."""
        log_likelihood = score.log_likelihood + self.log_likelihood
        return Score(
            log_likelihood, score.parameter_count + self.parameter_count, score.sample_count, self.log_likelihood
        )


# Continues from its last optimum, and returns each series' predictions, or None if the fit fails.
Refit = Callable[[Sequence[SeriesLikelihood]], Sequence[np.ndarray] | None]


def compute_autocorrelation_gain(
    independent: Sequence[SeriesLikelihood], predicted: Sequence[np.ndarray], refit: Refit | None
) -> AutocorrelationGain:
    """Maximise over the noise scale, the autocorrelation and, by `refit`, the parameters, by coordinate ascent.

    A series gets an autocorrelation only if that lowers the AIC, so the gain in log-likelihood is never negative.
    """
    indices = [index for index, series in enumerate(independent) if _is_autocorrelated(series, predicted[index])]
    zero = AutocorrelationGain.create_zero(len(independent))
    if not indices:
        return zero
    initial_log_likelihood = compute_log_likelihood(independent, predicted)

    def maximize(predicted: Sequence[np.ndarray] | None) -> AutocorrelationGain:
        noises, gain = list(independent), AutocorrelationGain(-math.inf, 0, ())
        for _ in range(_MAX_REFIT_COUNT):
            if predicted is None:
                break
            for index in indices:
                noises[index] = _select_ar1_noise(independent[index], predicted[index])
            previous = gain
            gain = AutocorrelationGain(
                compute_log_likelihood(noises, predicted) - initial_log_likelihood,
                _count_parameters(noises) - _count_parameters(independent),
                tuple(series.autocorrelation for series in noises),
            )
            if not gain.penalized > previous.penalized + _LOG_LIKELIHOOD_TOLERANCE:
                return max(previous, gain, key=lambda item: item.penalized)
            predicted = refit(noises) if refit else None
        return gain

    gains = [zero, maximize(predicted)]
    if refit:
        # A systematic error has further optima, at which the model fits the absolute or relative changes between rows.
        for kind in ("normal", "lognormal"):
            noises = list(independent)
            for index in indices:
                noises[index] = _build_random_walk(independent[index], predicted[index], kind)
            gains.append(maximize(refit(noises)))
    return max(gains, key=lambda gain: gain.penalized)


def _build_random_walk(series: SeriesLikelihood, predicted: np.ndarray, kind: str) -> SeriesLikelihood:
    """Return the noise of this kind, with the lowest floor, an autocorrelation near 1 and the best scale."""
    candidate = [item for item in _generate_ar1_candidates(series, predicted) if item.noise.kind == kind][-1]
    autocorrelation = max(1 - 0.01 / len(series.data), candidate.autocorrelation)
    scale = candidate.noise.scale * math.sqrt((1 - candidate.autocorrelation**2) / (1 - autocorrelation**2))
    return replace(candidate, noise=replace(candidate.noise, scale=scale), autocorrelation=autocorrelation)


def _count_parameters(series: Sequence[SeriesLikelihood]) -> int:
    return sum(item.selectable_parameter_count for item in series)


def compute_log_likelihood(series: Sequence[SeriesLikelihood], predicted: Sequence[np.ndarray]) -> float:
    """Return the joint log-density of all series' data. `predicted` holds each one's predictions."""
    return sum(item.compute_log_density(values) for item, values in zip(series, predicted, strict=True))


def _is_autocorrelated(series: SeriesLikelihood, predicted: np.ndarray) -> bool:
    """Return whether an autocorrelation lowers the AIC of the series' residuals."""
    if (
        not series.is_noise_selectable or series.noise.is_censored is not None
    ):  # censored AR(1) has no closed-form density
        return False
    if not np.linalg.norm(predicted - series.data) > _SOLVER_RELATIVE_ERROR * np.linalg.norm(series.data):
        return False
    residuals = series.noise.whiten(predicted, series.data)[0]
    return maximize_ar1_likelihood(residuals, series.is_run_start).log_likelihood_gain > 1


def _select_ar1_noise(independent: SeriesLikelihood, predicted: np.ndarray) -> SeriesLikelihood:
    """Return the noise with the lowest AIC.

    The kind is selected again, because a systematic error can look like proportional noise to one of two nested models.
    """
    candidates = [independent, *_generate_ar1_candidates(independent, predicted)]
    return max(candidates, key=lambda item: item.compute_log_density(predicted) - item.selectable_parameter_count)


def _generate_ar1_candidates(series: SeriesLikelihood, predicted: np.ndarray) -> Iterator[SeriesLikelihood]:
    data = series.data
    floors, quantisation_sd = list_noise_floors(data, estimate_quantisation_sd(data))
    # On the tangent, a prediction of zero has constant residuals, which an autocorrelation near 1 would reward.
    unit_noises = [NoiseModel("normal", 1.0)]
    unit_noises += [NoiseModel("lognormal", 1.0, float(floor), has_exact_tail=True) for floor in floors]
    for unit_noise in unit_noises:
        noise = replace(unit_noise, scale_factors=series.noise.scale_factors)
        optimum = maximize_ar1_likelihood(noise.whiten(predicted, data)[0], series.is_run_start)
        # An innovation cannot be known more precisely than the values are written.
        min_sd = quantisation_sd / float(unit_noise.compute_sd(data).min()) / math.sqrt(1 - optimum.autocorrelation**2)
        noise = replace(noise, scale=max(optimum.sd, min_sd))
        yield replace(series, noise=noise, autocorrelation=optimum.autocorrelation)
