"""Starts with two first-order rates swapped.

Where a state is hidden they are often exchangeable, as a drug's absorption and elimination are. Random starts find such
an optimum too, but only at five times the cost of the fit.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, islice

import numpy as np
import sympy as sp

from dynamics.expressions import compile_array_function
from dynamics.models.definition import Model
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import refit

_MAX_PAIR_COUNT = 10  # each costs a refit


def generate_swapped_optima(solution: Solution, deadline: Deadline) -> Iterator[Solution]:
    """Yield where those starts converge, under the noise of `solution`, if the rates stay swapped."""
    problem, space = solution.problem, solution.problem.parameters
    if solution.hyperparameters.curve_priors or len(problem.source.series) >= len(problem.model.states):
        return
    rates = _find_first_order_rates(problem.model)
    for first, second in islice(combinations(rates, 2), _MAX_PAIR_COUNT):
        parameters, ratios = solution.parameters.copy(), _evaluate_by_run(solution, first / second)
        parameters[space.index_by_run[:, rates[first]]] /= ratios
        parameters[space.index_by_run[:, rates[second]]] *= ratios
        is_outside = (parameters < space.bounds[0]) | (parameters > space.bounds[1])
        if deadline.expired or is_outside.any() or np.allclose(ratios, 1, rtol=0.1):
            continue
        values = dict(zip(space.names, parameters.tolist(), strict=True))
        # Until the other constants have followed, the rates would return.
        fixed_symbols = [rates[rate] for rate in (first, second) if len(rate.free_symbols) == 1]
        fixed_values = {
            space.names[index]: values[space.names[index]] for index in space.index_by_run[:, fixed_symbols].flat
        }
        with suppress(*REFIT_ERRORS):
            swapped = refit(solution, values=values, fixed_values=fixed_values, max_step_count=15)
            swapped = refit(swapped, tolerance=0.05, max_step_count=15)
            if swapped.converged and np.all((_evaluate_by_run(swapped, first / second) > 1) != (ratios > 1)):
                yield swapped


def _evaluate_by_run(solution: Solution, formula: sp.Expr) -> np.ndarray:
    space = solution.problem.parameters
    evaluate = compile_array_function(list(map(sp.Symbol, space.symbols)), [formula])
    return np.asarray(evaluate(*solution.parameters[space.index_by_run].T)[0])


def _find_first_order_rates(model: Model) -> dict[sp.Expr, int]:
    """Return each rate at which a state decays in proportion to itself, with the index of a constant factor of it."""
    constants, rates = list(map(sp.Symbol, model.parameters)), {}
    for state, derivative in zip(model.states, model.slopes, strict=True):
        for term in sp.Add.make_args(sp.expand_mul(derivative)):
            rate = -term / sp.Symbol(state)
            factors = [factor for factor in sp.Mul.make_args(rate) if factor in constants]
            if factors and rate.free_symbols <= set(constants) and not rate.could_extract_minus_sign():
                rates[rate] = constants.index(factors[0])
    return rates
