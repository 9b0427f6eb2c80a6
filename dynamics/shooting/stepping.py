"""Stiff integration of states together with their sensitivities, for any compiled right-hand side.

The method is that of numerical differentiation formulas of orders 1 to 5, in backward differences (Shampine and
Reichelt, SIAM J. Sci. Comput. 18, 1997). The sensitivities need the Jacobian at every step anyway, and with it one
Newton iteration from the predictor is enough. So a step is one call of the right-hand side and one linear solve.

A `path` is shaped (states, 1 + directions): each state, then its derivatives. The `slots` of every program hold the
time, the time at which steps in time are read, the tolerance, the states, the parameters and the inputs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dynamics.models import event_location
from dynamics.models.event_location import MAX_CHANGE, MIN_RELATIVE_STEP
from dynamics.runtime.compilation import compile_kernel
from dynamics.shooting.machine_code import Program

FIRST_STATE = 3  # its slot
_MAX_ORDER = 5
_KAPPA = np.array([0, -0.1850, -1 / 9, -0.0823, -0.0415, 0, 0])
_GAMMA = np.r_[0, np.cumsum(1 / np.arange(1, _MAX_ORDER + 2))]
_ALPHA = (1 - _KAPPA) * _GAMMA
_ERROR_CONSTANTS = _KAPPA * _GAMMA + 1 / np.arange(1, _MAX_ORDER + 3)
_SENSITIVITY_TOLERANCE_FACTOR = 10.0  # sensitivities only set the search direction, so they may be less accurate
_PEAK_FRACTION = 1e-3  # below this fraction of its peak, a state's error counts as absolute

kernel: Any = compile_kernel(fastmath={"contract", "reassoc"})
_count_events: Any = compile_kernel()(event_location.count_events)


class EventProgram(NamedTuple):
    """The event functions of the right-hand side, and the kind of each."""

    program: Program
    kinds: np.ndarray


class Resets(NamedTuple):
    """The counter resets of one run, which are those from index `cursor[0]` on."""

    times: np.ndarray
    is_reset: np.ndarray  # (times, states)
    is_counter: np.ndarray  # (states,)
    cursor: np.ndarray


def _call(_: Any, address: Any, slots: Any, results: Any) -> Any:
    """Call machine code by its address, which keeps one cached kernel valid for every model."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pairs = zip(signature.args[1:], arguments[1:], strict=True)
        arrays = [context.make_array(array_type)(context, builder, array).data for array_type, array in pairs]
        function = ir.FunctionType(ir.VoidType(), [array.type for array in arrays])
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), arrays)

    return types.void(address, slots, results), generate


call: Any = intrinsic(_call)


