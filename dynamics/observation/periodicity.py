"""Oscillations in residuals that are sampled too coarsely to show as an autocorrelation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtri

from dynamics.observation.diagnostics import ResidualDiagnostics
from dynamics.observation.model import ObservationModel

LARGE_ERROR = 0.2  # a `relative_rmse` in which an oscillation could hide
_MAX_ROW_COUNT = 2000  # of each series; the scan costs their square
_MAX_RUN_COUNT = 10
_FREQUENCIES_PER_CYCLE = 6  # for each further cycle over a run, so that one lies near each peak
_MIN_CYCLE_COUNT = 1.5  # an ordinary fit follows fewer
_SIGNIFICANCE_LEVEL = 1e-2


def find_hidden_frequency(
    observations: ObservationModel, predicted: np.ndarray, diagnostics: Sequence[ResidualDiagnostics]
) -> float | None:
    """Return the frequency of an oscillation in large residuals that look like noise from row to row, or None."""
    if any(series.relative_rmse > LARGE_ERROR and not series.is_systematic for series in diagnostics):
        return find_residual_frequency(observations, predicted)
    return None


def find_residual_frequency(observations: ObservationModel, predicted: np.ndarray) -> float | None:
    """Return the frequency of a significant peak in the residuals' periodogram, in radians per time, or None."""
    residuals, samples = observations.data - predicted, []
    for run_index in range(min(len(observations.start_times), _MAX_RUN_COUNT)):
        for column, is_measured in zip(residuals.T, observations.is_measured.T, strict=True):
            rows = np.flatnonzero(is_measured & (observations.run_index == run_index))[:_MAX_ROW_COUNT]
            times = observations.times[rows]
            if len(np.unique(times)) > 8 and np.isfinite(column[rows]).all():
                trend = np.polynomial.Polynomial.fit(times, column[rows], 2)
                samples.append((times - times[0], column[rows] - trend(times)))
    if not samples:
        return None
    longest = max((times for times, _ in samples), key=np.ptp)
    spacings = np.diff(np.unique(longest))
    # Even rows cannot tell a frequency from its alias. Uneven ones resolve as much as their shorter spacings allow.
    max_cycle_count = longest[-1] / max(np.quantile(spacings, 0.25), spacings.mean() / 4) / 2
    cycle_counts = np.arange(_MIN_CYCLE_COUNT, max_cycle_count, 1 / _FREQUENCIES_PER_CYCLE)
    if not len(cycle_counts):
        return None
    frequencies = 2 * np.pi * cycle_counts / longest[-1]
    # Under noise, each sample adds a chi-square with 2 degrees of freedom. Its trend and its sinusoid take 5.
    chi_squares = sum(
        (5 - len(times)) * np.log1p(-_compute_periodogram(times, values, frequencies)) for times, values in samples
    )
    is_significant = np.max(chi_squares) > chdtri(2 * len(samples), _SIGNIFICANCE_LEVEL / (2 * cycle_counts[-1]))
    return float(frequencies[np.argmax(chi_squares)]) if is_significant else None


def _compute_periodogram(times: np.ndarray, values: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return Lomb and Scargle's fraction of the squares that each sinusoid explains. SciPy's takes a second to load."""
    count, waves = len(times), np.exp(1j * np.outer(times, frequencies))
    projections, overlaps = values @ waves, np.einsum("tf,tf->f", waves, waves)
    explained = count * np.abs(projections) ** 2 - (overlaps.conj() * projections**2).real
    explained *= 2 / (count**2 - np.abs(overlaps) ** 2)
    return np.asarray(np.nan_to_num(explained / (values @ values), posinf=0).clip(0, 0.999))
