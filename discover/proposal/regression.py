"""The linear problem from which terms are proposed: a likelihood to second order in the values of one function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.blas import dtrmm


@dataclass(frozen=True)
class Regression:
    """Find a function whose values at `points`, once passed through the linear map `whiten`, match `target`.

    `whiten` takes (columns, points) to (rows, columns). The rows summarise `sample_count` measurements, whose
    variance is unknown but not below `min_variance`. `tempering` multiplies the log-likelihood.
    """

    points: np.ndarray
    whiten: Callable[[np.ndarray], np.ndarray]
    target: np.ndarray
    min_variance: float
    sample_count: int
    tempering: float = 1.0

    def compute_cost(self, sum_of_squares: Any) -> Any:
        """Return the tempered negative log-likelihood of each sum of squares, up to a constant."""
        return self.tempering * compute_gaussian_cost(sum_of_squares, self.sample_count, self.min_variance)

    def whiten_to_unit_norm(self, values: np.ndarray) -> np.ndarray:
        """Return whitened columns of unit norm. One that is undefined somewhere becomes zero."""
        columns = self.whiten(values)
        norms = np.sqrt(np.einsum("rc,rc->c", columns, columns))
        is_unusable = ~(np.isfinite(norms) & (norms > 1e-150))
        columns[:, is_unusable], norms[is_unusable] = 0.0, 1.0
        return np.asarray(np.divide(columns, norms, out=columns))


def compute_gaussian_cost(sum_of_squares: Any, sample_count: float, min_variance: float = 1e-300) -> Any:
    """Return the negative log-likelihood, less its constant, at the best variance of at least `min_variance`."""
    variance = np.maximum(sum_of_squares / sample_count, min_variance)
    return 0.5 * (sum_of_squares / variance + sample_count * np.log(variance))


def build_matrix_regression(
    points: np.ndarray, columns: np.ndarray, values: np.ndarray, residuals: np.ndarray, min_variance: float
) -> Regression:
    """Return the regression in which `values` at `points` leave `residuals`, with at most one more row than points.

    `columns` (rows, points) holds the residuals' derivatives by those values.
    """
    matrix, reduced = reduce_rows(columns, residuals)
    return Regression(points, partial(_apply_matrix, matrix), matrix @ values - reduced, min_variance, len(residuals))


def reduce_rows(columns: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a matrix and a vector with the same inner products as the arguments, and fewer rows if possible."""
    if len(columns) <= columns.shape[1]:
        return np.ascontiguousarray(columns), residuals
    gram = columns.T @ columns
    norms = np.sqrt(gram.diagonal()) + 1e-150
    triangle = cholesky(gram / np.outer(norms, norms) + 1e-12 * np.eye(len(gram)), check_finite=False)
    reduced = solve_triangular(triangle, residuals @ columns / norms, trans="T", check_finite=False)
    remainder = np.sqrt(max(residuals @ residuals - reduced @ reduced, 0.0))
    return np.vstack([triangle * norms, np.zeros(len(gram))]), np.r_[reduced, remainder]


def _apply_matrix(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    if len(matrix) <= matrix.shape[1]:
        return np.asarray((values @ matrix.T).T)
    # Above its zero last row, it is triangular, which halves the work.
    product = np.zeros((len(values), len(matrix)))
    product[:, :-1] = dtrmm(1.0, matrix[:-1].T, values.T, lower=True, trans_a=True).T
    return product.T


def solve_least_squares_stack(columns: np.ndarray, targets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Solve by the normal equations with one refinement. A solution is NaN if one of its columns is undefined.

    `columns` is shaped (problems, columns, rows), with zeros where `mask` (problems, columns) is false.
    """
    identity = np.eye(columns.shape[1])
    grams = columns @ columns.mT + ~mask[:, None] * identity
    is_undefined = ~np.isfinite(grams.sum(axis=(1, 2)))
    grams[is_undefined] = identity
    norms = np.sqrt(grams.diagonal(axis1=1, axis2=2)) + 1e-150
    scales = norms[:, :, None] * norms[:, None]
    inverses = np.linalg.inv(grams / scales + 1e-13 * identity) / scales
    inverses[is_undefined] = np.nan
    solutions = inverses @ (columns @ targets[..., None])
    residuals = targets[..., None] - columns.mT @ solutions
    return np.asarray((solutions + inverses @ (columns @ residuals))[..., 0])


def solve_linear(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares coefficients of `columns` (rows, columns), or NaN if a column is undefined."""
    return np.asarray(solve_least_squares_stack(columns.T[None], target, np.ones((1, columns.shape[1]), bool))[0])
