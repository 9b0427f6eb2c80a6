"""A run's doses, from the model's times or the table's dose records, as state jumps and piecewise constant inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dynamics.errors import InputError
from dynamics.models.definition import Dosing, Model
from dynamics.models.records import DoseRecords, find_sample_rows, read_dose_records

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.table import Table

_RELATIVE_TIME_EPSILON = 1e-10  # of a run's span; separates a dose from a sample at the same time

Jump = tuple[float, int]  # a time, and an index into Model.doses
StepSignal = tuple[np.ndarray, np.ndarray]  # a zero-order hold: times, and the value from each time on


@dataclass(frozen=True)
class DoseEvents:
    """The doses of one [[doses]] entry in one run, with the repeats of ADDL expanded."""

    times: np.ndarray
    amounts: np.ndarray  # 1 if the model gives the amount
    durations: np.ndarray  # before `factor` is applied; 0 for a bolus
    has_rate: np.ndarray  # whether the duration was computed from a given rate
    shifts: np.ndarray  # in time epsilons; moves a bolus before or after the samples at its time


def compute_time_epsilon(times: np.ndarray, start_time: float) -> float:
    """Return a time step that is negligible in a run with these row `times`, but exceeds their rounding error."""
    return float(max(_RELATIVE_TIME_EPSILON * (times[-1] - start_time or 1.0), 4 * np.spacing(np.abs(times).max())))


class DoseSchedule:
    """The doses of a model in every run of a table. `location` names the run in error messages."""

    def __init__(self, model: Model, table: Table):
        self.model, self.table = model, table
        self.records = [read_dose_records(model, table, dose) if dose.column else None for dose in model.doses]
        needs_row_order = any(dose.column and not dose.sampled_after for dose in model.doses)
        self.is_sample = find_sample_rows(model, table) if needs_row_order else np.zeros(len(table.times), bool)

    def build_run(self, rows: slice, start_time: float, location: str) -> tuple[list[Jump], dict[str, StepSignal]]:
        """Return a run's jumps in order, and the inputs that carry amounts and rates."""
        model, time_epsilon = self.model, compute_time_epsilon(self.table.times[rows], start_time)
        jumps, signals = [], {}
        for index, dose in enumerate(model.doses):
            events = self.list_events(index, rows, start_time, location)
            is_bolus = ~(events.durations > 0)
            shifted_times = np.where(
                events.times < start_time,
                events.times,
                np.maximum(events.times + events.shifts * time_epsilon, start_time),
            )
            bolus_times, inverse = np.unique(shifted_times[is_bolus], return_inverse=True)
            jumps += [(time, index) for time in (bolus_times if dose.size else shifted_times[is_bolus]).tolist()]
            if dose.size:
                signals[dose.size] = _build_step_signal(
                    bolus_times, np.bincount(inverse, events.amounts[is_bolus]), start_time
                )
            if dose.infusion:
                if (events.times[~is_bolus] < start_time).any() and model.start_time is None:
                    raise InputError(f"{model.source}: an infusion begins before {location}. Give t under [initial].")
                signals |= _build_infusion_inputs(dose, events, self.table.times[rows], start_time)
        if jumps and min(jumps)[0] < start_time and model.start_time is None:
            raise InputError(
                f"{model.source}: a dose comes before the first row of {location}. Give t under [initial]."
            )
        return sorted(jumps), signals

    def list_events(self, index: int, rows: slice, start_time: float, location: str) -> DoseEvents:
        """Return the doses of `model.doses[index]` in the run that has these `rows`."""
        dose, records = self.model.doses[index], self.records[index]
        if records is not None:
            return self._expand_records(dose, records, rows, start_time, location)
        times = np.array([self.table.parse_time(time) for time in dose.at])
        ones = np.ones(len(times))
        has_rate = np.full(len(times), dose.rate is not None)
        return DoseEvents(times, ones, ones * float(dose.duration or 0.0), has_rate, -ones * dose.sampled_after)

    def _expand_records(
        self, dose: Dosing, records: DoseRecords, rows: slice, start_time: float, location: str
    ) -> DoseEvents:
        times, amounts, durations = self.table.times[rows], records.amounts[rows], records.durations[rows]
        dose_rows = np.flatnonzero(amounts)
        default_shift = -2.0 * dose.sampled_after  # precedes a simultaneous dose given by `at`
        row_shifts = np.full(len(times), default_shift)
        if not dose.sampled_after and (np.diff(times) == 0).any():
            is_sample = self.is_sample[rows] & (amounts == 0)
            for row in dose_rows:
                sample_rows = np.flatnonzero(is_sample & (times == times[row]))
                has_earlier, has_later = (sample_rows < row).any(), (sample_rows > row).any()
                if has_earlier and has_later and not durations[row]:
                    raise InputError(
                        f"{location} has samples before and after the dose at time {times[row]:g}. Move one."
                    )
                if has_later:
                    row_shifts[row] = -1
                elif has_earlier and times[row] == start_time:
                    row_shifts[row] = 1
                else:
                    row_shifts[row] = 0

        counts = 1 + records.repeat_counts[rows][dose_rows]
        source_rows = np.repeat(dose_rows, counts)
        repeat_indices = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        is_repeat = repeat_indices > 0
        repeat_times = _align_with_rows(
            times[source_rows] + repeat_indices * records.intervals[rows][source_rows], times, start_time
        )
        return DoseEvents(
            times=np.where(is_repeat, repeat_times, times[source_rows]),
            amounts=amounts[source_rows],
            durations=durations[source_rows],
            has_rate=records.has_rate[rows][source_rows],
            shifts=np.where(is_repeat, default_shift, row_shifts[source_rows]),
        )


