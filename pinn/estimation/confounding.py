"""Which parameters no data of this kind could tell from a free curve, judged from the equations themselves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np
import sympy as sp

from pinn.estimation.problem import EstimationProblem

_PROBE_COUNT = 60


def find_confounded_parameters(
    problem: EstimationProblem,
    sample_arguments: Callable[[], Sequence[np.ndarray]],
    magnitudes: np.ndarray,
    curves: Collection[str],
) -> dict[str, set[str]]:
    """Return, for each symbol of a parameter, those that it is confounded with while `curves` are free.

    `sample_arguments` gives those of the problem's formulas along a fit, and `magnitudes` holds one for each symbol.
    """
    model = problem.model
    names, links = list(model.parameters), {name: set[str]() for name in model.parameters}
    if not curves or model.space_column:  # in space, each position is a series of its own
        return links
    series_count = len(problem.source.series) * len(problem.source.runs)
    # Runs at different states separate parameters that one run cannot.
    is_testable = len(problem.source.runs) == 1 and not problem.equation_class
    effects = _compute_effects(problem, sample_arguments(), magnitudes) if is_testable else None
    predictive = model.used | {symbol.name for symbol in sp.Tuple(*model.known.values()).free_symbols}
    calibrated = _find_calibrated_constants(problem)
    for index, name in enumerate(names):
        if name not in predictive:  # it is a parameter of the noise
            continue
        others = [names.index(curve) for curve in curves if curve != name and not model.parameters[name].of_reporting]
        if len(others) < series_count or name in calibrated:  # otherwise each free curve uses up one measured series
            others = _find_compensating_curves(effects, index, others) if others and effects is not None else []
        for other in others:
            links[name].add(names[other])
            links[names[other]].add(name)
    return links


def _find_calibrated_constants(problem: EstimationProblem) -> set[str]:
    """Return those that a jump or a first value of a series determines, since no curve in the equations can imitate it.

    They scale a series whose state has a known amount, as V does in A/V, or size a dose to a measured state.
    """
    model, names = problem.model, set[str]()
    unknown_symbols = list(map(sp.Symbol, (*model.parameters, *model.states)))
    amounts = [*model.initial.items(), *((dose.state, dose.amount) for dose in model.doses)]
    known_states = {
        sp.Symbol(state)
        for state, amount in amounts
        if amount != 0 and not model.substitute_known(amount).has(*unknown_symbols)
    }
    for dose in model.doses:
        if model.states.index(dose.state) in problem.series_by_state:
            names |= {symbol.name for symbol in model.substitute_known(dose.amount).free_symbols} & set(model.constants)
    for series in problem.source.series:
        symbols = model.substitute_known(series.formula).free_symbols
        constants = {symbol.name for symbol in symbols} & set(model.constants)
        if symbols & known_states and len(constants) == 1:  # one amount determines one constant
            names |= constants
    return names


def _compute_effects(problem: EstimationProblem, arguments: Sequence[np.ndarray], magnitudes: np.ndarray) -> np.ndarray:
    """Return how each parameter moves the equations and the series, normalised, shaped (times, both, parameters)."""
    probes = np.unique(np.linspace(0, len(arguments[0]) - 1, _PROBE_COUNT).astype(int))
    arguments = [values[probes] for values in arguments]
    jacobians = [formulas.evaluate_jacobian(arguments) for formulas in (problem.right_hand_side, problem.observables)]
    effects = np.concatenate(jacobians, axis=1)[:, :, len(problem.model.states) :] * magnitudes
    for axis in (2, 1):
        effects /= np.linalg.norm(effects, axis=axis, keepdims=True) + 1e-300
    return np.asarray(effects)


def _find_compensating_curves(effects: np.ndarray, index: int, curves: list[int]) -> list[int]:
    """Return those of `curves` that together undo any change in the parameter at `index`; none if they cannot."""
    target, basis = effects[:, :, index, None], effects[:, :, curves]
    weights = np.linalg.pinv(basis, rcond=1e-9) @ target
    if not target.any() or np.abs(basis @ weights - target).max() > 1e-6:
        return []
    return [curve for curve, weight in zip(curves, np.abs(weights).max(axis=(0, 2)), strict=True) if weight > 1e-6]


def find_held_constants(
    problem: EstimationProblem, links: dict[str, set[str]], curves: Collection[str]
) -> dict[str, set[str]]:
    """Return the constants that act only through `curves` that can undo them, such as K in V(t) S/(K + S).

    The data leave such a constant open, and the curve's prior would draw it to wherever the curve is smallest, often a
    pole. A solver holds it for as long as those curves, which are the values of the result, are free.
    """
    model, held = problem.model, {}
    observables = sp.Tuple(*(model.substitute_known(series.formula) for series in problem.source.series))
    for name, partners in links.items():
        if partners and name not in curves:
            remainder = sp.Tuple(*model.slopes).xreplace({sp.Symbol(curve): sp.S.Zero for curve in partners})
            if not (remainder.has(sp.Symbol(name), sp.zoo, sp.nan) or observables.has(sp.Symbol(name))):
                held[name] = partners
    return held
