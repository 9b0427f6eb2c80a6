"""Kernels that integrate every run segment by segment, and evaluate the observables along the trajectories."""

from __future__ import annotations

import numpy as np

from dynamics.shooting.machine_code import Program
from dynamics.shooting.segments import Segments
from dynamics.shooting.stepping import FIRST_STATE, EventProgram, Resets, advance, apply, call, kernel


@kernel
def _write_slots(slots: np.ndarray, offset: int, values: np.ndarray) -> None:
    for index in range(len(values)):
        slots[offset + index] = values[index]


@kernel
def _copy_array(source: np.ndarray, target: np.ndarray) -> None:
    _write_slots(target.reshape(target.size), np.int64(0), source.reshape(source.size))


@kernel
def _fill_steady_rows(
    path: np.ndarray, derivatives: np.ndarray, resets: Resets, start: float, times: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the steady state `path`. A counter is its steady rate times the time since its last reset."""
    state_count, column_count = path.shape
    for state in range(state_count):
        reset, last_reset_time = resets.cursor[0], start
        for row in range(len(times)):
            while reset < len(resets.times) and resets.times[reset] < times[row]:
                if resets.is_reset[reset, state]:
                    last_reset_time = resets.times[reset]
                reset += 1
            for column in range(column_count):
                if resets.is_counter[state]:
                    out[row, state, column] = derivatives[state, column] * (times[row] - last_reset_time)
                else:
                    out[row, state, column] = path[state, column]


@kernel
def integrate_runs(
    programs: tuple[Program, Program, Program, Program],
    events: EventProgram,
    segments: Segments,
    parameters: np.ndarray,
    seeds: np.ndarray,
    times: np.ndarray,
    row_offsets: np.ndarray,
    runs: np.ndarray,
    accuracy: tuple[float, float, float],
    max_steps: int,
    out: np.ndarray,
) -> int:
    """Fill `out` (times, states, 1 + directions) for these `runs`, with NaN for one that fails. Return the step count.

    `parameters` and `seeds` have a row for each run. The `programs` give the right-hand side, the initial states, the
    dose amounts and the times at which the right-hand side switches. `accuracy` is as for `advance`.
    """
    rhs, initial_states, amounts, switches = programs
    (tolerance, max_negligible, time_scale), (_, state_count, column_count) = accuracy, out.shape
    slots, steps_left, step_count = np.zeros(rhs.slots), np.zeros(1, np.int64), 0
    results = np.zeros(max([program.output_count + len(program.rows) for program in programs]))
    path, steady_state = np.zeros((state_count, column_count)), np.zeros((state_count, column_count))
    end_derivatives = np.zeros((state_count, column_count))
    switch_times = np.zeros((switches.output_count, column_count))
    work, reset_cursor = np.zeros((max(state_count, amounts.output_count), column_count)), np.zeros(1, np.int64)
    first_input, steady_run, is_counter = FIRST_STATE + state_count + parameters.shape[1], -2, segments.is_counter
    for run in runs:
        first_row, stop_row, first_segment = row_offsets[run], row_offsets[run + 1], segments.offsets[run]
        row, steps_left[0], negligible, seed = first_row, max_steps, max_negligible, seeds[run]
        reset_cursor[0] = segments.reset_offsets[run]
        reset_times = segments.reset_times[: segments.reset_offsets[run + 1]]
        resets = Resets(reset_times, segments.is_reset, is_counter, reset_cursor)
        start = segments.spans[first_segment, 0]
        _write_slots(slots, FIRST_STATE + state_count, parameters[run])
        for segment in range(first_segment, segments.offsets[run + 1]):
            time, end = segments.spans[segment, 0], segments.spans[segment, 1]
            is_last = segment + 1 == segments.offsets[run + 1]
            is_pre_equilibration = end == np.inf and not is_last
            slots[0], slots[2] = time, tolerance
            _write_slots(slots, first_input, segments.inputs[segment])
            if is_pre_equilibration:
                start = segments.spans[segment + 1, 0]
            if segment == first_segment:
                if segments.reuses_steady_state[run] and steady_run == run - 1:
                    _copy_array(steady_state, path)
                    steady_run = run
                    continue
                apply(initial_states, slots, seed, end_derivatives, results, path)

            dose_counts = segments.dose_counts[segment]
            if dose_counts.any():
                apply(amounts, slots, seed, path, results, work)
            for dose in range(amounts.output_count):
                if dose_counts[dose]:
                    for column in range(column_count):
                        path[segments.dosed_states[dose], column] += dose_counts[dose] * work[dose, column]

            largest = 0.0
            for state in range(state_count):
                largest = max(largest, abs(path[state, 0]))
            for state in range(state_count):
                if not is_counter[state] and abs(path[state, 0]) > 1e-9 * min(max_negligible, largest):
                    negligible = min(negligible, 1e-3 * abs(path[state, 0]))
            while end < np.inf and row < stop_row and times[row] <= time:
                _copy_array(path, out[row])
                row += 1

            apply(switches, slots, seed, path, results, switch_times)
            crossed_switch = -1
            while time < end and row >= 0:
                stop, next_switch = end, -1
                for switch in range(switches.output_count):
                    if time < switch_times[switch, 0] < stop:
                        stop, next_switch = switch_times[switch, 0], switch
                slots[0], slots[1] = time, min((time + stop) / 2, time + time_scale)
                call(rhs.prepare, slots, results)
                if crossed_switch >= 0:  # a later switch leaves the earlier right-hand side in force for longer
                    apply(rhs, slots, seed, path, results, work)
                    for state in range(state_count):
                        jump = end_derivatives[state, 0] - work[state, 0]
                        for column in range(1, column_count):
                            path[state, column] += jump * switch_times[crossed_switch, column]
                limits, span = (tolerance, negligible, time_scale), (time, stop)
                row = advance(
                    rhs, events, resets, slots, seed, path, span, times[:stop_row], out, row, limits, steps_left
                )
                apply(rhs, slots, seed, path, results, end_derivatives)
                time, crossed_switch = stop, next_switch
            if row < 0:
                break

            if is_pre_equilibration:
                for state in range(state_count):
                    if is_counter[state]:
                        for column in range(column_count):
                            path[state, column] = 0.0
                _copy_array(path, steady_state)
                steady_run = run
            elif end == np.inf:
                reset_cursor[0] = segments.reset_offsets[run]
                _fill_steady_rows(
                    path, end_derivatives, resets, start, times[first_row:stop_row], out[first_row:stop_row]
                )
        if row < 0:
            for failed_row in range(first_row, stop_row):
                out[failed_row].fill(np.nan)
        step_count += max_steps - steps_left[0]
    return step_count


@kernel
def evaluate_observables(
    program: Program,
    parameters: np.ndarray,
    seeds: np.ndarray,
    times: np.ndarray,
    run_indices: np.ndarray,
    inputs: np.ndarray,
    paths: np.ndarray,
    rows: np.ndarray,
    formulas: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` (values, 1 + parameters) with one of the program's `formulas` at each of ascending `rows`."""
    _, state_count, column_count = paths.shape
    slots, results = np.zeros(program.slots), np.zeros(program.output_count + len(program.rows))
    entry_offsets = np.zeros(program.output_count + 1, np.int64)
    for formula in program.rows:
        entry_offsets[formula + 1] += 1
    for formula in range(program.output_count):
        entry_offsets[formula + 1] += entry_offsets[formula]
    for index in range(len(rows)):
        row, formula = rows[index], formulas[index]
        run = run_indices[row]
        if index == 0 or row != rows[index - 1]:
            slots[0] = times[row]
            for state in range(state_count):
                slots[FIRST_STATE + state] = paths[row, state, 0]
            _write_slots(slots, FIRST_STATE + state_count, parameters[run])
            _write_slots(slots, FIRST_STATE + state_count + parameters.shape[1], inputs[row])
            call(program.run, slots, results)
        for entry in range(entry_offsets[formula], entry_offsets[formula + 1]):
            derivative, variable = results[program.output_count + entry], program.columns[entry] - FIRST_STATE
            if abs(derivative) < 1e300 and variable >= state_count:
                out[index, 1 + variable - state_count] += derivative * seeds[run, variable - state_count]
            elif abs(derivative) < 1e300:
                for column in range(column_count):
                    out[index, column] += derivative * paths[row, variable, column]
        out[index, 0] = results[formula]
