"""The kernel for delay, fractional and stochastic equations: the implicit trapezoidal rule.

A delay interpolates the stored path, which keeps both limits at a dose.
A Caputo derivative of order α is the integral x = x₀ + ∫ (t − s)^(α−1) f(s) ds / Γ(α). Beyond the current step its
kernel is a sum of exponentials, so the cost of a step does not grow with the length of the history.
Process noise adds the covariance of an extended Kalman filter, or else given increments, which make a sample path.
The filter's mean follows the expected drift, to second order, since the drift at the mean is biased if it is nonlinear.

The slots of the program hold the time, the step's midpoint and length, the states, the delayed values or covariances,
the inputs, the columns and the constants. Its outputs are, for each state, the drift, the diffusion, the order and the
initial value; for each delay, the lag and the history; then the observables, their noise scales and the dose amounts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dynamics.shooting.machine_code import Program
from dynamics.shooting.stepping import call, kernel, solve_linear_system

FIRST_STATE = 3  # its slot
LOG_RATE_SPACING = 0.7  # of the exponentials' decay rates. The kernel's relative error is about exp(−π²/this).
_TIME_ROUNDING = 1e-13  # bounds the relative rounding error of (time + lag) − lag


class Plan(NamedTuple):
    """The time grid of one run, and what happens at its nodes."""

    nodes: np.ndarray
    inputs: np.ndarray  # (steps, 2, inputs)
    delay_sources: np.ndarray  # (delays,): columns of the path
    has_history: np.ndarray  # (delays,)
    has_fitted_start: np.ndarray  # (states,)
    decay_rates: np.ndarray  # of the exponentials
    row_nodes: np.ndarray
    row_inputs: np.ndarray  # (rows, inputs and columns)
    gains: np.ndarray  # (rows,): of nudging
    is_filtered: bool
    dose_nodes: np.ndarray
    dose_counts: np.ndarray  # (dose_nodes, doses)
    dosed_states: np.ndarray
    reset_nodes: np.ndarray
    is_reset: np.ndarray  # (reset_nodes, counters)
    counter_states: np.ndarray


@kernel
def evaluate_program(program: Program, slots: np.ndarray) -> np.ndarray:
    """Return the outputs and derivatives of `program`, and prepare `slots` for further calls."""
    results = np.zeros(program.output_count + len(program.rows))
    call(program.prepare, slots, results)
    call(program.run, slots, results)
    return results


@kernel
def _compute_mode_weights(weights: np.ndarray, decay_rates: np.ndarray, step: float) -> None:
    """Fill `weights` (3, modes + 1): each mode's decay over a step, and its weights of the drift at both ends."""
    for mode in range(len(decay_rates) + 1):
        exponent = decay_rates[mode] * step if mode < len(decay_rates) else 0.0
        decay = math.exp(-exponent)
        mean = -math.expm1(-exponent) / exponent if exponent > 1e-4 else 1 - exponent / 2
        early = (mean - decay) / exponent if exponent > 1e-4 else 0.5 - exponent / 3
        weights[0, mode], weights[1, mode], weights[2, mode] = decay, step * early, step * (mean - early)


@kernel
def _apply_doses(
    program: Program,
    plan: Plan,
    index: int,
    slots: np.ndarray,
    first_input: int,
    results: np.ndarray,
    path: np.ndarray,
    jumps: np.ndarray,
) -> None:
    """Add the doses at `plan.dose_nodes[index]` to `path` and to `jumps`. All amounts use the states before them."""
    node, first_amount = plan.dose_nodes[index], program.output_count - len(plan.dosed_states)
    slots[0] = plan.nodes[node]
    for column in range(plan.inputs.shape[2]):
        slots[first_input + column] = plan.inputs[node, 0, column]
    for state in range(len(plan.has_fitted_start)):
        slots[FIRST_STATE + state] = path[node, state]
    call(program.run, slots, results)
    for dose in range(len(plan.dosed_states)):
        if plan.dose_counts[index, dose]:
            amount = plan.dose_counts[index, dose] * results[first_amount + dose]
            path[node, plan.dosed_states[dose]] += amount
            jumps[node, plan.dosed_states[dose]] += amount


