"""The terms that an equation in space may have, and the selection of a subset of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy as sp

from discover.proposal.subsets import Regressors, SubsetSearch
from discover.symbolic import priors
from dynamics.models.forms import DX

MAX_FIELD_TERM_COUNT = 6  # in an equation


@dataclass(frozen=True)
class FieldTerm:
    """A term of the equation of `state`. If it has a weak form, it is the `order`-th derivative of `inner`."""

    state: str
    formula: sp.Expr
    length: float  # its description length
    inner: sp.Expr | None = None
    order: int = 0


Coefficients = Mapping[FieldTerm, float]


def list_field_terms(states: Sequence[str], degree: int | None, extra: Sequence[sp.Expr]) -> list[FieldTerm]:
    """Return reactions, fluxes, diffusion that may grow with a state or follow another, dispersion, and `extra`."""
    symbols, degree = list(map(sp.Symbol, states)), degree or 3
    monomials = [
        (sp.Mul(*factors), size)
        for size in range(degree + 1)
        for factors in itertools.combinations_with_replacement(symbols, size)
    ]
    terms = []
    for state, u in zip(states, symbols, strict=True):
        # Each entry is the formula, its size, and `inner` and `order`.
        entries = [(monomial, size, monomial, 0) for monomial, size in monomials]
        entries += [(u ** (size - 1) * DX(u), size + 1, u**size / size, 1) for size in range(1, degree + 1)]
        entries += [(DX(DX(u)), 1, u, 2), (DX(DX(DX(u))), 3, u, 3), (-DX(DX(DX(DX(u)))), 3, -u, 4)]  # signed to damp
        if degree > 1:
            entries += [(DX(u * DX(u)), 3, u**2 / 2, 2), (DX(u) ** 2, 4, None, 0)]
        for v in (symbol for symbol in symbols if symbol != u):
            entries += [(DX(v), 2, v, 1), (DX(DX(v)), 3, v, 2)]
            if degree > 1:
                entries += [(DX(u * v), 3, u * v, 1), (v * DX(v), 4, v**2 / 2, 1), (DX(u * DX(v)), 4, None, 0)]
        for formula in extra:
            if formula not in [entry[0] for entry in entries]:
                has_weak_form = not formula.has(DX) and formula.free_symbols <= set(symbols)
                entries.append((formula, 1, formula if has_weak_form else None, 0))
        terms += [
            FieldTerm(state, formula, math.log(len(entries)) + priors.VARIABLE * size, inner, order)
            for formula, size, inner, order in entries
        ]
    return terms


def build_equation(coefficients: Mapping[FieldTerm, sp.Expr | float], state: str) -> sp.Expr:
    return sp.Add(*(value * term.formula for term, value in coefficients.items() if term.state == state))


def rank_subsets(
    columns: np.ndarray, target: np.ndarray, lengths: np.ndarray, effective_sample_size: float, max_size: int
) -> list[tuple[float, dict[int, float]]]:
    """Return scores with coefficients by column, best first."""
    norms = np.linalg.norm(columns, axis=0) + 1e-300
    triangle = np.asarray(np.linalg.qr(np.c_[columns / norms, target], "r"))
    reduced, reduced_target = triangle[:, :-1], triangle[:, -1]

    def compute_cost(sum_of_squares: np.ndarray) -> np.ndarray:
        return np.asarray(effective_sample_size / 2 * np.log(sum_of_squares + 1e-300))

    search, scored = SubsetSearch(Regressors.from_columns(reduced, lengths), reduced_target, compute_cost), []
    for subset in map(sorted, search.run([], max_size)):
        weights = np.linalg.lstsq(reduced[:, subset], reduced_target)[0]
        score = compute_cost(np.sum((reduced[:, subset] @ weights - reduced_target) ** 2)) + lengths[subset].sum()
        scored.append((float(score), dict(zip(subset, (weights / norms[subset]).tolist(), strict=True))))
    return sorted(scored, key=lambda item: item[0])
