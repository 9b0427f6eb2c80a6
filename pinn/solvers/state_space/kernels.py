"""The compiled loops over time: Gauss-Legendre steps, and a Kalman filter and smoother along them.

Arrays run over the mesh's nodes first, and n is the number of states. Entry k of an array over steps describes the step
from node k to node k + 1, and `is_start` marks the nodes that start a segment. The filter takes one measurement at a
time, so blanks cost nothing (Durbin and Koopman, Time Series Analysis by State Space Methods, sections 4.5 and 6.4).
Their r is an adjoint here, and their u a smoothing error.
"""

import numpy as np

from dynamics.runtime.compilation import compile_kernel

# Three-stage Gauss-Legendre collocation: order 6, and stable however stiff the equations are.
_ROOT_15 = 15**0.5
STAGE_FRACTIONS = np.array([0.5 - _ROOT_15 / 10, 0.5, 0.5 + _ROOT_15 / 10])
STAGE_WEIGHTS = np.array([5, 8, 5]) / 18
BUTCHER_MATRIX = np.array(
    [
        [5 / 36, 2 / 9 - _ROOT_15 / 15, 5 / 36 - _ROOT_15 / 30],
        [5 / 36 + _ROOT_15 / 24, 2 / 9, 5 / 36 - _ROOT_15 / 24],
        [5 / 36 + _ROOT_15 / 30, 2 / 9 + _ROOT_15 / 15, 5 / 36],
    ]
)
_compile = compile_kernel(nogil=True, fastmath={"contract", "reassoc"})


