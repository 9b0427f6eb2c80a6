"""The observation model of a problem: its measured values, and all that a fit needs to know of their noise.

Predictions and residuals are shaped (rows, series). `Noise` holds one `NoiseModel` for each series, whose arrays have
one element for each measured value of that series.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from dynamics.observation.likelihood import SeriesLikelihood
from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.selection import (
    estimate_combined_noise,
    propose_growing_noises,
    select_noise_model,
    with_run_scales,
)
from dynamics.observation.series import estimate_noise_sd, estimate_quantisation_sd
from dynamics.observation.specification import NoiseChoice

Noise = tuple[NoiseModel, ...]

MIN_RELATIVE_NOISE = 1e-8  # of a series' magnitude: below this, the error is the solver's
_MIN_SELECTABLE_NOISE = 1e-4  # the same; less is rounding, or a fit that has yet to converge, and shows no kind
_INITIAL_DISPERSION = 0.05


class MeasuredSeries(Protocol):
    """Its arrays have one element for each row of the table."""

    @property
    def label(self) -> str: ...
    @property
    def values(self) -> np.ndarray: ...
    @property
    def is_censored(self) -> np.ndarray: ...
    @property
    def sds(self) -> np.ndarray | None: ...
    @property
    def noise(self) -> NoiseChoice: ...


class ObservationModel:
    def __init__(
        self, series: Sequence[MeasuredSeries], times: np.ndarray, run_index: np.ndarray, start_times: np.ndarray
    ):
        """`times` and `run_index` have an element for each row, and `start_times` one for each run."""
        self.series, self.times, self.run_index, self.start_times = tuple(series), times, run_index, start_times
        self.data = np.column_stack([item.values for item in series])
        self.is_measured = ~np.isnan(self.data)
        self.is_uncensored = self.is_measured & ~np.column_stack([item.is_censored for item in series])
        columns = self.split_by_series(self.data)
        self.magnitudes = np.array([np.abs(values).max() or 1.0 for values in columns])
        self.min_magnitudes = np.array([np.abs(values).min() for values in columns])
        self.model_free_sds = np.array([estimate_noise_sd(values) for values in columns])
        self.quantisation_sds = np.array([estimate_quantisation_sd(values) for values in columns])
        self._is_shared = np.array([item.noise.is_shared for item in series])

    def with_data(self, data: np.ndarray) -> ObservationModel:
        """Return the model of slightly different values in the same cells."""
        other = copy.copy(self)
        other.data = data
        return other

    @property
    def is_plain_least_squares(self) -> bool:
        return bool(self._is_shared.all())

    @property
    def has_free_scales(self) -> bool:
        """Whether the model file leaves the magnitude of every series' noise to the fit."""
        return not any(item.noise.sd or item.noise.distribution.is_count for item in self.series)

    def split_by_series(self, values: np.ndarray) -> list[np.ndarray]:
        """Return each series' measured cells of `values`."""
        return [column[mask] for column, mask in zip(values.T, self.is_measured.T, strict=True)]

    def find_run_starts(self, row_mask: np.ndarray) -> np.ndarray:
        """Return which of the selected rows begin a run."""
        return np.asarray(np.diff(self.run_index[row_mask], prepend=-1) != 0)

    def compute_residuals(self, predicted: np.ndarray, noise: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitened residuals and their derivatives by the prediction. Both are 0 in blank cells."""
        residuals, derivatives = np.zeros_like(predicted), np.zeros_like(predicted)
        for index, (model, mask) in enumerate(zip(noise, self.is_measured.T, strict=True)):
            whitened = model.whiten(predicted[mask, index], self.data[mask, index])
            residuals[mask, index], derivatives[mask, index] = whitened
        return residuals, derivatives

    def compute_information_factors(self, predicted: np.ndarray, noise: Noise) -> np.ndarray:
        """Return the factors that turn the residuals' derivatives into roots of Fisher's information."""
        factors = np.ones_like(predicted)
        for index, (model, mask) in enumerate(zip(noise, self.is_measured.T, strict=True)):
            factors[mask, index] = model.compute_information_factors(predicted[mask, index], self.data[mask, index])
        return factors

    def compute_deviance(self, predicted: np.ndarray, noise: Noise) -> float:
        """Return twice the negative log-likelihood, less log 2π for each value."""
        columns = zip(noise, self.split_by_series(predicted), self.split_by_series(self.data), strict=True)
        return sum(model.compute_deviance(values, data) for model, values, data in columns)

    def build_series_likelihoods(self, noise: Noise) -> list[SeriesLikelihood]:
        return [
            SeriesLikelihood(data[mask], self.find_run_starts(mask), model, item.noise.is_selectable)
            for item, model, data, mask in zip(self.series, noise, self.data.T, self.is_measured.T, strict=True)
        ]

    def sample_observations(self, predicted: np.ndarray, noise: Noise, rng: np.random.Generator) -> np.ndarray:
        """Return simulated data in the measured cells, and NaN in the others."""
        data = np.full(predicted.shape, np.nan)
        for index, (model, mask) in enumerate(zip(noise, self.is_measured.T, strict=True)):
            data[mask, index] = model.sample(predicted[mask, index], rng)
        return data

    def compute_relative_noise(self, noise: Noise) -> np.ndarray:
        """Return each series' sd at half of its magnitude, over that magnitude."""
        pairs = zip(noise, self.magnitudes, strict=True)
        return np.array([model.compute_sd(magnitude[None] / 2)[0] / magnitude for model, magnitude in pairs])

    def compute_min_relative_noise(self, noise: Noise) -> float:
        """Return the least sd of any value, over its series' magnitude."""
        triples = zip(noise, self.min_magnitudes, self.magnitudes, strict=True)
        return min(float(model.compute_sd(least[None])[0] / magnitude) for model, least, magnitude in triples)

    def with_min_relative_noise(self, noise: Noise, fraction: float) -> Noise:
        pairs = zip(noise, self.magnitudes, strict=True)
        return tuple(model.with_min_relative_scale(fraction, magnitude) for model, magnitude in pairs)

    def build_initial_noise(self) -> Noise:
        """Return generous scales, since the first curves are too stiff to follow precise data."""
        scales = np.clip(self.model_free_sds / self.magnitudes, 1e-3, 0.05) * self.magnitudes
        scales[self._is_shared] = scales[self._is_shared].max(initial=0.0)
        result = []
        for item, scale, magnitude, mask in zip(self.series, scales, self.magnitudes, self.is_measured.T, strict=True):
            distribution = item.noise.distribution
            noise = NoiseModel(
                distribution.name, scale, is_censored=item.is_censored[mask] if item.is_censored.any() else None
            )
            if item.sds is not None:
                median_sd = float(np.median(item.sds[mask]))
                noise = replace(noise, scale=median_sd, scale_factors=item.sds[mask] / median_sd)
            elif distribution.is_count:
                noise = replace(noise, scale=_INITIAL_DISPERSION if distribution.has_scale else 0.0)
            elif distribution.is_logarithmic and item.noise.stated is None:
                least = np.min(item.values[item.values > 0], initial=magnitude)
                noise = replace(noise, scale=3 * scale / magnitude, floor=least * (0.5 if 0 in item.values else 1e-3))
            result.append(noise)
        return tuple(result)

    def estimate_noise(self, predicted: np.ndarray, noise: Noise, fitted_dofs: np.ndarray) -> Noise:
        """Return the kinds and scales that the residuals of a fit under `noise` show.

        `fitted_dofs` holds the degrees of freedom that the fit takes from each series.
        """
        relative_noise, selected = self.compute_relative_noise(noise), list(noise)
        for index, item in enumerate(self.series):
            if not item.noise.may_fit_floor:
                continue
            if relative_noise[index] < _MIN_SELECTABLE_NOISE:
                selected[index] = NoiseModel("normal", self.magnitudes[index], is_censored=noise[index].is_censored)
                continue
            selected[index] = self.select_series_noise(index, predicted, noise[index])
            if len(self.start_times) > 1 and not selected[index].distribution.is_count:
                mask = self.is_measured[:, index]
                columns = predicted[mask, index], self.data[mask, index], self.run_index[mask]
                selected[index] = with_run_scales(selected[index], *columns)
        return self._estimate_scales(predicted, tuple(selected), fitted_dofs)

    def select_series_noise(self, index: int, predicted: np.ndarray, fitted: NoiseModel) -> NoiseModel:
        """Return the kind and floor that one series' residuals show, after a fit under the noise `fitted`."""
        mask = self.is_measured[:, index]
        # A value at the very start is often a nominal one, or one that the model cannot move.
        is_later = self.times[mask] > self.start_times[self.run_index[mask]]
        if not is_later.any():
            is_later[:] = True
        is_censored = None if fitted.is_censored is None else fitted.is_censored[is_later]
        columns = predicted[mask, index][is_later], self.data[mask, index][is_later]
        if self.series[index].noise.is_selectable:
            selected = select_noise_model(*columns, self.quantisation_sds[index], is_censored, fitted.kind)
        else:
            selected = estimate_combined_noise(*columns, self.quantisation_sds[index], is_censored)
        return replace(selected, is_censored=fitted.is_censored)

    def propose_series_noises(self, index: int, predicted: np.ndarray, fitted: NoiseModel) -> list[NoiseModel]:
        """Return the other kinds that are worth a refit of one series, after a fit under the noise `fitted`.

        Random effects shrink the residuals. That counts against Poisson noise alone, which has no scale to fit, so it
        is proposed unless it is clearly wrong.
        """
        mask, selected = self.is_measured[:, index], self.select_series_noise(index, predicted, fitted)
        proposals = {} if selected.kind == fitted.kind else {selected.kind: selected}
        if poisson := propose_growing_noises(fitted, predicted[mask, index], self.data[mask, index]).get("poisson"):
            proposals.setdefault(poisson.kind, poisson)
        return list(proposals.values())

    def _estimate_scales(self, predicted: np.ndarray, noise: Noise, fitted_dofs: np.ndarray) -> Noise:
        residual_dofs = np.maximum(self.is_measured.sum(axis=0) - fitted_dofs, 0.5)
        result = []
        for index, (item, model) in enumerate(zip(self.series, noise, strict=True)):
            if item.sds is None:
                is_shared = self._is_shared[index]
                is_pooled = self._is_shared if is_shared else np.arange(len(noise)) == index
                cells, pooled = self.is_measured & is_pooled, replace(model, is_censored=None) if is_shared else model
                pooled = pooled.estimate_scale(predicted[cells], self.data[cells], residual_dofs[is_pooled].sum())
                model = replace(model, scale=pooled.scale)
                model = model.with_min_relative_scale(MIN_RELATIVE_NOISE, self.magnitudes[is_pooled].max())
                if model.kind == "normal" and not is_shared:
                    model = replace(model, scale=max(model.scale, self.quantisation_sds[index]))
            result.append(model)
        return tuple(result)

    def maximize_scales(self, predicted: np.ndarray, noise: Noise) -> Noise:
        """Return `noise` at its maximum-likelihood scales, without a correction for the degrees of freedom."""
        return self._estimate_scales(predicted, noise, np.zeros(len(noise)))

    def generate_alternative_noises(self, predicted: np.ndarray, fitted: Noise, initial: Noise) -> Iterator[Noise]:
        """Yield `initial` with proportional, and then with Poisson noise in the series where that is worth a refit.

        A fit under additive noise follows the large values and neglects the small, so its residuals favour that noise.
        """
        proposals: list[dict[str, NoiseModel]] = []
        relative_noise = self.compute_relative_noise(fitted)
        for index, (item, mask) in enumerate(zip(self.series, self.is_measured.T, strict=True)):
            proposals.append({})
            if item.noise.may_fit_floor and relative_noise[index] >= _MIN_SELECTABLE_NOISE:
                proposals[-1] = propose_growing_noises(fitted[index], predicted[mask, index], self.data[mask, index])
            if item.noise.is_combined:
                proposals[-1].pop("poisson", None)
        for kind in ("lognormal", "poisson"):
            if any(kind in by_kind for by_kind in proposals):
                yield tuple(by_kind.get(kind, model) for by_kind, model in zip(proposals, initial, strict=True))

    def count_noise_parameters(self, noise: Noise) -> int:
        count = int(self._is_shared.any())
        for item, model in zip(self.series, noise, strict=True):
            if item.sds is None and not item.noise.is_shared and model.distribution.has_scale:
                count += len(np.unique(model.scale_factors))
                count += int(item.noise.may_fit_floor and model.distribution.is_logarithmic)
        return count

    def find_run_scales(self, index: int, noise: NoiseModel) -> dict[int, float]:
        """Return one series' scale by run index if the fit gave its runs scales of their own, or else nothing."""
        if not self.series[index].noise.may_fit_floor or not np.ndim(noise.scale_factors):
            return {}
        runs = self.run_index[self.is_measured[:, index]].tolist()
        return dict(zip(runs, np.multiply(noise.scale, noise.scale_factors).tolist(), strict=True))
