"""The schedule of one run: its segments, inputs, doses, counter resets and pre-equilibration.

At one time the order is: samples, then counter resets, then doses. The doses at the start time are the exception, and
precede its samples.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.models.doses import Jump
    from dynamics.models.experiments import Experiment, Signal
    from dynamics.models.problem import Problem


@dataclass(frozen=True)
class RunSchedule:
    """Everything that happens at a known time in one run. Build one with `build_schedule`.

    Attributes:
        boundaries: The ascending ends of the segments, from the start time to the end time. Within a segment there is
            no dose, and every input is constant or linear. A reset does not end a segment, since no state depends on
            a counter.
        inputs: In the model's order.
        dose_counts: Shaped (boundaries, doses): how many times each of the model's doses is given at a boundary.
        reset_times: The ascending times, strictly inside the run, just after which at least one counter becomes zero.
        is_reset: Shaped (reset_times, counters): whether the counter resets at that time.
        steady_inputs: The input values of the pre-equilibration, or None if the run starts from its initial states.
        ends_steady: Whether every sample is taken at the steady state that follows the end time.
    """

    boundaries: np.ndarray
    inputs: tuple[Signal, ...]
    dose_counts: np.ndarray
    reset_times: np.ndarray
    is_reset: np.ndarray
    steady_inputs: tuple[float, ...] | None
    ends_steady: bool

    @property
    def start(self) -> float:
        return float(self.boundaries[0])

    @property
    def end(self) -> float:
        return float(self.boundaries[-1])

    @property
    def dose_times(self) -> np.ndarray:
        return np.asarray(self.boundaries[self.dose_counts.any(axis=1)])

    @property
    def breakpoints(self) -> np.ndarray:
        """The boundaries and the reset times: every time at which a state or its derivative may be discontinuous."""
        return np.union1d(self.boundaries, self.reset_times)


def build_schedule(
    start: float,
    end: float,
    inputs: Sequence[Signal] = (),
    *,
    doses: Iterable[Jump] = (),
    dose_count: int = 0,
    resets: Sequence[ArrayLike] = (),
    breakpoints: ArrayLike = (),
    steady_inputs: Sequence[float] | None = None,
    ends_steady: bool = False,
) -> RunSchedule:
    """Return the schedule from `start` to `end`. Doses, resets and breakpoints that cannot affect it are left out.

    Args:
        doses: Pairs of a time and an index below `dose_count`, the number of the model's doses.
        resets: For each counter, the times just after which it becomes zero.
        breakpoints: Further times at which a segment must end, such as those at which a formula in t jumps.
    """
    given = [
        (time, index) for time, index in doses if start <= time < end or time == start or (ends_steady and time == end)
    ]
    times: list[ArrayLike] = [[start, end], breakpoints, [time for time, _ in given]]
    boundaries = np.unique(np.concatenate([*times, *(signal.breaks for signal in inputs)]).clip(start, end))
    dose_counts = np.zeros((len(boundaries), dose_count))
    for time, index in given:
        dose_counts[np.searchsorted(boundaries, time), index] += 1

    reset_times = np.unique(np.concatenate([np.empty(0), *resets]))
    reset_times = reset_times[(reset_times > start) & (reset_times < end)]
    is_reset = np.zeros((len(reset_times), len(resets)), bool)
    for counter, counter_times in enumerate(resets):
        is_reset[:, counter] = np.isin(reset_times, counter_times)
    steady_inputs = None if steady_inputs is None else tuple(steady_inputs)
    return RunSchedule(boundaries, tuple(inputs), dose_counts, reset_times, is_reset, steady_inputs, ends_steady)


def build_run_schedules(problem: Problem, breakpoints: ArrayLike = ()) -> tuple[RunSchedule, ...]:
    """Return the schedule of each run of `problem`, with segments that also end at `breakpoints`."""
    return tuple(
        build_schedule(
            run.start,
            run.end,
            run.inputs,
            doses=run.all_doses,
            dose_count=len(problem.model.doses),
            resets=list_reset_times(problem, run),
            breakpoints=breakpoints,
            steady_inputs=run.steady_inputs,
            ends_steady=run.ends_steady,
        )
        for run in problem.runs
    )


def list_reset_times(problem: Problem, run: Experiment) -> list[np.ndarray]:
    """Return, for each of the model's counters, the times in `run` at which an interval of its series ends."""
    row_times, resets = problem.table.times[run.rows], []
    for counter in problem.model.counters:
        is_boundary = np.zeros(len(row_times), bool)
        for series in problem.series:
            if series.formula.has(sp.Symbol(counter)):
                is_boundary |= series.counting.is_boundary[run.rows] if series.counting else True
        resets.append(np.intersect1d(run.resets, row_times[is_boundary]))
    return resets