@_compile
def invert_stage_matrices(jacobians: np.ndarray, steps: np.ndarray, inverses: np.ndarray) -> None:
    """Fill `inverses` (nodes, 3n, 3n) with the inverse of I - h (a_sr J_s), by Gauss-Jordan with row pivoting.

    `jacobians` (nodes, 3n, n) stacks the three stages. LAPACK's overhead would be ten times the work at these sizes.
    """
    size, n = jacobians.shape[1:]
    pivots = np.empty(size, np.int64)
    pivot_row = np.empty(size)
    for k in range(len(steps)):
        matrix = inverses[k]
        for i in range(size):
            for stage in range(3):
                multiplier = -steps[k] * BUTCHER_MATRIX[i // n, stage]
                for j in range(n):
                    matrix[i, stage * n + j] = multiplier * jacobians[k, i, j]
            matrix[i, i] += 1.0
        for p in range(size):
            pivot = p
            for i in range(p + 1, size):
                if abs(matrix[i, p]) > abs(matrix[pivot, p]):
                    pivot = i
            pivots[p] = pivot
            scale = 1.0 / matrix[pivot, p]
            matrix[pivot, p] = 1.0
            for j in range(size):
                pivot_row[j] = matrix[pivot, j] * scale
                matrix[pivot, j] = matrix[p, j]
                matrix[p, j] = pivot_row[j]
            for i in range(size):
                multiplier = matrix[i, p]
                if i != p and multiplier != 0.0:
                    matrix[i, p] = 0.0
                    for j in range(size):
                        matrix[i, j] -= multiplier * pivot_row[j]
        for p in range(size - 1, -1, -1):
            if pivots[p] != p:
                for i in range(size):
                    matrix[i, p], matrix[i, pivots[p]] = matrix[i, pivots[p]], matrix[i, p]


@_compile
def filter_covariances(
    transitions: np.ndarray,
    process_covariances: np.ndarray,
    variances: np.ndarray,
    is_start: np.ndarray,
    prior_variances: np.ndarray,
    gains: np.ndarray,
    inverse_sds: np.ndarray,
    filtered_covariances: np.ndarray,
) -> None:
    """Fill `gains`, `inverse_sds` (of the innovations; 0 for a blank) and `filtered_covariances`.

    `process_covariances` (nodes, n, n) are what each step adds. `variances` (nodes, n) are infinite for a blank.
    """
    n = len(prior_variances)
    covariance = np.zeros((n, n))
    product = np.zeros((n, n))
    for k in range(len(is_start)):
        if is_start[k]:
            for i in range(n):
                for j in range(n):
                    covariance[i, j] = prior_variances[i] if i == j else 0.0
        for j in range(n):
            if variances[k, j] < np.inf:
                total = max(covariance[j, j], 0.0) + variances[k, j]
                inverse_sds[k, j] = total**-0.5
                for i in range(n):
                    gains[k, j, i] = covariance[j, i] / total
                for i in range(n):
                    cross_covariance = gains[k, j, i] * total
                    for m in range(n):
                        covariance[i, m] -= cross_covariance * gains[k, j, m]
                for i in range(n):  # exact, where the subtraction above cancels for a precise measurement
                    covariance[i, j] = covariance[j, i] = gains[k, j, i] * variances[k, j]
        for i in range(n):
            for j in range(n):
                filtered_covariances[k, i, j] = covariance[i, j]
                total = 0.0
                for m in range(n):
                    total += transitions[k, i, m] * covariance[j, m]
                product[i, j] = total
        for i in range(n):
            for j in range(i + 1):
                total = process_covariances[k, i, j]
                for m in range(n):
                    total += product[i, m] * transitions[k, j, m]
                covariance[i, j] = covariance[j, i] = total


@_compile
def whiten_increments(
    transitions: np.ndarray, gains: np.ndarray, inverse_sds: np.ndarray, is_start: np.ndarray, increments: np.ndarray
) -> None:
    """Overwrite `increments` (nodes, n, columns), which each step adds to the state, with standardised innovations."""
    n, column_count = increments.shape[1:]
    mean = np.zeros((n, column_count))
    next_mean = np.zeros((n, column_count))
    innovation = np.zeros(column_count)
    for k in range(len(is_start)):
        for i in range(n):
            for c in range(column_count):
                mean[i, c] = 0.0 if is_start[k] else next_mean[i, c]
                next_mean[i, c] = increments[k, i, c]
        for j in range(n):
            multiplier = inverse_sds[k, j]
            for c in range(column_count):
                innovation[c] = mean[j, c]
                increments[k, j, c] = multiplier * mean[j, c]
            if multiplier > 0.0:
                for i in range(n):
                    gain = gains[k, j, i]
                    for c in range(column_count):
                        mean[i, c] -= gain * innovation[c]
        for i in range(n):
            for j in range(n):
                multiplier = transitions[k, i, j]
                for c in range(column_count):
                    next_mean[i, c] += multiplier * mean[j, c]


@_compile
def whiten_forcings(
    decays: np.ndarray, responses: np.ndarray, inverse_sds: np.ndarray, forcings: np.ndarray, innovations: np.ndarray
) -> None:
    """Fill `innovations` (columns, nodes) of one state from the `forcings` (columns, 3 nodes) at the stages.

    It is `whiten_increments` without the array of increments. `decays` are the transitions after the filter's update.
    """
    for c in range(len(forcings)):
        forcing, mean = forcings[c], 0.0
        for k in range(len(decays)):
            innovations[c, k] = inverse_sds[k] * mean
            increment = responses[k, 0] * forcing[3 * k] + responses[k, 1] * forcing[3 * k + 1]
            mean = decays[k] * mean + (increment + responses[k, 2] * forcing[3 * k + 2])


@_compile
def smooth_disturbances(
    transitions: np.ndarray,
    gains: np.ndarray,
    inverse_sds: np.ndarray,
    is_start: np.ndarray,
    innovations: np.ndarray,
    adjoints: np.ndarray,
    smoothing_errors: np.ndarray,
) -> None:
    """Fill the log-likelihood's gradients by each step's end (`adjoints`) and by each measurement's noise."""
    n = inverse_sds.shape[1]
    adjoint = np.zeros(n)
    for k in range(len(is_start) - 1, -1, -1):
        is_end = k + 1 == len(is_start) or is_start[k + 1]
        for i in range(n):
            adjoints[k, i] = 0.0 if is_end else adjoint[i]
        for j in range(n):
            adjoint[j] = 0.0
            for i in range(n):
                adjoint[j] += transitions[k, i, j] * adjoints[k, i]
        for j in range(n - 1, -1, -1):
            smoothing_error = -innovations[k, j] * inverse_sds[k, j]
            for i in range(n):
                smoothing_error -= gains[k, j, i] * adjoint[i]
            smoothing_errors[k, j] = smoothing_error
            adjoint[j] += smoothing_error


@_compile
def smooth_states(
    transitions: np.ndarray,
    gains: np.ndarray,
    filtered_covariances: np.ndarray,
    is_start: np.ndarray,
    increments: np.ndarray,
    adjoints: np.ndarray,
    states: np.ndarray,
) -> None:
    """Fill `states` with the filtered mean plus the correction by later measurements, which is stable under chaos."""
    n = increments.shape[1]
    mean = np.zeros(n)
    next_mean = np.zeros(n)
    for k in range(len(is_start)):
        for i in range(n):
            mean[i] = 0.0 if is_start[k] else next_mean[i]
        for j in range(n):
            innovation = mean[j]
            for i in range(n):
                mean[i] -= gains[k, j, i] * innovation
        for i in range(n):
            states[k, i] = mean[i]
            next_mean[i] = increments[k, i]
        for j in range(n):
            adjoint = 0.0
            for i in range(n):
                adjoint += transitions[k, i, j] * adjoints[k, i]
                next_mean[i] += transitions[k, i, j] * mean[j]
            for i in range(n):
                states[k, i] += filtered_covariances[k, j, i] * adjoint


@_compile
def smooth_disturbance_variances(
    transitions: np.ndarray,
    gains: np.ndarray,
    inverse_sds: np.ndarray,
    is_start: np.ndarray,
    adjoint_covariances: np.ndarray,
    error_variances: np.ndarray,
) -> None:
    """Fill the adjoints' covariances and the smoothing errors' variances, as the noise model predicts them."""
    n = inverse_sds.shape[1]
    covariance = np.zeros((n, n))
    product = np.zeros((n, n))
    for k in range(len(is_start) - 1, -1, -1):
        is_end = k + 1 == len(is_start) or is_start[k + 1]
        for i in range(n):
            for j in range(n):
                adjoint_covariances[k, i, j] = 0.0 if is_end else covariance[i, j]
        for i in range(n):
            for j in range(n):
                total = 0.0
                for m in range(n):
                    total += adjoint_covariances[k, j, m] * transitions[k, m, i]
                product[i, j] = total
        for i in range(n):
            for j in range(i + 1):
                total = 0.0
                for m in range(n):
                    total += product[i, m] * transitions[k, m, j]
                covariance[i, j] = covariance[j, i] = total
        for j in range(n - 1, -1, -1):
            total = inverse_sds[k, j] ** 2
            for i in range(n):
                product[0, i] = 0.0
                for m in range(n):
                    product[0, i] += covariance[i, m] * gains[k, j, m]
                total += product[0, i] * gains[k, j, i]
            error_variances[k, j] = total
            for i in range(n):
                covariance[i, j] -= product[0, i]
                covariance[j, i] -= product[0, i]
            covariance[j, j] += total
