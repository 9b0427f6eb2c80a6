"""The times at which a formula is discontinuous, or has a discontinuous derivative."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, differentiate


def find_switch_times(formulas: Iterable[sp.Expr]) -> np.ndarray:
    """Where the arguments of step, sign, abs, min and max cross over, if they are known lines in t."""
    parts = sp.Tuple(*formulas).atoms(sp.Heaviside, sp.sign, sp.Abs, sp.Min, sp.Max)
    arguments = [part.args[0] - part.args[1] if isinstance(part, sp.Min | sp.Max) else part.args[0] for part in parts]
    polynomials = [
        argument for argument in arguments if argument.free_symbols == {TIME} and argument.is_polynomial(TIME)
    ]
    rates = {polynomial: differentiate(polynomial, TIME) for polynomial in polynomials}
    return np.array([float(-line.subs(TIME, 0) / rate) for line, rate in rates.items() if rate.is_Number and rate])


def find_turning_points(times: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the `times` between which a tabulated function is monotone, so that it hides no pulse."""
    changes = np.diff(values)
    directions = np.sign(changes) * (np.abs(changes) > 1e-9 * np.ptp(values))
    return np.asarray(times[np.diff(directions, prepend=0, append=0) != 0])
