"""A term is a monomial times factors with inner constants. Points are arrays shaped (variables, points).

Nothing is compiled for a candidate: every shape is compiled once, and is evaluated on all points at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from discover.symbolic.shapes import Shape

Powers = tuple[int, ...]
"""A monomial, as the exponent of each variable."""

TermForm = tuple[Powers, tuple[tuple[str, tuple[int, ...]], ...]]

NEW_TAG = -1
"""The tag of a factor that shares its constants with none of a system's."""


class Factor(NamedTuple):
    """Terms that hold the same factor share its constants. `tag` distinguishes factors that do not."""

    shape: Shape
    variables: tuple[int, ...]
    tag: int = 0

    def select_columns(self, points: np.ndarray) -> list[np.ndarray]:
        return [points[variable] for variable in self.variables]


class Term(NamedTuple):
    powers: Powers
    factors: tuple[Factor, ...] = ()

    @property
    def form(self) -> TermForm:
        """The term without its tags, as a sortable key."""
        return self.powers, tuple(sorted([(factor.shape.name, factor.variables) for factor in self.factors]))

    def uses(self, variable: int) -> bool:
        return bool(self.powers[variable]) or any(variable in factor.variables for factor in self.factors)

    def replace_factors(self, replacements: Mapping[Factor, Factor]) -> Term:
        return Term(self.powers, tuple(map(replacements.get, self.factors, self.factors)))


Equation = Mapping[Term, float]
Constants = Mapping[Factor, np.ndarray]


class CandidateTerm(NamedTuple):
    """A term with initial values for its inner constants."""

    term: Term
    constants: Constants

    @staticmethod
    def from_factor(powers: Powers, factor: Factor, values: Sequence[float] | np.ndarray) -> CandidateTerm:
        return CandidateTerm(Term(powers, (factor,)), {factor: np.array(values)} if len(values) else {})

    @staticmethod
    def from_term(term: Term, constants: Constants) -> CandidateTerm:
        """Take from `constants` only those of `term`."""
        return CandidateTerm(term, {factor: constants[factor] for factor in list_fitted_factors([term])})


def list_fitted_factors(terms: Iterable[Term]) -> list[Factor]:
    """Return the distinct factors that have constants, in order of appearance."""
    return list(dict.fromkeys(factor for term in terms for factor in term.factors if factor.shape.constant_count))


def count_terms_with_factors(terms: Iterable[Term]) -> int:
    return sum(bool(term.factors) for term in terms)


def count_constants(terms: Collection[Term]) -> int:
    return len(terms) + sum(factor.shape.constant_count for factor in list_fitted_factors(terms))


def is_quadratic(term: Term) -> bool:
    """Return whether `term` is a monomial of degree two or less."""
    return not term.factors and min(term.powers) >= 0 and sum(term.powers) <= 2


def get_form(terms: Iterable[Term]) -> tuple[TermForm, ...]:
    """Return a key that is equal for equations that differ only in their constants."""
    return tuple(sorted(term.form for term in terms))


def build_unit_powers(variable_count: int, *variables: int) -> Powers:
    """Return the monomial that is the product of `variables`."""
    return tuple(variables.count(index) for index in range(variable_count))


def combine_powers(powers: Powers, other: Powers, exponent: int = 1) -> Powers:
    """Return the monomial `powers` times `other` to the `exponent`. An empty `other` is 1."""
    if not other:
        return powers
    return tuple(first + exponent * second for first, second in zip(powers, other, strict=True))


def evaluate_monomial(powers: Sequence[int], points: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    value = None
    for variable, power in enumerate(powers):
        if power:
            base = points[variable] if power > 0 else 1 / points[variable]
            for _ in range(abs(power)):  # several times faster than ** for a negative base
                value = base if value is None else value * base
    return np.ones(len(points[0])) if value is None else value


class TermEvaluator:
    """Terms and their derivatives at fixed points and constants. Each factor is evaluated once."""

    def __init__(self, points: np.ndarray, constants: Constants):
        self.points, self.constants = points, constants
        self._factor_values: dict[Factor, np.ndarray] = {}
        self._term_values: dict[Term, np.ndarray] = {}

    def _evaluate_product(self, powers: Sequence[int], factors: Iterable[Factor]) -> np.ndarray:
        value = evaluate_monomial(powers, self.points)
        for factor in factors:
            if factor not in self._factor_values:
                columns = factor.select_columns(self.points)
                self._factor_values[factor] = factor.shape.evaluate(columns, self.constants.get(factor, ()))
            value = value * self._factor_values[factor]
        return value

    def _evaluate_cofactor(self, term: Term, position: int) -> np.ndarray:
        return self._evaluate_product(term.powers, term.factors[:position] + term.factors[position + 1 :])

    def evaluate(self, terms: Collection[Term]) -> np.ndarray:
        """Return the values of `terms`, shaped (terms, points)."""
        values = np.empty((len(terms), self.points.shape[1]))
        for index, term in enumerate(terms):
            if term not in self._term_values:
                self._term_values[term] = self._evaluate_product(*term)
            values[index] = self._term_values[term]
        return values

    def differentiate_by_variables(self, term: Term) -> list[tuple[int, np.ndarray]]:
        """Return pairs of a variable and a summand of the derivative by it."""
        derivatives = []
        for variable, power in enumerate(term.powers):
            if power:
                lowered = (*term.powers[:variable], power - 1, *term.powers[variable + 1 :])
                derivatives.append((variable, power * self._evaluate_product(lowered, term.factors)))
        for position, factor in enumerate(term.factors):
            cofactor, columns = self._evaluate_cofactor(term, position), factor.select_columns(self.points)
            inner = factor.shape.differentiate_by_arguments(columns, self.constants.get(factor, ()))
            derivatives += [(variable, cofactor * row) for variable, row in zip(factor.variables, inner, strict=True)]
        return derivatives

    def differentiate_by_constants(self, equation: Equation) -> np.ndarray:
        """Return the derivatives (constants, points) by the constants of `list_fitted_factors(equation)`."""
        offsets, row_count = {}, 0
        for factor in list_fitted_factors(equation):
            offsets[factor] = row_count
            row_count += factor.shape.constant_count
        derivatives = np.zeros((row_count, self.points.shape[1]))
        for term, coefficient in equation.items():
            for position, factor in enumerate(term.factors):
                if factor in offsets:
                    cofactor = coefficient * self._evaluate_cofactor(term, position)
                    columns = factor.select_columns(self.points)
                    inner = factor.shape.differentiate_by_constants(columns, self.constants[factor])
                    for index, row in enumerate(inner, offsets[factor]):
                        derivatives[index] += cofactor * row
        return derivatives

    def differentiate_by_parameters(self, equation: Equation) -> np.ndarray:
        """Return the derivatives by the coefficients, and then by the inner constants."""
        return np.vstack([self.evaluate(equation), self.differentiate_by_constants(equation)])


def build_term_formula(
    term: Term, symbols: Sequence[sp.Symbol], constants: Mapping[Factor, Sequence[sp.Expr]]
) -> sp.Expr:
    parts = [symbol**power for symbol, power in zip(symbols, term.powers, strict=True)]
    for factor in term.factors:
        arguments = [symbols[variable] for variable in factor.variables]
        parts.append(factor.shape.build_formula(arguments, constants.get(factor, ())))
    product = sp.Mul(*parts)
    for sign in product.atoms(sp.sign):
        if {sign, sign.args[0]} <= set(product.args):
            product = product / (sign * sign.args[0]) * sp.Abs(sign.args[0], evaluate=False)
    return product
