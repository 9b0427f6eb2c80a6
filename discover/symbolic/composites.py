"""A factor decomposed into its outer function and its inner sum, so that either can be changed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from discover.symbolic.composite_shapes import OUTER_FUNCTIONS, POWER, CompositeShape, Summand, get_composite_shape
from discover.symbolic.standard_shapes import MAX_HILL_EXPONENT, SIGMOID, get_hill_arguments, get_hill_shape
from discover.symbolic.terms import NEW_TAG, CandidateTerm, Factor, Powers, Term, combine_powers, evaluate_monomial


@dataclass(frozen=True)
class Composite:
    """`outer` of the `inner` sum, times the monomial `multiplier`. All powers run over all variables.

    The coefficients of the `fixed` monomials are 1 or -1, and are not fitted. An exponent is fitted if it is a float.
    """

    outer: str
    inner: Mapping[Powers, float]
    exponent: Fraction | float = Fraction(1)
    fixed: frozenset[Powers] = frozenset()
    multiplier: Powers = ()

    @staticmethod
    def from_factor(factor: Factor, values: Iterable[float], variable_count: int) -> Composite | None:
        """Return None if the factor is no function of a sum of monomials."""
        shape, constants = factor.shape, np.array(list(values), float)

        def expand_powers(*powers: int) -> Powers:
            by_variable = dict(zip(factor.variables, powers, strict=False))
            return tuple(by_variable.get(variable, 0) for variable in range(variable_count))

        if isinstance(shape, CompositeShape):
            monomials = [expand_powers(*summand.powers) for summand in shape.summands]
            inner = dict(zip(monomials, shape.get_coefficients(constants).tolist(), strict=True))
            fixed = frozenset(expand_powers(*summand.powers) for summand in shape.summands if not summand.is_fitted)
            exponent = float(constants[-1]) if shape.has_free_exponent else shape.exponent or Fraction(1)
            return Composite(shape.outer, inner, exponent, fixed)
        if shape is SIGMOID:
            rate, centre = constants
            return Composite("logistic", {expand_powers(1): rate, expand_powers(): -rate * centre})
        degree, is_rising = get_hill_arguments(shape) or (None, False)
        if degree is None:
            return None
        inner = {expand_powers(degree): 1.0, expand_powers(): constants[0] ** degree}
        return Composite(POWER, inner, Fraction(-1), multiplier=expand_powers(degree if is_rising else 0))

    def evaluate_inner(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(sum(value * evaluate_monomial(powers, points) for powers, value in self.inner.items()))

    def drop_summand(self, dropped: Powers) -> Composite:
        inner = {powers: value for powers, value in self.inner.items() if powers != dropped}
        return replace(self, inner=inner, fixed=self.fixed - {dropped})

    def to_candidate(self, powers: Powers, tag: int = NEW_TAG) -> CandidateTerm | None:
        """Return it times the monomial `powers` in canonical form, up to a constant. None if it is no single term."""
        powers = combine_powers(powers, self.multiplier)
        monomials = [summand for summand in self.inner if any(summand)]
        if not monomials or self.exponent == 0:
            return CandidateTerm(Term(powers), {})
        if self.outer in (POWER, "log") and max(self.inner.values()) <= 0:
            return None
        if self.outer == POWER and isinstance(self.exponent, Fraction) and self.exponent.denominator == 1:
            if len(self.inner) == 1:
                return CandidateTerm(Term(combine_powers(powers, monomials[0], int(self.exponent))), {})
            if self.exponent == 1:
                return None
        variables = tuple(index for index, column in enumerate(zip(*monomials, strict=True)) if any(column))
        if len(self.inner) == 2 and len(monomials) == len(variables) == 1:
            degree, coefficient = monomials[0][variables[0]], self.inner[monomials[0]]
            offset = self.inner[(0,) * len(powers)] / coefficient
            if self.outer == "logistic" and degree == 1:
                return CandidateTerm.from_factor(powers, Factor(SIGMOID, variables, tag), [coefficient, -offset])
            is_reciprocal = self.outer == POWER and isinstance(self.exponent, Fraction) and self.exponent == -1
            if is_reciprocal and offset > 0 and 0 < degree <= MAX_HILL_EXPONENT:
                is_rising = powers[variables[0]] >= degree
                factor = Factor(get_hill_shape(degree, is_rising), variables, tag)
                remaining_powers = combine_powers(powers, monomials[0], -is_rising)
                return CandidateTerm.from_factor(remaining_powers, factor, [offset ** (1 / degree)])
        return self._build_candidate(powers, variables, tag)

    def _build_candidate(self, powers: Powers, variables: tuple[int, ...], tag: int) -> CandidateTerm:
        inner, fixed = dict(sorted(self.inner.items(), key=lambda item: (any(item[0]), item[0]))), self.fixed
        if self.outer == POWER and len(fixed) < 2:
            positive = [monomial for monomial, value in inner.items() if value > 0]
            # As textbooks write them: 1 + a x + b y, but x + a.
            unit = positive[0] if len(inner) > 2 and not any(positive[0]) else positive[-1]
            inner, fixed = {monomial: value / inner[unit] for monomial, value in inner.items()}, frozenset([unit])
        has_fixed_signs = self.outer == POWER or not OUTER_FUNCTIONS[self.outer].rates
        summands, values = [], []
        for monomial, value in inner.items():
            sign = -1 if value < 0 and (has_fixed_signs or monomial in fixed) else 1
            summands.append(Summand(tuple(monomial[variable] for variable in variables), sign, monomial not in fixed))
            if monomial not in fixed:
                values.append(value * sign)
        if self.outer != POWER:
            shape = get_composite_shape(self.outer, tuple(summands))
        elif isinstance(self.exponent, Fraction):
            shape = get_composite_shape(POWER, tuple(summands), self.exponent)
        else:
            shape = get_composite_shape(POWER, tuple(summands))
            values.append(self.exponent)
        return CandidateTerm.from_factor(powers, Factor(shape, variables, tag if values else 0), values)
