"""A fit as the closed system that forecasts and exports use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dynamics.forms.scales import get_positions
from dynamics.models.problem import Problem
from dynamics.results.system import NudgingData, System, Tabulated, build_system
from dynamics.statistics.estimates import RunCovariance
from pinn.result import Fit


def build_fitted_system(fit: Fit, covariances: Sequence[RunCovariance]) -> System:
    source = fit.solution.problem.source
    curves = {name: Tabulated(fit.dense_times, curve.dense.value, "smooth") for name, curve in fit.curves.items()}
    return _with_steady_states(_with_nudging_data(build_system(source, covariances, curves), fit), source)


def _with_nudging_data(system: System, fit: Fit) -> System:
    """Add the measurements that nudge the system, or that are its first profile."""
    equation_class, source = system.form, fit.solution.problem.source
    if not equation_class or not (
        equation_class.pull or (equation_class.space and len(system.initial) < len(system.slopes))
    ):
        return system
    scales, runs = np.array([noise.scale for noise in fit.solution.hyperparameters.noise]), []
    columns = source.table.times, get_positions(source), source.data
    for system_run, run in zip(system.courses, source.runs, strict=True):
        is_used = (source.table.times[run.rows] == run.start) | bool(equation_class.pull)
        times, positions, data = (column[run.rows][is_used] for column in columns)
        runs.append(replace(system_run, guide=NudgingData(times, positions, data, scales)))
    return replace(system, courses=tuple(runs))


def _with_steady_states(system: System, source: Problem) -> System:
    """The initial formulas do not give a steady state, so only the runs without one keep them."""
    if not any(run.steady_inputs is not None or run.ends_steady for run in source.runs):
        return system
    runs = []
    for system_run, run in zip(system.courses, source.runs, strict=True):
        if run.ends_steady:
            system_run = replace(system_run, start=system_run.end, doses=())
        elif run.steady_inputs is None:
            system_run = replace(system_run, initial=system.initial)
        runs.append(system_run)
    return replace(system, courses=tuple(runs), initial={})
