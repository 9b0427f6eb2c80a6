"""Regularise formulas for an integrator: steps as steep ramps, and roots that are zero below zero.

A ramp has derivatives, and a state can slide along it where a step would make it chatter.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy as sp

from dynamics.expressions import STEP_FUNCTIONS, TIME, add_switch_guards, compile_array_function, substitute_values

DEFAULT_RAMP_WIDTH = 1e-6  # relative to the size of a step's argument: too narrow to show in a simulation
_MIN_THRESHOLD = 1e-6  # relative to its state; a narrower ramp would be below the solver's absolute tolerance
_MAX_SIZE_PER_WINDOW = 100
_ROOT_BOUNDARY = 1e-4  # relative to the largest value of a root's base


def find_steps(formulas: Iterable[sp.Expr], symbols: Collection[sp.Symbol]) -> set[sp.Expr]:
    """Return the steps and signs whose arguments depend on one of `symbols`."""
    return {step for step in sp.Tuple(*formulas).atoms(*STEP_FUNCTIONS) if step.free_symbols & set(symbols)}


def smooth_steps(formula: sp.Expr, widths: Mapping[sp.Expr, Any], positive: Collection[sp.Symbol] = ()) -> sp.Expr:
    """Return `formula` with a ramp for each step in `widths`, which are in the units of the step's argument.

    The result is guarded as by `add_switch_guards`, in the tails of the ramps too.
    """

    def build_ramp(step: sp.Expr, argument: sp.Expr) -> sp.Expr | None:
        if step not in widths:
            return None
        ramp = sp.tanh(argument / widths[step], evaluate=False)
        return ramp if isinstance(step, sp.sign) else (1 + ramp) / 2

    return add_switch_guards(formula, build_ramp, positive)


def reduce_size_for_windows(
    size: Any, step: sp.Expr, steps: Iterable[sp.Expr], states: Collection[sp.Symbol]
) -> sp.Expr:
    """Return the `size` of a step's argument, reduced if a parallel step forms a narrow window with it.

    Ramps that are wider than their window would change its area.
    """
    inverse_square = sp.S.Zero
    for other in sorted(steps, key=sp.default_sort_key):
        for window in (step.args[0] + other.args[0], step.args[0] - other.args[0]):
            if not window.has(TIME, *states) and not window.is_zero:
                # Thresholds that happen to be equal form no window, and must not give a ramp of zero width.
                inverse_square += (window / (window**2 + (1e-9 * size) ** 2) / _MAX_SIZE_PER_WINDOW) ** 2
    return size / sp.sqrt(1 + size**2 * inverse_square)


def evaluate_size(formula: sp.Expr, values: Mapping[sp.Symbol, float]) -> float:
    """Return the magnitude of `formula` at `values`, or 0 where it is undefined. Other symbols count as 1."""
    symbols = sorted(formula.free_symbols, key=str)
    size = abs(float(compile_array_function(symbols, [formula])(*(values.get(symbol, 1.0) for symbol in symbols))[0]))
    return size if np.isfinite(size) else 0.0


def compute_ramp_widths(
    steps: Collection[sp.Expr], states: Collection[sp.Symbol], sizes: Mapping[sp.Symbol, float], relative_width: float
) -> dict[sp.Expr, float]:
    """Return the width of each step's ramp: `relative_width` times the size of its argument, in that argument's units.

    `sizes` holds the constants' values, and the typical magnitude of every other symbol.
    """
    widths = {}
    for step in steps:
        size = _estimate_argument_size(step.args[0], states, sizes)
        widths[step] = relative_width * (
            evaluate_size(reduce_size_for_windows(size, step, steps, states), sizes) or size
        )
    return widths


def _estimate_argument_size(
    argument: sp.Expr, states: Collection[sp.Symbol], sizes: Mapping[sp.Symbol, float]
) -> float:
    if not argument.has(*states):
        terms = sp.Add.make_args(argument)
        time_terms = [term for term in terms if term.has(TIME)]  # a date or a year says nothing about the time scale
        return max(evaluate_size(term, sizes) for term in time_terms or terms) or 1.0
    threshold, varying = argument.as_independent(*states, as_Add=True)
    size = max(evaluate_size(term, sizes) for term in sp.Add.make_args(varying)) or 1.0
    if not varying.is_Add and (threshold_size := evaluate_size(threshold, sizes)):
        return max(threshold_size, _MIN_THRESHOLD * size)
    return size


def clamp_roots(
    formula: sp.Expr, symbols: Sequence[sp.Symbol], points: np.ndarray, values: Mapping[sp.Symbol, float] | None = None
) -> sp.Expr:
    """Return `formula` with the base of each root clamped at zero, if it reaches zero as in a tank that runs empty.

    `points`, shaped (symbols, points), holds the values that `symbols` take, and `values` those of any constants.
    """

    def is_root_at_boundary(part: sp.Expr) -> bool:
        exponent = substitute_values(part.exp, values or {}) if part.is_Pow else sp.S.One
        if exponent.is_Integer or not exponent.is_positive or part.base.is_Function:
            return False
        bases = compile_array_function(symbols, [substitute_values(part.base, values or {})])(*points)[0]
        return bool(bases.min() <= _ROOT_BOUNDARY * bases.max())

    return formula.replace(is_root_at_boundary, lambda part: sp.Max(0, part.base, evaluate=False) ** part.exp)
