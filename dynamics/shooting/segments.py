"""The schedules of all runs, packed into the arrays that the integration kernel reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dynamics.models.schedule import RunSchedule


class Segments(NamedTuple):
    """The segments of all runs, in order. A segment whose end is infinite is integrated to a steady state."""

    offsets: np.ndarray  # (runs + 1,): the index of each run's first segment
    spans: np.ndarray  # (segments, 2): start and end times
    inputs: np.ndarray  # (segments, input slots): intercepts at t = 0, then the rates of the linear inputs
    dose_counts: np.ndarray  # (segments, doses): how many of each are given at the segment's start
    dosed_states: np.ndarray  # (doses,): state indices
    reuses_steady_state: np.ndarray  # (runs,): whether the pre-equilibration equals that of the previous run
    reset_offsets: np.ndarray  # (runs + 1,): the index of each run's first reset
    reset_times: np.ndarray
    is_reset: np.ndarray  # (resets, states)
    is_counter: np.ndarray  # (states,)


def pack_schedules(
    schedules: Sequence[RunSchedule],
    linear_inputs: Sequence[int],
    dosed_states: Sequence[int],
    is_counter: np.ndarray,
    has_shared_parameters: bool = False,
) -> Segments:
    """Return the segments of `schedules`.

    Args:
        linear_inputs: The indices of the inputs that have a rate slot.
        dosed_states: The state index of each dose.
        is_counter: A mask over the states. The counters are in the order of the schedules' resets.
        has_shared_parameters: Whether all runs have the same parameter values, and so may share a steady state.
    """
    spans, inputs, dose_counts, offsets, reuses_steady_state = [], [], [], [0], []
    previous_steady_inputs = None
    for schedule in schedules:
        boundaries, steady_inputs = schedule.boundaries, schedule.steady_inputs
        if steady_inputs is not None:
            spans.append(np.array([[0.0, np.inf]]))
            inputs.append(np.r_[steady_inputs, np.zeros(len(linear_inputs))][None])
            dose_counts.append(np.zeros((1, len(dosed_states))))
        # The last segment has zero length unless it leads to a steady state. It holds the doses at the end time.
        spans.append(np.c_[boundaries, np.r_[boundaries[1:], np.inf if schedule.ends_steady else schedule.end]])
        inputs.append(_compute_input_lines(schedule, list(linear_inputs)))
        dose_counts.append(schedule.dose_counts)
        offsets.append(offsets[-1] + len(boundaries) + (steady_inputs is not None))
        is_repeated = steady_inputs is not None and steady_inputs == previous_steady_inputs
        reuses_steady_state.append(has_shared_parameters and is_repeated)
        previous_steady_inputs = steady_inputs

    reset_offsets = np.cumsum([0, *(len(schedule.reset_times) for schedule in schedules)])
    is_reset = np.zeros((reset_offsets[-1], len(is_counter)), bool)
    is_reset[:, is_counter] = np.vstack([schedule.is_reset for schedule in schedules])
    return Segments(
        offsets=np.array(offsets),
        spans=np.vstack(spans),
        inputs=np.vstack(inputs),
        dose_counts=np.vstack(dose_counts),
        dosed_states=np.array(dosed_states, np.int64),
        reuses_steady_state=np.array(reuses_steady_state),
        reset_offsets=reset_offsets,
        reset_times=np.concatenate([schedule.reset_times for schedule in schedules]),
        is_reset=is_reset,
        is_counter=is_counter,
    )


def _compute_input_lines(schedule: RunSchedule, linear_inputs: list[int]) -> np.ndarray:
    """Return the input slots of the segment that starts at each boundary."""
    boundaries = schedule.boundaries
    values = np.array([signal.at(boundaries) for signal in schedule.inputs]).reshape(-1, len(boundaries)).T
    rates = np.zeros((len(boundaries), len(linear_inputs)))
    rates[:-1] = np.diff(values[:, linear_inputs], axis=0) / np.diff(boundaries)[:, None]
    values[:, linear_inputs] -= rates * boundaries[:, None]
    return np.ascontiguousarray(np.c_[values, rates])
