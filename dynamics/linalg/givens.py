"""Update a triangular factor with further rows, by Givens rotations.

The indices of the inner loops are unsigned, so that Numba omits its check for negative ones and vectorises them.
"""

from __future__ import annotations

import numpy as np
from numba import uint64

from dynamics.runtime.compilation import compile_kernel

_MIN_ENTRY = 1e-150  # the square of a smaller one may underflow
BATCH_ROW_COUNT = 16  # a suitable number of rows to gather for one call of `insert_rows_by_givens`


@compile_kernel(fastmath={"contract"})
def insert_row_by_givens(triangle: np.ndarray, row: np.ndarray, width: int) -> None:
    """Rotate `row` into the leading `width` rows and columns of the upper triangular `triangle`. Overwrites `row`."""
    for i in range(uint64(width)):
        entry = row[i]
        if abs(entry) < _MIN_ENTRY:
            continue
        pivot = triangle[i, i]
        norm = np.sqrt(pivot * pivot + entry * entry)
        cosine, sine = pivot / norm, entry / norm
        triangle[i, i] = norm
        for j in range(i + uint64(1), uint64(width)):
            triangle[i, j], row[j] = cosine * triangle[i, j] + sine * row[j], cosine * row[j] - sine * triangle[i, j]
        if pivot == 0.0:
            return


@compile_kernel(fastmath={"contract"})
def _compute_rotation(pivot_square: float, pivot: float, entry: float) -> tuple[float, float, float, float]:
    """Return the new pivot's square and value, and the cosine and sine, of the rotation that annihilates `entry`."""
    if abs(entry) < _MIN_ENTRY:
        return pivot_square, pivot, 1.0, 0.0
    square = pivot_square + entry * entry
    norm = np.sqrt(square)
    reciprocal = 1.0 / norm
    return square, norm, pivot * reciprocal, entry * reciprocal


@compile_kernel(fastmath={"contract"})
def insert_rows_by_givens(triangle: np.ndarray, rows: np.ndarray, row_count: int, width: int) -> None:
    """Apply `insert_row_by_givens` to the first `row_count` of `rows`.

    One row at a time, the processor mostly waits for each square root. Those of four rows in one column are
    independent of one another, and the four rotations share one pass over the row of `triangle`.
    """
    for first in range(0, row_count - 3, 4):
        row0, row1, row2, row3 = rows[first], rows[first + 1], rows[first + 2], rows[first + 3]
        for i in range(uint64(width)):
            if row0[i] == 0.0 and row1[i] == 0.0 and row2[i] == 0.0 and row3[i] == 0.0:
                continue
            pivot = triangle[i, i]
            square, pivot, cosine0, sine0 = _compute_rotation(pivot * pivot, pivot, row0[i])
            square, pivot, cosine1, sine1 = _compute_rotation(square, pivot, row1[i])
            square, pivot, cosine2, sine2 = _compute_rotation(square, pivot, row2[i])
            square, pivot, cosine3, sine3 = _compute_rotation(square, pivot, row3[i])
            triangle[i, i] = pivot
            for j in range(i + uint64(1), uint64(width)):
                upper, lower0, lower1, lower2, lower3 = triangle[i, j], row0[j], row1[j], row2[j], row3[j]
                upper, row0[j] = cosine0 * upper + sine0 * lower0, cosine0 * lower0 - sine0 * upper
                upper, row1[j] = cosine1 * upper + sine1 * lower1, cosine1 * lower1 - sine1 * upper
                upper, row2[j] = cosine2 * upper + sine2 * lower2, cosine2 * lower2 - sine2 * upper
                triangle[i, j], row3[j] = cosine3 * upper + sine3 * lower3, cosine3 * lower3 - sine3 * upper
    for index in range(row_count - row_count % 4, row_count):
        insert_row_by_givens(triangle, rows[index], width)