@kernel
def _propagate_covariance(covariance: np.ndarray, solved: np.ndarray, product: np.ndarray) -> None:
    """Replace P by Φ P Φᵀ + B Bᵀ, where `solved` holds Φ and B. This keeps a linear process's stationary variance."""
    state_count = len(covariance)
    for state in range(state_count):
        for other in range(state_count):
            product[state, other] = 0.0
            for inner in range(state_count):
                product[state, other] += solved[state, 1 + inner] * covariance[inner, other]
    for state in range(state_count):
        for other in range(state_count):
            total = 0.0
            for inner in range(state_count):
                total += product[state, inner] * solved[other, 1 + inner]
                total += solved[state, 1 + state_count + inner] * solved[other, 1 + state_count + inner]
            covariance[state, other] = total


@kernel
def integrate_trapezoidal(
    program: Program,
    plan: Plan,
    slots: np.ndarray,
    data: np.ndarray,
    increments: np.ndarray,
    path: np.ndarray,
    covariance: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` (rows, quantities) and the states in `path` (nodes, states and inputs), up to any failure.

    `increments` (nodes, states) are standard normal draws for a sample path, or empty.
    """
    nodes, inputs, row_nodes, row_inputs, gains = plan.nodes, plan.inputs, plan.row_nodes, plan.row_inputs, plan.gains
    sources, has_history, is_filtered = plan.delay_sources, plan.has_history, plan.is_filtered
    dose_nodes, reset_nodes, decay_rates = plan.dose_nodes, plan.reset_nodes, plan.decay_rates
    size, delay_count = len(covariance), len(sources)  # size is the number of states
    observable_count, mode_count, entry_count = data.shape[1], len(decay_rates), len(program.rows)
    entry_outputs, entry_slots, first_entry = program.rows, program.columns, program.output_count
    first_diffusion, first_order, first_initial, first_lag = size, 2 * size, 3 * size, 4 * size
    first_observable = first_lag + 2 * delay_count
    first_input = FIRST_STATE + size + delay_count + (size * size if is_filtered else 0)
    matrix, product = np.zeros((size, size)), np.zeros((size, size))
    solved = np.zeros((size, 1 + 2 * size if is_filtered else 1))
    explicit_part, implicit_weight, start_drift = np.zeros(size), np.zeros(size), np.zeros(size)
    initial, added_variance, local_weight = np.zeros(size), np.zeros(size), np.zeros(size)
    gradient, direction = np.zeros(size), np.zeros(size)
    amplitudes, memory = np.zeros((size, mode_count + 1)), np.zeros((size, mode_count + 1))
    mode_weights, cursors = np.zeros((3, mode_count + 1)), np.zeros(delay_count, np.int64)
    has_doses = len(dose_nodes) > 0
    jumps = np.zeros((len(nodes) if has_doses else 0, path.shape[1]))  # the left limit at a node is path − jumps

    slots[0], slots[1], slots[2] = nodes[0], nodes[0], nodes[1] - nodes[0]
    for column in range(inputs.shape[2]):
        slots[first_input + column] = inputs[0, 0, column]
    results = evaluate_program(program, slots)
    for state in range(size):
        order = results[first_order + state]
        if not 0 < order < 1.001:  # a finite-difference step may pass 1
            return
        path[0, state] = initial[state] = slots[FIRST_STATE + state] = results[first_initial + state]
        if order != 1:
            for mode in range(mode_count):
                scale = LOG_RATE_SPACING * math.sin(math.pi * order) / math.pi
                amplitudes[state, mode] = scale * decay_rates[mode] ** (1 - order)
            # All slower exponentials, as one that never decays.
            amplitudes[state, mode_count] = amplitudes[state, 0] / math.expm1((1 - order) * LOG_RATE_SPACING)
    for delay in range(delay_count):
        if not results[first_lag + delay] >= 0:
            return
    call(program.run, slots, results)
    for state in range(size):
        for other in range(size):
            covariance[state, other] = 0.0
        # A fitted initial state with no variance would let the measurement noise shrink to zero on its row.
        if plan.has_fitted_start[state] and len(row_nodes) > 1:
            covariance[state, state] = results[first_diffusion + state] ** 2 * (nodes[-1] - nodes[0]) / len(row_nodes)

    row, next_dose, next_reset, weighted_step = 0, np.int64(0), 0, 0.0
    if has_doses and dose_nodes[0] == 0:  # doses at the start time precede its samples
        _apply_doses(program, plan, next_dose, slots, first_input, results, path, jumps)
        next_dose += 1
    for node in range(len(nodes)):
        # Output, then the filter's update or the nudging toward each measurement.
        while row < len(row_nodes) and row_nodes[row] == node:
            for state in range(size):
                out[row, state] = path[node, state]
                if is_filtered:
                    out[row, size + state] = covariance[state, state]
            for observable in range(observable_count if is_filtered or gains[row] > 0 else 0):
                output = first_observable + observable
                slots[0] = nodes[node]
                for column in range(row_inputs.shape[1]):
                    slots[first_input + column] = row_inputs[row, column]
                for state in range(size):
                    slots[FIRST_STATE + state], gradient[state] = path[node, state], 0.0
                call(program.run, slots, results)
                for entry in range(entry_count):
                    if entry_outputs[entry] == output:
                        gradient[entry_slots[entry] - FIRST_STATE] = results[first_entry + entry]
                variance = results[output + observable_count] ** 2 if is_filtered else 0.0
                for state in range(size):
                    direction[state] = 0.0 if is_filtered else gradient[state]
                    if is_filtered:
                        for other in range(size):
                            direction[state] += covariance[state, other] * gradient[other]
                    variance += direction[state] * gradient[state]
                if is_filtered:
                    out[row, 2 * size + observable] = results[output]
                    out[row, 2 * size + observable_count + observable] = math.sqrt(variance)
                if abs(data[row, observable]) < np.inf and variance > 0:
                    innovation = (data[row, observable] - results[output]) * (1.0 if is_filtered else gains[row])
                    for state in range(size):
                        path[node, state] += direction[state] * innovation / variance
                        if is_filtered:
                            for other in range(size):
                                covariance[state, other] -= direction[state] * direction[other] / variance
            row += 1
        if node + 1 == len(nodes):
            return

        if next_reset < len(reset_nodes) and reset_nodes[next_reset] == node:
            for counter in range(len(plan.counter_states)):
                if plan.is_reset[next_reset, counter]:
                    path[node, plan.counter_states[counter]] = 0.0
            next_reset += 1
        if next_dose < len(dose_nodes) and dose_nodes[next_dose] == node:
            _apply_doses(program, plan, next_dose, slots, first_input, results, path, jumps)
            next_dose += 1

        step = nodes[node + 1] - nodes[node]
        slots[1], slots[2] = nodes[node] + step / 2, step
        if mode_count and abs(step - weighted_step) > 1e-9 * step:
            weighted_step = step
            _compute_mode_weights(mode_weights, decay_rates, step)
            for state in range(size):
                order = results[first_order + state]
                local_weight[state] = step**order / math.gamma(order + 2)
        for state in range(size):
            path[node + 1, state] = path[node, state]
        for stage in range(3):  # the start of the step, then two Newton iterations at its end
            point = node + min(stage, 1)
            slots[0] = nodes[point]
            for column in range(inputs.shape[2]):
                slots[first_input + column] = inputs[node, point - node, column]
            for delay in range(delay_count):
                lag, source, cursor = results[first_lag + delay], sources[delay], cursors[delay]
                past_time = lookup_time = nodes[point] - lag
                if has_doses:  # at a jump, take the limit from within this step
                    margin = min(step / 2, _TIME_ROUNDING * (abs(nodes[point]) + lag))
                    lookup_time += -margin if stage else margin
                while cursor < node and nodes[cursor + 1] < lookup_time:
                    cursor += 1
                cursors[delay] = cursor
                weight = max(past_time - nodes[cursor], 0.0) / (nodes[cursor + 1] - nodes[cursor])
                left, right = path[cursor, source], path[cursor + 1, source]
                if has_doses:
                    weight, right = min(weight, 1.0), right - jumps[cursor + 1, source]
                    if lookup_time < nodes[0]:
                        left -= jumps[0, source]
                value, slot = (1 - weight) * left + weight * right, FIRST_STATE + size + delay
                history_fraction = (nodes[0] + lag - nodes[node]) / step  # of this step, that reads the history
                if has_history[delay] and history_fraction > 0:
                    slots[slot] = min(past_time, nodes[0])
                    call(program.run, slots, results)
                    value += min(history_fraction, 1.0) * (results[first_lag + delay_count + delay] - value)
                slots[slot] = value
            for state in range(size):
                slots[FIRST_STATE + state] = path[point, state]
                if is_filtered:
                    for other in range(size):
                        growth = results[first_diffusion + state] ** 2 * step if stage and state == other else 0.0
                        slots[FIRST_STATE + size * (1 + state) + other] = covariance[state, other] + growth
            call(program.run, slots, results)

            # The new state x solves x = explicit_part + implicit_weight * drift(x).
            for state in range(size):
                drift, diffusion, order = results[state], results[first_diffusion + state], results[first_order + state]
                if stage == 0:
                    start_drift[state], added_variance[state] = drift, 0.0
                    implicit_weight[state], explicit_part[state] = step / 2, path[node, state] + step / 2 * drift
                    if order != 1:
                        implicit_weight[state] = local_weight[state]
                        explicit_part[state] = initial[state] + order * local_weight[state] * drift
                        for mode in range(mode_count + 1):
                            explicit_part[state] += (
                                amplitudes[state, mode] * mode_weights[0, mode] * memory[state, mode]
                            )
                    if len(increments):
                        explicit_part[state] += diffusion * increments[node, state] * math.sqrt(step)
                if stage != 1:
                    added_variance[state] += diffusion**2 * step / 2
                for other in range(size):
                    matrix[state, other] = state == other
            for entry in range(entry_count):
                state, derivative = entry_outputs[entry], results[first_entry + entry]
                if state < size and abs(derivative) < 1e300:
                    matrix[state, entry_slots[entry] - FIRST_STATE] -= implicit_weight[state] * derivative
            for state in range(size):
                solved[state, 0] = explicit_part[state] + implicit_weight[state] * results[state] - path[point, state]
                if is_filtered:
                    for other in range(size):
                        if stage == 0:
                            product[state, other] = 2 * (state == other) - matrix[state, other]
                        solved[state, 1 + other] = product[state, other]
                        solved[state, 1 + size + other] = math.sqrt(added_variance[state]) * (state == other)
            if stage:
                solve_linear_system(matrix, solved)
                for state in range(size):
                    path[point, state] += solved[state, 0]

        for state in range(size):
            if not abs(path[node + 1, state]) < 1e150:
                return
            if mode_count:
                end_drift = (path[node + 1, state] - explicit_part[state]) / implicit_weight[state]
                for mode in range(mode_count + 1):
                    decayed = mode_weights[0, mode] * memory[state, mode]
                    gained = mode_weights[1, mode] * start_drift[state] + mode_weights[2, mode] * end_drift
                    memory[state, mode] = decayed + gained
        if is_filtered:
            _propagate_covariance(covariance, solved, product)
