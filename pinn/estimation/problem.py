"""The estimation problem: all that a solver sees."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import sympy as sp

from dynamics.forms.scales import build_ode_surrogate, compute_median_span
from dynamics.models.definition import Model, Unknown
from dynamics.models.forms import EquationClass
from dynamics.models.problem import Problem
from dynamics.observation.model import ObservationModel
from dynamics.optimize.scaling import estimate_time_scale_in_samples
from pinn.estimation.averaging import average_rows
from pinn.estimation.formulas import Formulas
from pinn.estimation.magnitudes import estimate_magnitudes, find_prefactors
from pinn.estimation.parameters import ParameterSpace, build_parameter_space

_Cached = TypeVar("_Cached")
_RUN_SPACING = 1.3  # of runs that are laid end to end, in their spans


class EstimationProblem:
    """Build one with `lower_problem`.

    `source` has every row of the user's, and `fitted` the rows that are fitted: the means of each `group_size`.
    An open term differs between runs at the same time. So its curve lies on an axis that has the runs end to end,
    each moved by its `time_offsets`. The times of curves and of output grids, `start` and `end` are on that axis.
    """

    def __init__(self, source: Problem, group_size: int = 1):
        self.source, self.model, self.group_size = source, source.model, group_size
        self.fitted = average_rows(source, group_size) if group_size > 1 else source
        table, runs = self.fitted.table, self.fitted.runs
        starts, ends = np.array([(run.start, run.end) for run in runs]).T
        self.observations = ObservationModel(self.fitted.series, table.times, table.run_index, starts)
        self.time_offsets = np.zeros(len(runs))
        if self.model.open_terms and len(runs) > 1:
            lengths = _RUN_SPACING * (ends - starts)
            self.time_offsets = np.cumsum(lengths) - lengths - starts
        self.start, self.end = float(np.min(starts + self.time_offsets)), float(np.max(ends + self.time_offsets))
        self._cache: dict[Hashable, Any] = {}

    def get_or_build(self, key: Hashable, build: Callable[[], _Cached]) -> _Cached:
        """Return what a solver has compiled for this problem under `key`."""
        if key not in self._cache:
            self._cache[key] = build()
        return self._cache[key]

    def with_model(self, model: Model) -> EstimationProblem:
        """Return the problem of a model that has the same series, inputs and doses."""
        return EstimationProblem(replace(self.source, model=model), self.group_size)

    def with_data(self, data: np.ndarray) -> EstimationProblem:
        """Return the problem with corrected values, shaped (rows, series), in the same cells of `fitted`."""
        other = copy.copy(self)
        other.observations, other._cache = self.observations.with_data(data), {}
        return other

    @property
    def span(self) -> float:
        return self.end - self.start

    @property
    def equation_class(self) -> EquationClass | None:
        return self.model.form

    @property
    def is_filtered(self) -> bool:
        """Whether the model has process noise, so that its residuals are the innovations of a Kalman filter."""
        return bool(self.model.form and self.model.form.forcing)

    @property
    def has_random_effects(self) -> bool:
        return any(parameter.random for parameter in self.model.parameters.values())

    @property
    def fits_noise_jointly(self) -> bool:
        """Whether the noise parameters are optimised with the others, since the residuals alone do not give them."""
        has_stated_noise = any(series.noise.stated is not None for series in self.source.series)
        return has_stated_noise or self.has_random_effects or self.equation_class is not None

    @property
    def row_times(self) -> np.ndarray:
        """Of every row of `source`, on the curves' axis."""
        return np.asarray(self.source.table.times + self.time_offsets[self.source.table.run_index])

    @cached_property
    def right_hand_side(self) -> Formulas:
        return Formulas(self.model, list(self.model.equations.values()))

    @cached_property
    def observables(self) -> Formulas:
        return Formulas(self.model, [series.formula for series in self.source.series])

    @cached_property
    def series_by_state(self) -> dict[int, int]:
        """The index of the series that measures each directly measured state."""
        formulas = [series.formula for series in self.source.series]
        states = enumerate(map(sp.Symbol, self.model.states))
        return {index: formulas.index(state) for index, state in states if state in formulas}

    @cached_property
    def rows_per_time_scale(self) -> float:
        """How many rows the fastest series takes to change by its standard deviation."""
        observations = self.observations
        columns = zip(observations.split_by_series(observations.data), observations.model_free_sds, strict=True)
        row_count = len(observations.data)
        return min(estimate_time_scale_in_samples(values, sd) * row_count / len(values) for values, sd in columns)

    @cached_property
    def magnitudes(self) -> dict[str, float]:
        """The expected order of magnitude of the time and of each state, parameter and input."""
        if self.equation_class:
            span = compute_median_span(self.fitted)
            return estimate_magnitudes(build_ode_surrogate(self.fitted), span, span / 3)
        total_span = sum(run.end - run.start for run in self.fitted.runs) or 1.0
        time_scale = self.rows_per_time_scale / len(self.observations.data) * total_span
        return estimate_magnitudes(self.fitted, self.span or 1.0, min(time_scale, self.span or 1.0))

    @cached_property
    def parameters(self) -> ParameterSpace:
        return self.build_parameter_space(self.model.parameters, self.magnitudes)

    def build_parameter_space(
        self, definitions: Mapping[str, Unknown], magnitudes: Mapping[str, float]
    ) -> ParameterSpace:
        """Return the space of `definitions` over these runs. A solver may add its own to the model's parameters."""
        return build_parameter_space(definitions, self.source.table.run_names, magnitudes, find_prefactors(self.model))

    @cached_property
    def free_parameter_count(self) -> int:
        """The parameters, and the initial states that the model leaves open. In space those are parameters."""
        run_count = len(self.source.runs)
        count = sum(run_count if parameter.per_run else 1 for parameter in self.model.parameters.values())
        open_states = [] if self.model.space_column else set(self.model.states) - set(self.model.initial)
        return count + run_count * len(open_states)

    def interpolate_to_source_rows(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, which are at the rows of `fitted`, at those of `source`."""
        if self.group_size == 1:
            return values
        from scipy.interpolate import make_interp_spline

        parts = []
        for run, source_run in zip(self.fitted.runs, self.source.runs, strict=True):
            spline = make_interp_spline(self.fitted.table.times[run.rows], values[run.rows], check_finite=False)
            parts.append(spline(self.source.table.times[source_run.rows]))
        return np.concatenate(parts)
