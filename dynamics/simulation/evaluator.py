"""A system's formulas, under a simulation's changes, evaluated for all members of an ensemble."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, compile_array_function
from dynamics.simulation.changes import Changes
from dynamics.simulation.ensemble import Ensemble

ZERO = sp.Dummy()  # evaluates to 0. SymPy would turn k/0 into a complex infinity, which cannot be compiled.
MAX_VALUES_PER_BLOCK = 2_000_000  # bounds the memory
_NO_POSITION = sp.Dummy()


class SystemEvaluator:
    """States are shaped (states, members) at one time, and (states, times, members) along a trajectory."""

    def __init__(self, ensemble: Ensemble, changes: Changes):
        system = ensemble.system
        self.ensemble, self.system, self.changes = ensemble, system, changes
        self.state_names = list(system.slopes)
        self.inputs = {name: table.signal for name, table in {**ensemble.run.inputs, **changes.inputs}.items()}
        self.doses = system.doses if changes.doses is None else changes.doses
        # No name of a user's starts with an underscore.
        errors = {name: sp.Symbol(f"_error_{name}") for name in (*system.drifts, *system.discrepancies)}
        self.error_symbols = tuple(errors.values())
        self.fitted_formulas = {name: system.known.get(name, sp.Symbol(name)) + error for name, error in errors.items()}
        names = (*self.state_names, *system.constants, *system.curves, *self.inputs)
        self.symbols = (TIME, *map(sp.Symbol, names), *self.error_symbols)

    def resolve(self, formulas: Iterable[sp.Expr]) -> tuple[sp.Expr, ...]:
        """Return `formulas` in terms of `symbols`, with the changed parameters substituted. Apply it only once."""
        substitutions = self.fitted_formulas | dict(self.changes.formulas)
        return tuple(self.system.substitute_known(formula, substitutions) for formula in formulas)

    def compile(self, resolved_formulas: Sequence[sp.Expr], is_output: bool = False) -> Callable[..., np.ndarray]:
        """Return `evaluate(t, states, hold_time=None, positions=0)`, whose result has a row for each formula.

        `t` and `positions` are numbers, or are shaped (times, 1). Held inputs are read at `hold_time` if it is given.
        """
        ensemble, form = self.ensemble, self.system.form
        position = sp.Symbol(form.space.name) if form and form.space else _NO_POSITION
        function = compile_array_function([*self.symbols, ZERO, position], resolved_formulas)
        constants, signals = list(ensemble.constants), list(self.inputs.values())

        def evaluate(t: Any, states: np.ndarray, hold_time: float | None = None, positions: Any = 0.0) -> np.ndarray:
            inputs = [signal.at(hold_time if signal.held and hold_time is not None else t) for signal in signals]
            curves, errors = ensemble.evaluate_curves(t), ensemble.evaluate_parameter_errors(t, is_output)
            return function(t, *states, *constants, *curves, *inputs, *errors, 0.0, positions)

        return evaluate

    def compute_dose_increments(self, time: float, states: np.ndarray) -> np.ndarray:
        """Return the total change of each state by the doses at `time`, given the `states` before them."""
        increments = np.zeros_like(states)
        if time in self._doses_by_time:
            amounts = self._evaluate_amounts(time, states)
            for state_index, amount_index in self._doses_by_time[time]:
                increments[state_index] += amounts[amount_index]
        return increments

    def compute_undosed_initial_states(self) -> np.ndarray:
        """Return the run's initial states before the doses at its start."""
        ensemble, run = self.ensemble, self.ensemble.run
        if self.system.find_start_resets(run):  # then they are saved that way
            return ensemble.initial_states
        return ensemble.initial_states - self.compute_dose_increments(run.start, np.zeros_like(ensemble.initial_states))

    def replace_states(self, states: np.ndarray, values: Mapping[str, float]) -> np.ndarray:
        """Return a copy of `states` in which all members have the given `values`."""
        states = states.copy()
        for name, value in values.items():
            states[self.state_names.index(name)] = value
        return states

    def compute_initial_states(self, time: float, undosed_states: np.ndarray) -> np.ndarray:
        """Return the states of a run that starts at `time`, after the changes, initial formulas and doses there."""
        states = self.replace_states(undosed_states, self.changes.states)
        formulas = {name: formula for name, formula in self.system.initial.items() if name not in self.changes.states}
        if formulas:
            evaluate = self.compile(self.resolve(formulas.values()))
            indices = [self.state_names.index(name) for name in formulas]
            for _ in formulas:  # they may depend on one another
                states[indices] = evaluate(time, states)
        return np.asarray(states + self.compute_dose_increments(time, states))

    @cached_property
    def _amount_indices(self) -> dict[sp.Expr, int]:
        distinct_amounts = dict.fromkeys(dose.amount for dose in self.doses)
        return {amount: index for index, amount in enumerate(distinct_amounts)}

    @cached_property
    def _evaluate_amounts(self) -> Callable[..., np.ndarray]:
        return self.compile(self.resolve(self._amount_indices))

    @cached_property
    def _doses_by_time(self) -> dict[float, list[tuple[int, int]]]:
        """The index of each dose's state, and that of its amount."""
        doses: dict[float, list[tuple[int, int]]] = {}
        for dose in self.doses:
            indices = self.state_names.index(dose.state), self._amount_indices[dose.amount]
            doses.setdefault(dose.time, []).append(indices)
        return doses


class Block(NamedTuple):
    """What an integrator yields: the `states` at consecutive output times, shaped (states, times, members)."""

    evaluator: SystemEvaluator
    states: np.ndarray
