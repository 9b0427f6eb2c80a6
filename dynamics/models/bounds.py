"""Enforcement of a parameter's `min` and `max` on a formula for that parameter."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, compile_array_function

UNBOUNDED = (-math.inf, math.inf)
# In units of the data's span from its start: dense within the data, then geometric.
_CHECK_OFFSETS = np.r_[np.linspace(0, 1, 4000, endpoint=False), np.geomspace(1, 1e6, 4000)]


def clip_formula(formula: sp.Expr, bounds: tuple[float, float]) -> sp.Expr:
    """Return min(upper, max(lower, formula)) for `bounds` = (lower, upper), omitting an infinite bound."""
    for function, bound in zip((sp.Max, sp.Min), bounds, strict=True):
        if math.isfinite(bound):
            is_small_integer = bound == round(bound) and abs(bound) < 1e6
            formula = function(int(bound) if is_small_integer else bound, formula, evaluate=False)
    return formula


def find_reachable_bounds(
    formula: sp.Expr, bounds: tuple[float, float], start_time: float, span: float, positive: Collection[sp.Symbol] = ()
) -> tuple[float, float]:
    """Return `bounds` with each one that `formula` cannot cross replaced by infinity.

    A formula in time alone is sampled from `start_time`, backwards if `span` is negative. For any other formula SymPy
    must prove the bound, with the symbols in `positive` assumed positive and the rest real.
    """

    def can_be_negative(margin: sp.Expr) -> bool:
        if margin.free_symbols <= {TIME}:
            return bool((compile_array_function([TIME], [margin])(start_time + span * _CHECK_OFFSETS) < 0).any())
        assumptions = {
            symbol: sp.Dummy(positive=True) if symbol in positive else sp.Dummy(real=True)
            for symbol in margin.free_symbols
        }
        return not margin.xreplace(assumptions).is_nonnegative

    lower, upper = bounds
    return (
        lower if math.isfinite(lower) and can_be_negative(formula - lower) else -math.inf,
        upper if math.isfinite(upper) and can_be_negative(upper - formula) else math.inf,
    )
