"""An estimation problem as collocation lays it out: on one time axis, with its formulas compiled."""

from __future__ import annotations

import copy
from dataclasses import replace

import numpy as np
import sympy as sp

from dynamics.models.smoothing import compute_ramp_widths, find_steps, smooth_steps
from pinn.estimation.formulas import Formulas
from pinn.estimation.problem import EstimationProblem


def compile_problem(problem: EstimationProblem) -> CollocationProblem:
    """Return the cached `CollocationProblem` of `problem`."""
    return problem.get_or_build(CollocationProblem, lambda: CollocationProblem(problem))


class CollocationProblem:
    """`table` and `runs` are those of `estimation.fitted`, shifted by its time offsets.

    A symbol is a parameter as the model declares it. It has one entry in `parameters`, or one for each run. That entry
    is a constant's value, or a curve's offset.

    Attributes:
        names: the symbols.
        index_by_run: (runs, symbols), the index in `parameters` of each symbol in each run.
        symbol_index: (parameters,), the symbol of each entry of `parameters`.
        minimum, maximum, parameter_magnitudes: (symbols,).
        has_initial_value: (states,), false where the initial state is fitted.
        jumps: the initial state formulas, then the dose amounts.
        step_functions: those whose switching time depends on a state or a parameter.
    """

    def __init__(self, estimation: EstimationProblem):
        model, fitted, observations = estimation.model, estimation.fitted, estimation.observations
        self.estimation, self.model, self.series, self.observations = estimation, model, fitted.series, observations
        self.time_offsets = estimation.time_offsets
        self.runs = tuple(run.shift_times(offset) for run, offset in zip(fitted.runs, self.time_offsets, strict=True))
        self.table = replace(fitted.table, times=fitted.table.times + self.time_offsets[fitted.table.run_index])
        self.start, self.end, self.span = estimation.start, estimation.end, estimation.span
        self.data, self.is_measured = observations.data, observations.is_measured
        self.data_magnitudes = observations.magnitudes
        self.rows_per_time_scale, self.series_by_state = estimation.rows_per_time_scale, estimation.series_by_state

        self.parameters, self.names = estimation.parameters, tuple(model.parameters)
        self.index_by_run, self.symbol_index = self.parameters.index_by_run, self.parameters.symbol_index
        self.minimum, self.maximum = self.parameters.bounds[:, self.index_by_run[0]]
        self.has_bounds = bool(np.isfinite(self.parameters.bounds).any())
        self.has_initial_value = np.array([state in model.initial for state in model.states])
        self.state_magnitudes = np.array([estimation.magnitudes[name] for name in model.states])
        self.parameter_magnitudes = np.array([estimation.magnitudes[name] for name in self.names])

        self.right_hand_side, self.observables = estimation.right_hand_side, estimation.observables
        initial_states = [model.initial.get(state, sp.S.Zero) for state in model.states]
        self.jumps = Formulas(model, [*initial_states, *(dose.amount for dose in model.doses)])
        states, formulas = list(map(sp.Symbol, model.states)), self.right_hand_side.formulas
        self.step_functions = find_steps(formulas, [*states, *map(sp.Symbol, self.names)])
        self.has_state_switch = bool(find_steps(formulas, states))
        self.is_discontinuous = bool(sp.Tuple(*formulas).atoms(sp.Heaviside, sp.sign))
        # In k exp(-E/T), the data determine log k - E/T. That valley is straight only if k moves on a log scale.
        # On a log scale a parameter keeps its sign, so a bound at zero is inactive.
        is_unbounded = np.isin([self.minimum, self.maximum], (-np.inf, 0.0, np.inf)).all(axis=0)
        self.is_log_scalable = self.parameters.is_prefactor & np.asarray(is_unbounded)[self.symbol_index]

    def with_ramps(self, relative_width: float) -> CollocationProblem:
        """Return the problem with a ramp for each of `step_functions`, since a step has no derivative by its time.

        `relative_width` is a fraction of the magnitude of the step's argument.
        """
        magnitudes = {sp.Symbol(name): magnitude for name, magnitude in self.estimation.magnitudes.items()}
        states = list(map(sp.Symbol, self.model.states))
        widths = compute_ramp_widths(self.step_functions, states, magnitudes, relative_width)
        other = copy.copy(self)
        other.right_hand_side = Formulas(self.model, [smooth_steps(formula, widths) for formula in self.model.slopes])
        return other
