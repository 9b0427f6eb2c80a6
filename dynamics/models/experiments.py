"""Each run's time span, inputs and doses, from a model and a table."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from dynamics.errors import InputError
from dynamics.expressions import TIME, substitute_values
from dynamics.models.breakpoints import find_switch_times
from dynamics.models.definition import Model
from dynamics.models.doses import DoseSchedule, Jump
from dynamics.models.infusions import find_infusion_ends

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.table import Table


@dataclass(frozen=True)
class Signal:
    """A measured input over one run."""

    times: np.ndarray
    values: np.ndarray
    held: bool  # piecewise constant if true, else piecewise linear

    def at(self, times: np.ndarray | float) -> np.ndarray:
        if self.held:
            return self.values[np.maximum(np.searchsorted(self.times, times, side="right") - 1, 0)]
        return np.asarray(np.interp(times, self.times, self.values))

    @property
    def breaks(self) -> np.ndarray:
        """The times at which the value or its derivative is discontinuous."""
        if self.held:
            return self.times[1:][np.diff(self.values) != 0]
        slopes = np.r_[0, np.diff(self.values) / np.diff(self.times), 0]
        # The slope of a near-vertical step would hide all other changes of slope.
        is_step = np.r_[False, np.diff(self.times) < 1e-7 * np.ptp(self.times), False]
        return self.times[np.abs(np.diff(slopes)) > 1e-8 * np.abs(slopes[~is_step]).max()]


@dataclass(frozen=True)
class Experiment:
    """One run of the table, with the inputs and doses that the model takes from it."""

    name: str
    rows: slice
    start: float
    end: float
    inputs: tuple[Signal, ...]  # in the model's order
    doses: tuple[Jump, ...]
    resets: np.ndarray  # times just after which a counter may reset; `Series.counting` says which one does
    switches: np.ndarray  # times at which a formula in t has a jump or a kink
    all_doses: tuple[Jump, ...] = ()  # as `doses`, with any that only a forecast reaches
    steady_inputs: tuple[float, ...] | None = None  # the input values of its pre-equilibration
    ends_steady: bool = False  # whether all its rows are measured at the steady state that follows its end

    @property
    def breaks(self) -> np.ndarray:
        """The start and end times, and those between at which a state or an input has a jump or a kink."""
        parts: list[ArrayLike] = [[self.start, self.end], self.resets, self.switches, [time for time, _ in self.doses]]
        return np.unique(
            np.concatenate([*parts, *(signal.breaks for signal in self.inputs)]).clip(self.start, self.end)
        )

    def shift_times(self, delay: float) -> Experiment:
        """Return the run with all its times shifted by `delay`."""
        inputs = tuple(replace(signal, times=signal.times + delay) for signal in self.inputs)
        doses, recorded = (
            tuple((time + delay, dose) for time, dose in jumps) for jumps in (self.doses, self.all_doses)
        )
        times = {name: getattr(self, name) + delay for name in ("start", "end", "resets", "switches")}
        return replace(self, inputs=inputs, doses=doses, all_doses=recorded, **times)


def build_experiments(model: Model, table: Table) -> tuple[Experiment, ...]:
    bounds = np.searchsorted(table.run_index, np.arange(len(table.run_names) + 1))
    schedule, channels = DoseSchedule(model, table), [channel for dose in model.doses for channel in dose.channels]
    runs, rhs = [], model.slopes
    shared_switches = find_switch_times(rhs)
    input_timed_steps = {
        step
        for step in sp.Tuple(*rhs).atoms(sp.Heaviside, sp.sign)
        if step.has(TIME)
        and step.has(*map(sp.Symbol, model.inputs))
        and not any(step.has(sp.Symbol(channel.start)) for channel in channels)
    }
    for name, rows in zip(table.run_names, map(slice, bounds[:-1], bounds[1:]), strict=True):
        times = table.times[rows]
        location = table.source if len(table.run_names) == 1 else f"run '{name}' of {table.source}"
        start = float(times[0]) if model.start_time is None else table.parse_time(model.start_time)
        if start > times[0]:
            raise InputError(
                f"{model.source}: [initial] t = {model.start_time} is after the first row of {location}. "
                "Start earlier, or delete the rows before it."
            )
        jumps, held = schedule.build_run(rows, start, location)
        inputs = []
        for safe, spec in model.inputs.items():
            if spec.of_dose is not None:
                inputs.append(Signal(*held[safe], held=True))
                continue
            values = table.column(spec.column)[rows]
            if not (filled := ~np.isnan(values)).any():
                raise InputError(f"{location} has no value under '{spec.column}', which the model takes as an input.")
            is_last = np.diff(times[filled], append=np.inf) > 0  # of two rows at one time, the later one holds
            inputs.append(Signal(times[filled][is_last], values[filled][is_last], spec.between == "hold"))
        doses = tuple(dose for dose in jumps if start <= dose[0] < times[-1] or dose[0] == start)
        resets = np.unique(times[(times > start) & (times < times[-1])]) if model.counters else np.empty(0)
        first_inputs = {sp.Symbol(safe): signal.values[0] for safe, signal in zip(model.inputs, inputs, strict=True)}
        switches = shared_switches
        if input_timed_steps:
            switches = np.r_[
                switches, find_switch_times(substitute_values(step, first_inputs) for step in input_timed_steps)
            ]
        switches = np.r_[switches, find_infusion_ends(model, held, first_inputs)]
        run = Experiment(name, rows, start, float(times[-1]), tuple(inputs), doses, resets, switches, tuple(jumps))
        runs.append(_add_steady_states(run, model, table, location))
    return tuple(runs)


def _add_steady_states(run: Experiment, model: Model, table: Table, location: str) -> Experiment:
    def read_first_value(given: float | str, default: float | None = None) -> float:
        cells = table.column(given)[run.rows] if isinstance(given, str) else np.array([given])
        if (value := next(iter(cells[~np.isnan(cells)]), default)) is None:
            raise InputError(f"{location} has no value under '{given}', which [steady] takes as an input.")
        return float(value)

    if (steady := model.steady) is None:
        return run
    pairs = zip(model.inputs, run.inputs, strict=True)
    steady_inputs = (read_first_value(steady.inputs.get(name, float(signal.at(run.start)))) for name, signal in pairs)
    return replace(
        run,
        steady_inputs=tuple(steady_inputs) if read_first_value(steady.start, 0) else None,
        ends_steady=bool(read_first_value(steady.end, 0)),
    )