@kernel
def apply(
    program: Program, slots: np.ndarray, seeds: np.ndarray, path: np.ndarray, results: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the outputs of `program` at `path` and their derivatives, scaled by the parameters' `seeds`."""
    state_count, column_count = path.shape
    for state in range(state_count):
        slots[FIRST_STATE + state] = path[state, 0]
    call(program.run, slots, results)
    for row in range(program.output_count):
        for column in range(out.shape[1]):
            out[row, column] = 0.0
    for entry in range(len(program.rows)):
        derivative = results[program.output_count + entry]
        row = program.rows[entry]
        variable = program.columns[entry] - FIRST_STATE
        if not abs(derivative) < 1e300:  # undefined, as for a square root at zero
            results[program.output_count + entry] = 0.0
        elif variable >= state_count:
            out[row, 1 + variable - state_count] += derivative * seeds[variable - state_count]
        else:
            for column in range(column_count):
                out[row, column] += derivative * path[variable, column]
    for row in range(program.output_count):
        out[row, 0] = results[row]


@kernel
def solve_linear_system(matrix: np.ndarray, rhs: np.ndarray) -> None:
    """Overwrite `rhs` with the solution, by Gaussian elimination that skips zeros, since reactions make it sparse."""
    size, column_count = rhs.shape
    for diagonal in range(size):
        pivot = diagonal
        for row in range(diagonal + 1, size):
            if abs(matrix[row, diagonal]) > 10 * abs(matrix[pivot, diagonal]):
                pivot = row
        if pivot != diagonal:
            for column in range(size):
                matrix[diagonal, column], matrix[pivot, column] = matrix[pivot, column], matrix[diagonal, column]
            for column in range(column_count):
                rhs[diagonal, column], rhs[pivot, column] = rhs[pivot, column], rhs[diagonal, column]
        inverse = 1 / matrix[diagonal, diagonal]
        matrix[diagonal, diagonal] = inverse
        for row in range(diagonal + 1, size):
            if matrix[row, diagonal] != 0:
                factor = matrix[row, diagonal] * inverse
                for column in range(size):
                    matrix[row, column] -= factor * matrix[diagonal, column]
                for column in range(column_count):
                    rhs[row, column] -= factor * rhs[diagonal, column]
    for diagonal in range(size - 1, -1, -1):
        for column in range(column_count):
            rhs[diagonal, column] *= matrix[diagonal, diagonal]
        for row in range(diagonal):
            factor = matrix[row, diagonal]
            if factor != 0:
                for column in range(column_count):
                    rhs[row, column] -= factor * rhs[diagonal, column]


@kernel
def _compute_error_norm(change: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted RMS of a flat `change` in a path. `weights` (states, 2) are for values and derivatives."""
    state_count = len(weights)
    column_count, state_sum, sensitivity_sum = len(change) // state_count, 0.0, 0.0
    for state in range(state_count):
        row, squares = change[state * column_count : (state + 1) * column_count], 0.0
        for column in range(1, column_count):
            squares += row[column] ** 2
        state_sum += row[0] ** 2 * weights[state, 0]
        sensitivity_sum += squares * weights[state, 1]
    return np.sqrt((state_sum + sensitivity_sum) / state_count)


@kernel
def _rescale_differences(differences: np.ndarray, order: int, factor: float, coefficients: np.ndarray) -> None:
    """Convert `differences` to those of the same polynomial at `factor` times the step, by a triangular matrix."""
    for high in range(1, order + 1):
        for low in range(1, order + 1):
            coefficient = 1.0
            for term in range(high):
                coefficient *= (term - factor * low) / (term + 1)
            coefficients[high, low] = coefficient
    for low in range(1, order + 1):
        for high in range(low, order + 1):
            coefficient, binomial = 0.0, 1.0
            for term in range(1, low + 1):
                binomial *= (term - 1 - low) / term
                coefficient += coefficients[high, term] * binomial
            if high == low:
                coefficient -= 1
            for index in range(differences.shape[1]):
                differences[low, index] += coefficient * differences[high, index]


@kernel
def _is_event_skipped(
    events: EventProgram,
    slots: np.ndarray,
    differences: np.ndarray,
    change: np.ndarray,
    weights: np.ndarray,
    order: int,
    span: tuple[float, float],
    samples: np.ndarray,
) -> bool:
    """Whether the trial step over `span`, which corrects its prediction by `change`, may have skipped a pulse.

    `samples` is work space for the event functions at its start, middle and end, and with the end states perturbed.
    """
    state_count, column_count = change.shape
    for point in range(4):
        offset = min(point / 2 - 1, 0.0)  # from the end, in steps
        slots[0] = span[1] + offset * (span[1] - span[0])
        for state in range(state_count):
            value, basis, basis_sum = 0.0, 1.0, 0.0
            for degree in range(order + 1):
                basis_sum += basis
                value += basis_sum * differences[degree, state * column_count]
                basis *= (offset + degree) / (degree + 1)
            value += basis_sum * change[state, 0]
            if point == 3:  # by unequal multiples of the tolerance, which do not cancel in a difference of states
                value += (1 + np.sqrt(state)) / np.sqrt(weights[state, 0])
            slots[FIRST_STATE + state] = value
        call(events.program.run, slots, samples[point])
    total = 0
    for index in range(len(events.kinds)):
        start, middle, end = samples[0, index], samples[1, index], samples[2, index]
        total += _count_events(start, middle, end, events.kinds[index], abs(samples[3, index] - end), MAX_CHANGE)
    return total > 1


@kernel
def advance(
    rhs: Program,
    events: EventProgram,
    resets: Resets,
    slots: np.ndarray,
    seeds: np.ndarray,
    path: np.ndarray,
    span: tuple[float, float],
    times: np.ndarray,
    out: np.ndarray,
    row: int,
    accuracy: tuple[float, float, float],
    steps_left: np.ndarray,
) -> int:
    """Integrate `path` over `span`, and fill `out` at the `times` passed, from `row` on. Return the next row, or -1.

    An infinite span ends at a steady state. `accuracy` holds the relative tolerance, the size of a negligible state and
    the time scale of the data. `steps_left[0]` is decremented at each step.
    """
    (begin, end), (tolerance, negligible, time_scale), (state_count, column_count) = span, accuracy, path.shape
    length, element_count = end - begin, state_count * column_count
    differences = np.zeros((_MAX_ORDER + 3, element_count))
    change = np.zeros((state_count, column_count))
    history_term = np.zeros(element_count)
    matrix, coefficients = np.zeros((state_count, state_count)), np.zeros((_MAX_ORDER + 1, _MAX_ORDER + 1))
    weights, peaks = np.zeros((state_count, 2)), np.zeros(state_count)
    results, samples = np.zeros(rhs.output_count + len(rhs.rows)), np.zeros((4, len(events.kinds)))
    flat_path, flat_change = path.reshape(element_count), change.reshape(element_count)
    slots[0] = begin
    apply(rhs, slots, seeds, path, results, change)
    step = 1e-3 * min(length, time_scale)
    for state in range(state_count):
        peaks[state] = abs(path[state, 0])
        if peaks[state] > negligible and change[state, 0] != 0:
            step = min(step, max(np.sqrt(tolerance) * peaks[state] / abs(change[state, 0]), 1e-6 * step))
    for index in range(element_count):
        differences[0, index], differences[1, index] = flat_path[index], step * flat_change[index]
    done, order, equal_step_count, factor = 0.0, 1, 0, 1.0
    while done < length:
        is_last = done + 1.001 * factor * step >= length  # Numba cannot type an assignment within a condition
        if is_last:
            factor = (length - done) / step
        if factor != 1:
            _rescale_differences(differences, order, factor, coefficients)
            step, equal_step_count, factor = step * factor, 0, 1.0
        steps_left[0] -= 1
        if steps_left[0] < 0 or not 1e-15 * done + 1e-200 < step < 1e100:
            return -1
        for index in range(element_count):
            flat_path[index], history_term[index] = differences[0, index], 0.0
        for degree in range(1, order + 1):
            weight = _GAMMA[degree] / _ALPHA[order]
            for index in range(element_count):
                flat_path[index] += differences[degree, index]
                history_term[index] += weight * differences[degree, index]
        slots[0], implicit_weight = begin + done + step, step / _ALPHA[order]
        apply(rhs, slots, seeds, path, results, change)
        for index in range(element_count):
            flat_change[index] = implicit_weight * flat_change[index] - history_term[index]
        for state in range(state_count):
            for other in range(state_count):
                matrix[state, other] = 0.0
            matrix[state, state], squares = 1.0, 0.0
            for column in range(column_count):
                squares += path[state, column] ** 2
            floor = (_PEAK_FRACTION * peaks[state]) ** 2 + negligible**2
            weights[state, 0] = 1 / (tolerance**2 * (path[state, 0] ** 2 + floor))
            weights[state, 1] = 1 / ((_SENSITIVITY_TOLERANCE_FACTOR * tolerance) ** 2 * (squares + floor))
            if length == np.inf and resets.is_counter[state]:  # it keeps growing at a steady state
                weights[state, 0], weights[state, 1] = 0.0, 0.0
        for entry in range(len(rhs.rows)):
            other = rhs.columns[entry] - FIRST_STATE
            if other < state_count:
                matrix[rhs.rows[entry], other] -= implicit_weight * results[state_count + entry]
        solve_linear_system(matrix, change)
        error = _ERROR_CONSTANTS[order] * _compute_error_norm(flat_change, weights)
        if not error <= 1:
            factor = max(0.1, 0.8 * error ** (-1 / (order + 1))) if error < np.inf else 0.1
            if order > 1 and equal_step_count == 0 and factor < 0.3:  # at a kink, a high order is of no use
                order -= 1
            continue
        if len(events.kinds) and step > MIN_RELATIVE_STEP * max(abs(begin + done), time_scale):
            # On the way to a steady state only the states' events count, since those in time may never end.
            interval = (begin + done, begin + done + step) if length < np.inf else (begin, begin)
            if _is_event_skipped(events, slots, differences, change, weights, order, interval, samples):
                factor = 0.5
                continue
        done, equal_step_count = length if is_last else done + step, equal_step_count + 1
        for index in range(element_count):
            differences[order + 2, index] = flat_change[index] - differences[order + 1, index]
            differences[order + 1, index] = flat_change[index]
        for degree in range(order, -1, -1):
            for index in range(element_count):
                differences[degree, index] += differences[degree + 1, index]
        for state in range(state_count):
            peaks[state] = max(peaks[state], abs(differences[0, state * column_count]))
        while length < np.inf:
            reset = resets.cursor[0]
            reset_time = resets.times[reset] if reset < len(resets.times) else np.inf
            is_sample = row < len(times) and times[row] <= reset_time
            elapsed = (times[row] if is_sample else reset_time) - begin
            if not elapsed <= done:
                break
            weight, target = 1.0, out[row].reshape(element_count) if is_sample else flat_path
            for index in range(element_count):
                target[index] = differences[0, index]
            for degree in range(order):
                weight *= ((elapsed - done) / step + degree) / (degree + 1)
                for index in range(element_count):
                    target[index] += weight * differences[degree + 1, index]
            if is_sample:
                row += 1
                continue
            # No state depends on a counter, so a reset shifts its polynomial and the method need not restart.
            for state in range(state_count):
                if resets.is_reset[reset, state]:
                    for column in range(column_count):
                        differences[0, state * column_count + column] -= path[state, column]
            resets.cursor[0] += 1
        # Steady: at the current rate, the change over the same duration again would be within the tolerance.
        may_be_steady = length == np.inf and done > 100 * time_scale
        if may_be_steady and _compute_error_norm(differences[1], weights) * done / step < 1:
            break
        if equal_step_count > order:
            gain, best_order = (error + 1e-300) ** (-1 / (order + 1)), order
            for other in (order - 1, order + 1):
                if 0 < other <= _MAX_ORDER:
                    other_error = _ERROR_CONSTANTS[other] * _compute_error_norm(differences[other + 1], weights)
                    other_gain = (other_error + 1e-300) ** (-1 / (other + 1))
                    if other_gain > gain:
                        gain, best_order = other_gain, other
            if best_order != order or not 1.1 < gain < 1.4:
                factor, order = min(10.0, 0.8 * gain), best_order
    for index in range(element_count):
        flat_path[index] = differences[0, index]
    return row
