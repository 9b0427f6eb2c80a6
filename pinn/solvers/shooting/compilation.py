"""A problem compiled for shooting, in which every unknown is a constant with a role.

Open initial states, noise parameters and the coefficients of free curves become constants beside the model's own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import sympy as sp

from dynamics.basis_functions import Softplus
from dynamics.errors import InputError
from dynamics.expressions import TIME, substitute_values
from dynamics.forms.fixed_step import FixedStepIntegrator
from dynamics.models.definition import Input, Unknown
from dynamics.models.experiments import Signal
from dynamics.models.problem import Problem
from dynamics.shooting.adaptive import SensitivityIntegrator
from pinn.estimation.problem import EstimationProblem
from pinn.solvers.shooting.bases import CurveBasis, list_curve_symbols

_SAMPLING_LOG_RANGE = math.log(100)  # about its order of magnitude, where a constant has no bound
_LOG_RANGE = math.log(1e12)
_PREFACTOR_LOG_RANGE = math.log(1e100)  # its order of magnitude was estimated with an exponential of 1


def compile_problem(
    problem: EstimationProblem, bases: Mapping[str, CurveBasis], values: Mapping[str, float]
) -> CompiledProblem:
    """Return the one compiled form of `problem` with a free curve for each of `bases`.

    Any `values` of a start raise the magnitudes that were expected, when it is first built.
    """
    return problem.get_or_build((CompiledProblem, *bases.items()), lambda: CompiledProblem(problem, bases, values))


class CompiledProblem:
    """The measured values are in the order of their rows. The integrator's outputs are the series, then their scales.

    `limits` are finite bounds on the coordinates, `sampling_box` the range of random starts, and `initial` holds the
    guesses or else the middle of that box.
    """

    def __init__(self, problem: EstimationProblem, bases: Mapping[str, CurveBasis], values: Mapping[str, float]):
        self.problem, self.bases = problem, dict(bases)
        self._magnitudes, self._added = dict(problem.magnitudes), dict[str, Unknown]()
        for name in problem.model.parameters:
            names = list_curve_symbols(name, bases[name]) if name in bases else [name]
            self._magnitudes[name] = max(self._magnitudes[name], abs(values.get(names[0], 0.0)))
        self.scale_symbols: dict[int, str] = {}  # by the index of each series that has such a parameter
        self.floor_symbols: dict[int, str] = {}
        augmented = _with_frozen_rest_time(self._add_curves(self._add_initial_states(problem.fitted)))
        scales, columns = self._add_noise_parameters()
        model = replace(augmented.model, parameters={**augmented.model.parameters, **self._added})
        self.augmented = replace(augmented, model=model)
        outputs = [*(series.formula for series in augmented.series), *scales]
        integrator_type = FixedStepIntegrator if model.form else SensitivityIntegrator
        self.integrator: FixedStepIntegrator | SensitivityIntegrator = integrator_type(self.augmented, outputs, columns)
        definitions = {name: model.parameters[name] for name in self.integrator.names}
        self.space = problem.build_parameter_space(definitions, self._magnitudes)
        self.curve_indices = {  # the offset, then the coefficients
            name: np.array(list(map(self.space.get_index, list_curve_symbols(name, basis))))
            for name, basis in bases.items()
        }
        observations = problem.observations
        self.rows, self.series = np.nonzero(observations.is_measured)
        self.data = observations.data[self.rows, self.series]
        self.runs = observations.run_index[self.rows].astype(np.int64)
        self.is_censored = ~observations.is_uncensored[self.rows, self.series]
        self._set_ranges()

    def _add_parameter(self, name: str, definition: Unknown, magnitude: float) -> sp.Symbol:
        self._added[name], self._magnitudes[name] = definition, magnitude
        return sp.Symbol(name)

    def _add_initial_states(self, problem: Problem) -> Problem:
        model, initial = problem.model, dict(problem.model.initial)
        for state in model.states if not model.space_column else ():  # a profile is no single number
            if state not in initial:
                definition = Unknown(per_run=True, role="initial_state")
                initial[state] = self._add_parameter(f"_start_{state}", definition, self._magnitudes[state])
        return replace(problem, model=replace(model, initial=initial))

    def _add_curves(self, problem: Problem) -> Problem:
        formulas = {}
        for name, basis in self.bases.items():
            definition = Unknown(role="basis_coefficient")
            offset, *coefficients = (
                self._add_parameter(symbol, definition, self._magnitudes[name])
                for symbol in list_curve_symbols(name, basis)
            )
            raw = sp.Add(offset, *map(sp.Mul, coefficients, basis.build_formulas()))
            formulas[name] = basis.clip.apply(raw, Softplus)
        return replace(problem, model=problem.model.with_formulas(formulas, {}))

    def _add_noise_parameters(self) -> tuple[list[sp.Expr], dict[str, np.ndarray]]:
        """Return each series' scale as a formula, and the columns that those use."""
        problem, scales, columns = self.problem.fitted, [], dict[str, np.ndarray]()
        for index, series in enumerate(problem.series):
            noise, rms = series.noise, float(np.sqrt(np.nanmean(series.values**2))) or 1.0
            name = "_scale" if noise.is_shared else f"_scale_{index}"
            scale: sp.Expr = sp.Symbol(name)
            if noise.stated is not None:
                scale = noise.stated
                for safe_name, column in noise.columns:
                    columns[safe_name] = problem.table.column(column)
                    if np.isnan(columns[safe_name][~np.isnan(series.values)]).any():
                        raise InputError(
                            f"{problem.table.source}: '{column}' is blank where {series.name} has a value. Fill it in."
                        )
            elif series.sds is not None:
                columns[name] = series.sds
            elif not noise.distribution.has_scale:
                scale = sp.S.One
            else:
                is_relative = noise.is_combined or noise.distribution.is_logarithmic or noise.distribution.is_count
                guess = 0.1 if is_relative else 0.1 * rms
                self._add_parameter(name, Unknown(*noise.distribution.scale_bounds, guess=guess, role="noise"), guess)
                self.scale_symbols[index] = name
                if noise.may_fit_floor:
                    floor = self._add_parameter(f"_floor_{index}", Unknown(0.0, guess=rms, role="noise"), rms)
                    self.floor_symbols[index] = floor.name
                    if (
                        self.problem.is_filtered
                    ):  # a filter takes only normal noise, which gets the same standard deviation
                        scale *= sp.sqrt(floor**2 + series.formula**2)
            scales.append(scale)
        return scales, columns

    def _set_ranges(self) -> None:
        space, sides = self.space, np.array([[-1.0], [1.0]])
        is_log, bounds = space.is_log_scaled, space.to_coordinates(space.bounds)
        middle = np.where(is_log, np.log(space.magnitudes), 0.0).clip(*bounds)
        open_box = (middle + sides * np.where(is_log, _SAMPLING_LOG_RANGE, 3.0)).clip(*bounds)
        self.sampling_box = np.where(space.is_boxed, bounds, open_box)
        # A scale is an sd under additive noise and a fraction under proportional noise.
        log_ranges = np.where(space.is_prefactor | space.has_role("noise"), _PREFACTOR_LOG_RANGE, _LOG_RANGE)
        log_ranges[np.isin(space.names, list(self.floor_symbols.values()))] = _LOG_RANGE
        self.limits = np.where(np.isfinite(bounds), bounds, middle + sides * np.where(is_log, log_ranges, 1e12))
        guesses = np.array(
            [item.prior.centre if item.guess is None and item.prior else item.guess for item in space.definitions],
            float,
        )
        unbounded_default = np.where(is_log, middle, np.clip(middle + 1, *self.sampling_box))
        default = np.where(space.is_boxed, self.sampling_box.mean(axis=0), unbounded_default)
        self.initial = np.where(np.isnan(guesses), default, space.to_coordinates(guesses)).clip(*self.limits)

    @cached_property
    def parameter_indices(self) -> np.ndarray:
        """The coordinate of each of `problem.parameters`."""
        indices = {name: index for index, name in enumerate(self.space.names)}
        indices |= {name: int(curve[0]) for name, curve in self.curve_indices.items()}
        return np.array([indices[name] for name in self.problem.parameters.names], int)

    def to_run_values(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each run's values of the symbols, and their derivatives by the coordinates."""
        values, derivatives = self.space.to_user_units(coordinates)
        return values[self.space.index_by_run], derivatives[self.space.index_by_run]

    def expand_columns(self, jacobian: np.ndarray) -> np.ndarray:
        """Turn derivatives by the symbols of each value's run into derivatives by all coordinates."""
        if len(self.space) == len(self.space.symbols):
            return jacobian
        expanded = np.zeros((len(jacobian), len(self.space)))
        np.put_along_axis(expanded, self.space.index_by_run[self.runs], jacobian, axis=1)
        return expanded

    def to_table(self, values: np.ndarray) -> np.ndarray:
        """Return one item for each measured value as an array shaped (rows, series, ...), with 0 in blank cells."""
        table = np.zeros((*self.problem.observations.data.shape, *values.shape[1:]))
        table[self.rows, self.series] = values
        return table


def _with_frozen_rest_time(problem: Problem) -> Problem:
    """While a run comes to a steady state, a curve or its formula keeps its value at the run's start."""
    model = problem.model
    if not model.curve_formulas or all(run.steady_inputs is None for run in problem.runs):
        return problem
    is_running, rest_time = sp.symbols("_is_running _rest_time")
    frozen_time = {TIME: is_running * TIME + rest_time}
    known = {name: substitute_values(model.known[name], frozen_time) for name in model.curve_formulas}
    inputs = {symbol.name: Input(symbol.name) for symbol in (is_running, rest_time)}
    runs = []
    for run in problem.runs:
        signals = (Signal(np.array([run.start]), np.array([value]), True) for value in (1.0, 0.0))
        rest = None if run.steady_inputs is None else (*run.steady_inputs, 0.0, run.start)
        runs.append(replace(run, inputs=(*run.inputs, *signals), steady_inputs=rest))
    model = replace(model, known={**model.known, **known}, inputs={**model.inputs, **inputs})
    return replace(problem, model=model, runs=tuple(runs))
