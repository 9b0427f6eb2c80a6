"""The kernel that builds the whitening rows of a `CurvePrior`, of which a search over priors needs hundreds."""

from __future__ import annotations

import cmath
import math

import numpy as np

from dynamics.linalg.givens import insert_row_by_givens
from dynamics.runtime.compilation import compile_kernel
from pinn.estimation.splines import SUPPORT


@compile_kernel()
def fill_unit_rows(rows: np.ndarray, order: int, cell_over_length: float, phase_step: float) -> float:
    """Fill the zeroed `rows` (coefficients, SUPPORT) for an amplitude of 1, and return their log-determinant.

    The first `order` rows start the process in its stationary distribution, and the others are its recurrence.
    `phase_step` is the frequency in radians per cell. The result is NaN if the covariance is numerically singular.
    """
    decay = math.sqrt(2 * order - 1) * cell_over_length
    # Row i holds the coefficients of the difference (1 - ρ_1 B)...(1 - ρ_i B) c, the most recent last.
    differences = np.zeros((order + 1, order + 1), np.complex128)
    differences[0, order] = 1.0
    for i in range(order):
        rho = cmath.exp(complex(-decay, -phase_step if i % 2 else phase_step))
        differences[i + 1, order] = 1.0
        for j in range(order):
            differences[i + 1, j] = differences[i, j] - rho * differences[i, j + 1]

    # The covariance of the differences is well conditioned where that of the coefficients is not.
    covariance = np.ones((order + 1, order + 1), np.complex128)
    for i in range(order - 1, -1, -1):
        for j in range(order - 1, -1, -1):
            # 1 - ρ_i conj(ρ_j), without cancellation
            phase = 2 * phase_step * (j % 2 - i % 2)
            real_part = 2 * math.sin(phase / 2) ** 2 - math.expm1(-2 * decay) * math.cos(phase)
            denominator = complex(real_part, -math.exp(-2 * decay) * math.sin(phase))
            covariance[i, j] = (covariance[i, j + 1] + covariance[i + 1, j] - covariance[i + 1, j + 1]) / denominator
    sd = math.sqrt(covariance[0, 0].real)

    # Overwrite `covariance` with its Cholesky factor L, and the first `order` differences with L⁻¹ times them.
    log_determinant = order * math.log(sd) - decay * order * (order - 1) / 2
    for i in range(order):
        for j in range(i + 1):
            for k in range(j):
                covariance[i, j] -= covariance[i, k] * covariance[j, k].conjugate()
            if j < i:
                covariance[i, j] /= covariance[j, j]
                for k in range(order + 1):
                    differences[i, k] -= covariance[i, j] * differences[j, k]
        if not covariance[i, i].real > 0:
            return math.nan
        covariance[i, i] = math.sqrt(covariance[i, i].real)
        log_determinant -= math.log(covariance[i, i].real)
        for k in range(order + 1):
            differences[i, k] /= covariance[i, i]

    row = np.zeros(order)
    for i in range(order):
        if phase_step:  # the real and imaginary parts are twice as many real rows, which a QR reduces
            for unit in (1.0 + 0j, -1j):
                for j in range(order):
                    row[j] = sd * (unit * differences[i, j + 1]).real
                insert_row_by_givens(rows, row, order)
        else:
            for j in range(order):
                rows[i, j] = sd * differences[i, j + 1].real
    for i in range(order, len(rows)):
        first_column = min(i, SUPPORT - 1) - order
        for j in range(order + 1):
            rows[i, first_column + j] = sd * differences[order, j].real
    return log_determinant + (len(rows) - order) * math.log(sd)
