"""Orders of magnitude of the states and the parameters, from balancing the terms of the equations against the data."""

from __future__ import annotations

import numpy as np
import sympy as sp

from dynamics.expressions import TIME
from dynamics.models.definition import Model
from dynamics.models.problem import Problem
from dynamics.optimize.scaling import Balance, solve_balances


def estimate_magnitudes(problem: Problem, span: float, time_scale: float) -> dict[str, float]:
    """Return a magnitude for the time and each state, parameter and input of an ordinary model, by name.

    A measured state changes by its own magnitude within `time_scale`.
    """
    model, states = problem.model, list(map(sp.Symbol, problem.model.states))
    observed = [
        (model.substitute_known(item.formula), float(np.sqrt(np.nanmean(item.values**2)))) for item in problem.series
    ]
    known = {TIME: span / 2} | {formula: rms for formula, rms in reversed(observed) if formula in states}
    for index, name in enumerate(model.inputs):
        known[sp.Symbol(name)] = max(float(np.abs(run.inputs[index].values).max()) for run in problem.runs)
    zero_inputs = {sp.Symbol(name): sp.S.Zero for name in model.inputs if not known[sp.Symbol(name)]}
    for name, parameter in model.parameters.items():
        if parameter.guess:
            known[sp.Symbol(name)] = abs(parameter.guess)
        elif parameter.prior:
            known[sp.Symbol(name)] = abs(parameter.prior.centre) or parameter.prior.sd

    balances = [Balance(sp.Float(rms), formula, 3.0) for formula, rms in observed]
    for state, derivative in zip(states, model.slopes, strict=True):
        starts_empty = model.initial.get(state.name) == 0 and all(dose.state != state.name for dose in model.doses)
        if state in known or starts_empty:
            balances.append(Balance(state / time_scale, derivative))
        else:  # another state may be nearly steady, so its own rate of change says little
            balances.append(Balance(state / time_scale, derivative, 0.3, is_lower_bound=True))
    amounts = [(name, model.substitute_known(formula)) for name, formula in model.initial.items()]
    amounts += [
        (dose.state, model.substitute_known(dose.amount)) for dose in model.doses if not dose.amount.has(*states)
    ]
    for name, amount in amounts:
        main_term = max(sp.Add.make_args(amount), key=lambda term: term.is_number is True)
        if sp.Symbol(name) not in known or not main_term.free_symbols <= set(known):
            balances.append(Balance(sp.Symbol(name), main_term, 3.0, is_lower_bound=True))
    balances = [balance._replace(right=balance.right.xreplace(zero_inputs)) for balance in balances]
    balances = [balance for balance in balances if not balance.right.has(sp.zoo, sp.nan)]
    unknown = [symbol for symbol in (*states, *map(sp.Symbol, model.parameters)) if symbol not in known]
    known |= dict(zip(unknown, solve_balances(unknown, known, balances).tolist(), strict=True))
    return {symbol.name: magnitude or 1.0 for symbol, magnitude in known.items()}


def find_prefactors(model: Model) -> set[str]:
    """Return the constants that multiply an exponential with a fitted argument, as k does in k*exp(-E/T)."""
    parameters = list(map(sp.Symbol, model.parameters))
    products = [
        product
        for product in sp.Tuple(*model.slopes).atoms(sp.Mul)
        if any(isinstance(factor, sp.exp) and factor.has(*parameters) for factor in product.args)
    ]
    return {factor.name for product in products for factor in product.args if factor.is_Symbol} & set(model.constants)
