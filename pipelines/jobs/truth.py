"""`--truth`: ground-truth formulas, which are read before a job and used only afterwards, to compute errors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import TIME, compile_array_function, substitute_values
from dynamics.models.definition import Model
from dynamics.models.file import ModelSource, load_model, read_toml
from dynamics.results.record import Truth, to_finite_or_none
from dynamics.statistics.metrics import compute_relative_l2
from pipelines.result import Result


def read_truth(source: ModelSource | None, targets: Collection[str], variables: Collection[str]) -> dict[str, sp.Expr]:
    """Return the true formula of each of `targets` that `source` defines, in terms of the time and `variables`.

    The keys and the symbols have the user's names.
    """
    if source is None:
        return {}
    label = "the truth" if isinstance(source, Mapping | Model) else str(source)
    try:
        if isinstance(source, Model):
            source = source.document
        document = dict(source if isinstance(source, Mapping) else read_toml(Path(source)))
        # A truth file need not be a complete model, so each undefined variable gets a placeholder equation.
        defined = {name for section in document.values() if isinstance(section, Mapping) for name in section}
        defined |= {name.rstrip("'") + "'" * order for name in defined for order in range(name.count("'"))}
        placeholders = {name: "0" for name in (*variables, "_") if name not in defined and name != "t"}
        if isinstance(equations := document.get("equations", {}), Mapping):
            document["equations"] = {**placeholders, **equations}
        model = load_model(document)
    except InputError as error:
        raise InputError(f"{label}: {str(error).removeprefix('the model: ')}") from None
    for reaction in model.reactions:
        for name in (*reaction.reactants, *reaction.products):
            placeholders.pop(name, None)
    user_symbols = {sp.Symbol(identifier): sp.Symbol(name) for identifier, name in model.symbols.items()}
    derivative_names = {f"{name}'" for name in targets} & set(model.symbols.values())  # in second-order equations
    targets, variables = [*targets, *derivative_names], [*variables, *derivative_names]
    true_formulas = {
        model.symbols[identifier]: model.substitute_known(formula).xreplace(user_symbols)
        for identifier, formula in {**model.equations, **model.known}.items()
        if model.symbols[identifier] in targets and model.symbols[identifier] not in placeholders
    }
    if not true_formulas:
        raise InputError(f"{label} gives no formula for any of: {', '.join(targets)}.")
    for name, formula in true_formulas.items():
        if undefined := formula.free_symbols - {TIME, *map(sp.Symbol, variables)}:
            symbol = undefined.pop()
            raise InputError(f"{label}: the formula for {name} uses '{symbol}'. Give it a value under [parameters].")
    return true_formulas


def compare_with_truth(true_formulas: Mapping[str, sp.Expr], result: Result) -> dict[str, Truth]:
    """Return the relative L2 errors, over all rows, of each estimated formula and of its network."""
    if not true_formulas:
        return {}
    symbols = {sp.Symbol(name): sp.Symbol(identifier) for identifier, name in result.symbols.items()}
    variables = _collect_variable_values(result)
    known_formulas = {symbols[sp.Symbol(name)]: formula for name, formula in result.known.items()}
    estimated_formulas, network_values = _collect_estimates(result, known_formulas)

    def evaluate_formula(formula: sp.Expr) -> np.ndarray:
        return compile_array_function(list(variables), [formula])(*variables.values())[0]

    def compute_error(values: np.ndarray, true_formula: sp.Expr) -> float | None:
        return to_finite_or_none(compute_relative_l2(values, evaluate_formula(true_formula)))

    comparisons = {}
    for name, true_formula in true_formulas.items():
        if name not in estimated_formulas:  # a per-run constant has no single value
            continue
        if not true_formula.free_symbols <= {TIME, *symbols}:  # the truth is of second order, and the estimate is not
            continue
        true_formula, estimate = true_formula.xreplace(symbols), estimated_formulas[name]
        is_comparable = estimate is not None and estimate.free_symbols <= set(variables)
        comparisons[name] = Truth(
            formula=true_formula,
            formula_error=compute_error(evaluate_formula(estimate), true_formula) if is_comparable else None,
            network_error=compute_error(network_values[name], true_formula) if name in network_values else None,
        )
    return comparisons


def _collect_variable_values(result: Result) -> dict[sp.Symbol, np.ndarray]:
    """Return the values, with shape (row_count,), of every variable that a formula may use."""
    data, names = result.data, result.symbols
    if result.system is None or data.times is None:
        return {sp.Symbol(identifier): data.columns[name] for identifier, name in names.items() if name in data.columns}
    variables = {TIME: data.times}
    for identifier in result.system.slopes:
        variables[sp.Symbol(identifier)] = result.curves[names[identifier]].value
    runs = result.system.courses
    for identifier in runs[0].inputs:
        variables[sp.Symbol(identifier)] = np.concatenate(
            [run.inputs[identifier].signal.at(data.times[data.run_index == index]) for index, run in enumerate(runs)]
        )
    return variables


def _collect_estimates(
    result: Result, known_formulas: Mapping[sp.Symbol, sp.Expr]
) -> tuple[Mapping[str, sp.Expr | None], Mapping[str, np.ndarray]]:
    """Return the estimated formulas, and the networks' values at the table's rows, both by the user's names."""
    if result.kind == "fit":
        formulas = {}
        for name, parameter in result.parameters.items():
            formula = parameter.formula if parameter.verdict or parameter.value is None else sp.Float(parameter.value)
            formulas[name] = None if formula is None else substitute_values(formula, known_formulas)
        return formulas, {name: band.value for name, band in result.curves.items()}
    if "slopes" not in result.networks:
        return result.equations, {}
    states = np.column_stack([result.curves[name].value for name in result.measurements])
    return result.equations, dict(zip(result.measurements, result.network("slopes")(states).T, strict=True))
