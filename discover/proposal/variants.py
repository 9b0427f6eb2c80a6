"""The terms that are one edit away from a given term: more special, more general, or of a neighbouring shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from discover.symbolic.composite_shapes import POWER, CompositeShape
from discover.symbolic.composites import Composite
from discover.symbolic.grammar import MAX_FACTOR_COUNT, MAX_SUMMAND_COUNT
from discover.symbolic.shapes import Shape, is_non_negative
from discover.symbolic.standard_shapes import (
    COSINE,
    MAX_HILL_EXPONENT,
    SIGMOID,
    SINE,
    SINUSOID,
    get_hill_arguments,
    get_hill_shape,
)
from discover.symbolic.terms import (
    NEW_TAG,
    CandidateTerm,
    Constants,
    Factor,
    Powers,
    Term,
    build_unit_powers,
    combine_powers,
    evaluate_monomial,
)


def list_specialized_terms(
    factor: Factor, values: np.ndarray, powers: Powers, tag: int = NEW_TAG
) -> Iterator[CandidateTerm]:
    """Yield the monomial `powers` times `factor` with an exponent rounded, or a phase or a summand left out."""

    def replace_shape(shape: Shape, constants: np.ndarray) -> CandidateTerm:
        return CandidateTerm.from_factor(powers, Factor(shape, factor.variables, tag), constants)

    exponent, is_rising = get_hill_arguments(factor.shape) or (1, False)
    if exponent is None and 1 <= (rounded := round(min(values[1], 100))) <= MAX_HILL_EXPONENT:
        yield replace_shape(get_hill_shape(rounded, is_rising), values[:1])
    if factor.shape is SINUSOID and abs(np.sin(2 * values[0])) < 0.7:
        yield replace_shape(SINE if abs(np.sin(values[0])) < 0.7 else COSINE, np.abs(values[1:]))
    elif isinstance(factor.shape, CompositeShape) and (composite := Composite.from_factor(factor, values, len(powers))):
        yield from filter(None, (special.to_candidate(powers, tag) for special in _specialize_composite(composite)))


def _specialize_composite(composite: Composite) -> Iterator[Composite]:
    exponent, inner = composite.exponent, composite.inner
    if isinstance(exponent, float) and abs(exponent) < 6:
        for rounded, tolerance in ((Fraction(round(exponent)), 0.35), (Fraction(round(2 * exponent), 2), 0.15)):
            if abs(rounded - exponent) < tolerance:
                yield replace(composite, exponent=rounded)
    if composite.outer == "tanh" and len(inner) == 1:
        yield Composite("sign", dict.fromkeys(inner, 1.0), fixed=frozenset(inner))
    if len(inner) > 1:
        yield from map(composite.drop_summand, inner)
    # Only quantities of the same degree add up without a constant between them.
    is_angle = composite.outer in ("sin", "cos")
    for _, group in itertools.groupby(sorted(filter(any, inner), key=sum), key=sum):
        monomials = list(group)
        sizes = np.abs([inner[monomial] for monomial in monomials])
        unit = 1.0 if is_angle else sizes.mean()
        can_tie = is_angle or (composite.outer == POWER and len(monomials) > 1)
        if can_tie and not composite.fixed.issuperset(monomials) and np.abs(sizes / unit - 1).max() < 0.2:
            tied = {key: np.sign(value) if key in monomials else value / unit for key, value in inner.items()}
            yield replace(composite, inner=tied, fixed=frozenset(monomials))


def list_reshaped_terms(
    factor: Factor, values: np.ndarray, powers: Powers, tag: int = NEW_TAG
) -> Iterator[CandidateTerm]:
    """Yield a saturation with its exponent one less, one more or free, or a sigmoid mirrored."""
    if factor.shape is SIGMOID:
        yield CandidateTerm.from_factor(powers, factor._replace(tag=tag), values * [-1, 1])
    exponent, is_rising = get_hill_arguments(factor.shape) or (None, False)
    if exponent is None:
        return
    for other in (exponent - 1, exponent + 1, None):
        if other is None or 1 <= other <= MAX_HILL_EXPONENT:
            reshaped = Factor(get_hill_shape(other, is_rising), factor.variables, tag)
            yield CandidateTerm.from_factor(powers, reshaped, values if other else np.r_[values, exponent])
        if other and not is_rising and 1 <= other <= MAX_HILL_EXPONENT:
            # Above the half-saturation, u^m / (K^h + u^h) depends only on m - h, so both change together too.
            unit = build_unit_powers(len(powers), *factor.variables)
            yield CandidateTerm.from_factor(combine_powers(powers, unit, other - exponent), reshaped, values)


def list_variants(
    term: Term, constants: Constants, points: np.ndarray, summands: Sequence[Powers], tag: int
) -> Iterator[CandidateTerm]:
    """Yield neighbours of `term`, with constants that keep them close to it. An inner sum may gain `summands`."""
    variable_count = len(term.powers)

    def attach_factors(candidate: CandidateTerm | None, kept: Sequence[Factor]) -> Iterator[CandidateTerm]:
        if candidate and len(kept) + len(candidate.term.factors) <= max(MAX_FACTOR_COUNT, len(term.factors)):
            product = Term(candidate.term.powers, (*kept, *candidate.term.factors))
            yield CandidateTerm.from_term(product, {**constants, **candidate.constants})

    for unit in (summand for summand in summands if sum(summand) == 1 == max(summand)):
        column, power = points[unit.index(1)], term.powers[unit.index(1)]
        for change in (1, -1) if term.factors else ():
            yield from attach_factors(CandidateTerm(Term(combine_powers(term.powers, unit, change)), {}), term.factors)
        if not is_non_negative(column):
            continue
        if power:
            free_power, other_powers = (
                Composite(POWER, {unit: 1.0}, float(power)),
                combine_powers(term.powers, unit, -power),
            )
            yield from attach_factors(free_power.to_candidate(other_powers, tag), term.factors)
        saturation = Composite(POWER, {unit: 1.0, (0,) * variable_count: 2 * column.max()}, Fraction(-1))
        yield from attach_factors(saturation.to_candidate(term.powers, tag), term.factors)
    for position, factor in enumerate(term.factors):
        others, values = term.factors[:position] + term.factors[position + 1 :], constants.get(factor, np.zeros(0))
        for list_terms in (list_specialized_terms, list_reshaped_terms):
            for candidate in list_terms(factor, values, term.powers, tag):
                yield from attach_factors(candidate, others)
        if composite := Composite.from_factor(factor, values, variable_count):
            for general in (*_generalize_outer(composite), *_generalize_inner(composite, points, summands)):
                yield from attach_factors(general.to_candidate(term.powers, tag), others)


def _generalize_outer(composite: Composite) -> Iterator[Composite]:
    outer, inner = composite.outer, composite.inner
    offset = (0,) * len(next(iter(inner)))
    if outer == POWER and isinstance(composite.exponent, Fraction):
        yield replace(composite, exponent=float(composite.exponent))
    if len(composite.fixed) > (1 if outer == POWER else 0):
        yield replace(composite, fixed=frozenset())
    if outer == POWER and inner.get(offset, 0) > 0:  # its limits for a small exponent and for a large one
        scaled = {monomial: value / inner[offset] for monomial, value in inner.items()}
        yield replace(composite, outer="log", inner=scaled, exponent=Fraction(1), fixed=frozenset([offset]))
        rates = {monomial: float(composite.exponent) * value for monomial, value in scaled.items() if any(monomial)}
        yield Composite("exp", rates, multiplier=composite.multiplier)
    if outer == "log":  # Gauss-Newton cannot take an exponent through zero
        yield from (replace(composite, outer=POWER, exponent=value, fixed=frozenset()) for value in (-0.5, 0.5))
    if outer == "exp":
        negated = {monomial: -value for monomial, value in inner.items()}
        yield replace(composite, outer="logistic", inner={offset: 0.0, **negated})


def _generalize_inner(composite: Composite, points: np.ndarray, summands: Sequence[Powers]) -> Iterator[Composite]:
    """A new summand starts at a fifth of the inner sum: enough to have an effect, and too little to dominate."""
    inner, inner_values = composite.inner, composite.evaluate_inner(points)
    for added in summands:
        if added in inner or (composite.outer == "exp" and not any(added)):
            continue
        column = evaluate_monomial(added, points)
        if composite.outer in (POWER, "log"):
            size = _compute_quantile(np.abs(inner_values) / (np.abs(column) + 1e-300), 0.05) / 5
            coefficients = [size, -size] if 0 < size < 1e100 else []
        else:
            coefficients = [1 / (5 * float(np.abs(column).max()) + 1e-300)]
        if len(inner) < MAX_SUMMAND_COUNT:
            yield from (replace(composite, inner={**inner, added: value}) for value in coefficients)
        if len(inner) == 1 or not any(added):
            continue
        for old, value in inner.items():
            if any(old) and np.abs(np.subtract(old, added)).sum() == 1:
                scale = np.sqrt(np.mean(evaluate_monomial(old, points) ** 2) / np.mean(column**2))
                reduced = composite.drop_summand(old)
                yield replace(reduced, inner={**reduced.inner, added: value * scale})


def _compute_quantile(values: np.ndarray, probability: float) -> float:
    """Return `np.quantile(values, probability)`, without most of its overhead."""
    position = probability * (len(values) - 1)
    ordered = np.sort(values)
    lower, upper = ordered[int(position)], ordered[math.ceil(position)]
    return math.nan if np.isnan(ordered[-1]) else float(lower + (position % 1) * (upper - lower))
