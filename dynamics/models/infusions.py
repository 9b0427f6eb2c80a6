"""Infusions with a given rate, whose duration is scaled by a `factor` that has parameters or inputs.

Their end times depend on the parameters, so a table of rates cannot hold them. The equation gets the term
rate * step(start + factor * duration - t) instead, once for each infusion that may run at the same time.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, make_unused_name, substitute_values
from dynamics.models.definition import Dosing, InfusionChannel, Input, Model
from dynamics.models.doses import DoseSchedule, StepSignal

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.table import Table

MAX_CHANNEL_COUNT = 12


def add_infusion_channels(model: Model, table: Table) -> Model:
    """Return `model` with the channels that the infusions in `table` need. A dose that has channels keeps them."""
    indices = [
        index
        for index, dose in enumerate(model.doses)
        if dose.infusion and not (dose.factor.is_number or dose.channels)
    ]
    if not indices:
        return model
    schedule = DoseSchedule(model, table)
    for index in indices:
        if channel_count := _count_channels(schedule, index):
            model = _add_channels(model, index, channel_count)
    return model


def _count_channels(schedule: DoseSchedule, index: int) -> int:
    """Return a count such that channels used in rotation are idle by the time that each is reused."""
    model, table, dose = schedule.model, schedule.table, schedule.model.doses[index]
    run_boundaries = np.searchsorted(table.run_index, np.arange(len(table.run_names) + 1))
    channel_count = 0
    for run_name, rows in zip(table.run_names, map(slice, run_boundaries[:-1], run_boundaries[1:]), strict=True):
        events = schedule.list_events(index, rows, table.times[rows][0], f"run '{run_name}' of {table.source}")
        if not events.has_rate.any():
            continue
        order = np.flatnonzero(events.has_rate)[np.argsort(events.times[events.has_rate], kind="stable")]
        start_times, max_factor = events.times[order], _compute_max_factor(model, table, dose, rows)
        overlap_counts = np.searchsorted(start_times, start_times + max_factor * events.durations[order]) - np.arange(
            len(order)
        )
        channel_count = max(channel_count, int(overlap_counts.max()), 1)
    if channel_count > MAX_CHANNEL_COUNT:
        raise InputError(
            f"{model.source}: [[doses]] {index + 1}: factor scales the duration of an infusion with a given rate, so "
            f"{channel_count} infusions could overlap, and the limit is {MAX_CHANNEL_COUNT}. Give the factor's "
            "parameters a min and a max, or give the infusions' duration in place of their rate."
        )
    return channel_count


def _compute_max_factor(model: Model, table: Table, dose: Dosing, rows: slice) -> float:
    """Return an upper bound of `dose.factor` in one run, by interval arithmetic over the parameters' bounds."""
    factor, values = model.substitute_known(dose.factor), {}
    for symbol in factor.free_symbols:
        if symbol.name in model.constants:
            parameter = model.parameters[symbol.name]
            values[symbol] = sp.AccumBounds(parameter.minimum, parameter.maximum)
            continue
        cells = table.column(model.inputs[symbol.name].column)[rows] if symbol.name in model.inputs else np.empty(0)
        if len(distinct_values := np.unique(cells[~np.isnan(cells)])) != 1:
            raise InputError(
                f"{model.source}: factor scales the duration of an infusion with a given rate, so it cannot depend "
                f"on '{model.get_user_name(symbol.name)}', which changes within a run. "
                "Give the duration in place of the rate."
            )
        values[symbol] = sp.Float(distinct_values[0])
    bound = factor.xreplace(values)
    bound = bound.max if isinstance(bound, sp.AccumBounds) else bound
    return float(bound) if bound.is_Number and bound is not sp.nan else math.inf


def _add_channels(model: Model, index: int, channel_count: int) -> Model:
    dose, symbols, inputs = model.doses[index], dict(model.symbols), dict(model.inputs)
    channels, equation = [], model.equations[dose.state]
    for number in range(1, channel_count + 1):
        names = []
        for field in ("rate", "start", "duration"):
            name = make_unused_name(f"{dose.infusion}_{field}_{number}", {*symbols, *symbols.values()})
            symbols[name], inputs[name] = name, Input(dose.column or name, of_dose=index)
            names.append(name)
        channels.append(channel := InfusionChannel(*names))
        end_time = sp.Symbol(channel.start) + dose.factor * sp.Symbol(channel.duration)
        equation += sp.Symbol(channel.rate) * sp.Heaviside(end_time - TIME)
    doses = (*model.doses[:index], replace(dose, channels=tuple(channels)), *model.doses[index + 1 :])
    return replace(
        model, symbols=symbols, inputs=inputs, doses=doses, equations={**model.equations, dose.state: equation}
    )


def find_infusion_ends(
    model: Model, step_signals: Mapping[str, StepSignal], input_values: Mapping[sp.Symbol, float]
) -> list[float]:
    """Return the end times of a run's infusions in channels, for the factors that have no unknown parameter."""
    ends = []
    for dose in model.doses:
        if dose.channels and (factor := substitute_values(model.substitute_known(dose.factor), input_values)).is_number:
            for channel in dose.channels:
                starts, durations = step_signals[channel.start][1], step_signals[channel.duration][1]
                ends += (starts + float(factor) * durations)[durations > 0].tolist()
    return ends
