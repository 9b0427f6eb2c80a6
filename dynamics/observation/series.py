"""What a series shows of its noise before any model is fitted."""

from __future__ import annotations

import math

import numpy as np

NORMAL_MEDIAN_DEVIATION = 0.6745  # the median of |z| for a standard normal z
_MIN_RELATIVE_NOISE = 0.01  # of a limit: an instrument is noisier than this near its own
_APPROACH_SAMPLE_COUNT = 25  # of the lowest values above a repeated minimum


def estimate_noise_sd(values: np.ndarray) -> float:
    """Return a model-free estimate of the noise in a series, from high differences. Too high if sampling is coarse."""
    estimates = [
        float(np.median(np.abs(np.diff(values, order))))
        / (NORMAL_MEDIAN_DEVIATION * math.comb(2 * order, order) ** 0.5)
        for order in (2, 4, 6)
        if len(values) >= order + 4
    ]
    return min(estimates, default=float(np.std(values)))


def estimate_quantisation_sd(values: np.ndarray) -> float:
    """Return the standard deviation that writing these values with so few digits must have added."""
    magnitude = float(np.abs(values).max()) or 1.0
    for step in 10.0 ** (np.floor(np.log10(magnitude)) - np.arange(1, 9)):
        if np.abs(values / step - np.round(values / step)).max() < 1e-5:
            return float(step / np.sqrt(12))
    return 0.0


def detect_censored_values(values: np.ndarray, is_run_start: np.ndarray) -> np.ndarray:
    """Return which values pile up at the lowest one, as when an instrument writes its limit for anything below it.

    A plateau repeats its value too, so a limit needs more evidence: noise at that level that rounding could not hide,
    and values that run into it instead of converging to it. A run's first value may be nominal, and does not count.
    """
    uncensored = np.zeros(len(values), bool)
    distinct, counts = np.unique(values[~np.isnan(values) & ~is_run_start], return_counts=True)
    if not (len(distinct) > 3 and 0 < distinct[0] == np.nanmin(values) and counts[0] >= 3 * counts[1:].max()):
        return uncensored
    minimum, resolution = distinct[0], _estimate_resolution(distinct[:8])
    above = values[values > minimum]
    noise_at_minimum = minimum * estimate_noise_sd(np.log(above))  # proportional noise gives the lower estimate there
    if noise_at_minimum <= 3 * resolution / np.sqrt(12) or estimate_noise_sd(above) <= _MIN_RELATIVE_NOISE * minimum:
        return uncensored
    return uncensored if _is_asymptote(minimum, above, resolution) else values == minimum


def _estimate_resolution(distinct: np.ndarray) -> float:
    """Return the step to which ascending `distinct` values were rounded: a power of ten, or one such as 0.25 or 5."""
    spacings = np.diff(distinct)
    multiples = spacings / spacings.min()
    is_lattice = np.abs(multiples - np.round(multiples)).max() < 0.1
    decimal_step = max(estimate_quantisation_sd(distinct) * np.sqrt(12), np.spacing(distinct[0]))
    return float(max(decimal_step, spacings.min()) if is_lattice else decimal_step)


def _is_asymptote(minimum: float, above: np.ndarray, resolution: float) -> bool:
    """Return whether the lowest values `above` are likelier to converge to `minimum` than to cross it.

    An exponential approach is uniform in log(x - minimum), down to half the `resolution`. A decay that crosses a
    detection limit is uniform in log(x).
    """
    lowest = np.sort(above)[:_APPROACH_SAMPLE_COUNT]
    samples, upper = lowest[:-1], lowest[-1]
    converging_density = 1 / ((samples - minimum) * np.log(2 * (upper - minimum) / resolution))
    crossing_density = 1 / (samples * np.log(upper / minimum))
    return bool(np.sum(np.log(converging_density / crossing_density)) > 0)