def _align_with_rows(times: np.ndarray, row_times: np.ndarray, start_time: float) -> np.ndarray:
    """Replace each of `times` by the row time that it equals up to rounding, as 8.02 + 24 equals 32.02."""
    time_epsilon = compute_time_epsilon(row_times, start_time)
    nearest = row_times[np.searchsorted(row_times, times - time_epsilon).clip(max=len(row_times) - 1)]
    return np.where(np.abs(nearest - times) <= time_epsilon, nearest, times)


def _build_infusion_inputs(
    dose: Dosing, events: DoseEvents, row_times: np.ndarray, start_time: float
) -> dict[str, StepSignal]:
    """Return the input `dose.infusion`, which the equation multiplies by `factor`, and those of `dose.channels`."""
    if dose.factor.is_number:  # scaling the duration cancels the factor on the rate
        events = replace(events, durations=events.durations * np.where(events.has_rate, float(dose.factor), 1.0))
    in_channel = events.has_rate & bool(dose.channels)
    is_summed = (events.durations > 0) & ~in_channel
    infusion_starts, rates = events.times[is_summed], events.amounts[is_summed] / events.durations[is_summed]
    infusion_ends = _align_with_rows(infusion_starts + events.durations[is_summed], row_times, start_time)
    breakpoints = np.unique(np.r_[infusion_starts, infusion_ends])
    totals = np.array([rates[(infusion_starts <= time) & (time < infusion_ends)].sum() for time in breakpoints])
    signals = {str(dose.infusion): _build_step_signal(breakpoints, totals, start_time)}

    order = np.flatnonzero(in_channel)[np.argsort(events.times[in_channel], kind="stable")]
    for index, channel in enumerate(dose.channels):
        assigned = order[index :: len(dose.channels)]
        times, durations = events.times[assigned], events.durations[assigned]
        rates = events.amounts[assigned] / durations if dose.column else np.full(len(times), dose.rate)
        for name, values in ((channel.rate, rates), (channel.start, times), (channel.duration, durations)):
            signals[name] = _build_step_signal(times, values, start_time)
    return signals


def _build_step_signal(times: np.ndarray, values: np.ndarray, start_time: float) -> StepSignal:
    """Return the signal that takes `values` at `times`, and is zero from `start_time` until the first of them."""
    return (times, values) if len(times) and times[0] <= start_time else (np.r_[start_time, times], np.r_[0.0, values])
