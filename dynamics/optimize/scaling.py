"""Orders of magnitude for unknown parameters and unmeasured states, so that no initial guess is required.

The terms of a sum must have similar magnitudes, and the argument of a function must be of order one. In logarithms
these are linear equations, and their least-squares solution scales with the units exactly as the quantities do.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp


class Balance(NamedTuple):
    """Each term of `right` has about the magnitude of `left`. If `is_lower_bound`, `left` may be larger."""

    left: sp.Expr
    right: sp.Expr
    weight: float = 1.0
    is_lower_bound: bool = False


def solve_balances(
    unknown: Sequence[sp.Symbol], known: Mapping[sp.Symbol, float], balances: Iterable[Balance]
) -> np.ndarray:
    """Return the magnitudes of the `unknown` symbols that best satisfy `balances`, given the `known` magnitudes."""
    unknown_count = len(unknown)
    basis = np.eye(unknown_count + 1)  # a log-magnitude is a vector: coefficients of the unknowns, then a constant
    log_magnitude_by_symbol = {symbol: math.log(magnitude or 1.0) * basis[-1] for symbol, magnitude in known.items()}
    log_magnitude_by_symbol |= dict(zip(unknown, basis, strict=False))
    equations = [np.zeros(unknown_count + 1)]

    def compute_log_magnitude(formula: sp.Expr) -> np.ndarray:
        if formula.is_Symbol:
            return log_magnitude_by_symbol[formula]
        if formula.is_number:
            return math.log(abs(float(formula)) or 1.0) * basis[-1]
        if formula.is_Mul:
            return np.sum([compute_log_magnitude(factor) for factor in formula.args], axis=0)
        if formula.is_Pow and formula.exp.is_number:
            return float(formula.exp) * compute_log_magnitude(formula.base)
        if formula.is_Pow:
            equations.append(10 * compute_log_magnitude(formula.exp))
            return compute_log_magnitude(formula.base)
        parts = [compute_log_magnitude(part) for part in formula.args if part != 0]
        if not isinstance(formula, sp.Add | sp.Abs | sp.Min | sp.Max):
            equations.append(parts[0])
            return np.zeros(unknown_count + 1)
        known_parts = [part for part in parts if not part[:-1].any()]
        combined = max(known_parts, key=lambda part: part[-1]) if known_parts else np.mean(parts, axis=0)
        equations.extend(part - combined for part in parts)
        return combined

    lower_bound_rows = []
    for left, right, weight, is_floor in balances:
        if left != 0 and right != 0:
            target = compute_log_magnitude(left)
            for term in sp.Add.make_args(right):
                equations.append(weight * (compute_log_magnitude(term) - target))
                if is_floor:
                    lower_bound_rows.append(len(equations) - 1)
    matrix, weights = np.array(equations), np.ones(len(equations))
    for _ in range(4):
        weighted = matrix * weights[:, None]
        log_magnitudes = np.linalg.lstsq(weighted[:, :-1], -weighted[:, -1], rcond=1e-9)[0]
        weights[lower_bound_rows] = np.where(matrix[lower_bound_rows] @ np.r_[log_magnitudes, 1.0] < 1e-9, 0.05, 1.0)
    return np.exp(log_magnitudes.clip(-200, 200))


def estimate_time_scale_in_samples(values: np.ndarray, noise_sd: float) -> int:
    """Return the approximate lag, in samples, over which the signal changes by its standard deviation."""
    variance = max(float(np.var(values)) - noise_sd**2, noise_sd**2)
    lag = 1
    while 2 * lag < len(values) and np.mean((values[lag:] - values[:-lag]) ** 2) < 2 * noise_sd**2 + variance:
        lag = math.ceil(lag * 1.4)
    return lag
