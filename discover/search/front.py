"""The Pareto front of formulas, in size and error."""

from __future__ import annotations

import math
from collections.abc import Iterable

import sympy as sp

from discover.symbolic.parsing import count_nodes
from dynamics.results.record import FrontEntry, to_finite_or_none


def build_front(answer: tuple[sp.Expr, float], others: Iterable[tuple[sp.Expr, float]]) -> tuple[FrontEntry, ...]:
    """Return `answer` and those formulas whose relative error no smaller one matches, smallest first."""
    entries, min_error = [], math.inf
    for formula, error in sorted(dict([*others, answer]).items(), key=lambda item: (count_nodes(item[0]), item[1])):
        if error < min_error or formula == answer[0]:
            entries.append(FrontEntry(formula, count_nodes(formula), to_finite_or_none(error)))
            min_error = min(min_error, error)
    return tuple(entries)
