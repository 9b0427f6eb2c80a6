"""Error metrics of a prediction. Entries whose reference is NaN are skipped."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class ErrorMetrics:
    mae: float
    mse: float
    rmse: float
    relative_l2: float


def compute_errors(predicted: ArrayLike, reference: ArrayLike) -> ErrorMetrics:
    """Return the mean absolute, mean squared, root mean squared and relative L2 error."""
    prediction, truth = np.broadcast_arrays(np.asarray(predicted, float), np.asarray(reference, float))
    has_reference = ~np.isnan(truth)
    with np.errstate(all="ignore"):
        absolute_errors = np.abs(prediction[has_reference] - truth[has_reference])
        absolute_errors[np.isnan(absolute_errors)] = np.inf  # a missing prediction counts as an infinite error
        mse = float(np.mean(absolute_errors**2))
        relative_l2 = float(np.linalg.norm(absolute_errors) / np.linalg.norm(truth[has_reference])) if mse else 0.0
    return ErrorMetrics(float(np.mean(absolute_errors)), mse, mse**0.5, relative_l2)


def compute_relative_l2(predicted: ArrayLike, reference: ArrayLike) -> float:
    """Return |predicted - reference| / |reference| in the L2 norm."""
    return compute_errors(predicted, reference).relative_l2


def compute_censored_errors(predicted: np.ndarray, data: np.ndarray, is_censored: np.ndarray) -> ErrorMetrics:
    """Return the error metrics. Where `is_censored` marks left-censored data, any lower prediction has no error."""
    return compute_errors(np.where(is_censored, np.maximum(predicted, data), predicted), data)
