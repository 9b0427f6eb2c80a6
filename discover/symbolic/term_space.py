"""The grammar applied to some points: its monomials and factors, and the description length of any system."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import sympy as sp

from discover.symbolic import priors
from discover.symbolic.grammar import MAX_DEGREE_BESIDE_FACTOR, Grammar
from discover.symbolic.parsing import split_into_terms
from discover.symbolic.shapes import is_invertible, is_non_negative
from discover.symbolic.standard_shapes import COMMON_SHAPES, SATURATIONS, SHAPES, get_reciprocal_total_shape
from discover.symbolic.system import Stoichiometry, TermSystem
from discover.symbolic.terms import CandidateTerm, Factor, Powers, Term, build_unit_powers, combine_powers
from dynamics.expressions import parse_formula


class TermSpace:
    """The first `state_count` of `symbols` have equations. Terms may use those at the indices in `variables`.

    `points` is shaped (symbols, points), and `sample_count` sets the precision of constants.
    """

    def __init__(
        self,
        grammar: Grammar,
        points: np.ndarray,
        symbols: Sequence[sp.Symbol],
        variables: Sequence[int],
        state_count: int,
        sample_count: float,
    ):
        self.grammar, self.points, self.symbols = grammar, points, symbols
        self.state_count, self.variables, self.unit_powers = state_count, list(variables), (0,) * len(points)
        self.extra_terms = split_into_terms(
            (parse_formula(text, {symbol.name: symbol for symbol in symbols}) for text in grammar.extra), symbols
        )
        self.monomials = np.array(list(self._list_monomials()))
        self.summands = list(self._list_summands())  # the monomials that may stand inside a factor
        self._max_degree = grammar.degree or int(np.abs(self.monomials).sum(axis=1).max())

        self.constant_length = priors.compute_constant_length(sample_count)
        self.slot_length = max(priors.REUSE, math.log(max(state_count - 1, 1)))  # to name an equation
        self.term_length = self.constant_length + self.slot_length + priors.SIGN  # beside the term's form
        self._choice_length = math.log(max(len(self.variables), 1))
        self._is_amount = [is_non_negative(values) for values in points[:state_count]]
        self._monomial_lengths: dict[tuple[Powers, int], float] = {}
        self._factor_lengths: dict[tuple[Factor, int], float] = {}

    def _list_monomials(self) -> Iterator[Powers]:
        """The more variables, the lower the degree, which keeps their number to a few hundred."""
        count, size = len(self.variables), len(self.points)
        max_degree = self.grammar.degree or (5 if count == 1 else 4 if count <= 3 else 3 if count <= 12 else 2)
        divisors = []
        if "rational" in self.grammar.families:
            divisors = [variable for variable in self.variables if is_invertible(self.points[variable])]
        for degree in range(max_degree + 1):
            for chosen in itertools.combinations_with_replacement(self.variables, degree):
                yield (powers := build_unit_powers(size, *chosen))
                if degree > (2 if count <= 8 else 1):
                    continue
                for divisor, exponent in itertools.product(divisors, (-1, -2) if count <= 3 else (-1,)):
                    if not powers[divisor]:
                        yield combine_powers(powers, build_unit_powers(size, divisor), exponent)

    def _list_summands(self) -> Iterator[Powers]:
        max_degree = 3 if len(self.variables) == 1 else 2
        for powers in self.monomials.tolist():
            if sum(map(abs, powers)) <= (1 if min(powers) < 0 else max_degree):
                yield tuple(powers)

    def allows(self, term: Term, inherited_factors: Container[Factor] = ()) -> bool:
        """Return whether the grammar holds `term`, apart from the factors that it takes over from another."""
        if sum(map(abs, term.powers)) > self._max_degree:
            return False
        families = self.grammar.families
        return all(factor in inherited_factors or factor.shape.family in families for factor in term.factors)

    @cached_property
    def factor_products(self) -> list[CandidateTerm]:
        """What may multiply a monomial, on a grid of constants: first 1, then single factors and pairs."""
        pairs = self._list_saturation_pairs() if len(self.variables) <= 8 else ()
        return [CandidateTerm(Term(self.unit_powers), {}), *self.single_factors, *self._list_fixed_pairs(), *pairs]

    @cached_property
    def common_factors(self) -> list[CandidateTerm]:
        return [single for single in self.single_factors if single.term.factors[0].shape in COMMON_SHAPES]

    @cached_property
    def single_factors(self) -> list[CandidateTerm]:
        singles, states = [], self.points[: self.state_count]
        if 2 < self.state_count <= 8 and "rational" in self.grammar.families and all(map(is_non_negative, states)):
            total = states.sum(axis=0)
            if total.std() > 0.02 * total.mean():  # a constant total would only rescale a term
                factor = Factor(get_reciprocal_total_shape(self.state_count), tuple(range(self.state_count)))
                singles.append(CandidateTerm.from_factor(self.unit_powers, factor, ()))
        for shape in (shape for shape in SHAPES if shape.family in self.grammar.families):
            for variables in itertools.combinations(sorted(self.variables), shape.arity):
                factor = Factor(shape, variables)
                for values in shape.list_initial_constants(*factor.select_columns(self.points)):
                    singles.append(CandidateTerm.from_factor(self.unit_powers, factor, values))
        return singles

    def _list_fixed_pairs(self) -> Iterator[CandidateTerm]:
        """Yield products of two factors without constants, such as sin(x) cos(y)."""
        if len(self.variables) > 6:
            return
        factors = [term.factors[0] for term, constants in self.single_factors if not constants]
        for pair in _list_family_pairs(factor for factor in factors if factor.shape.arity == 1):
            yield CandidateTerm(Term(self.unit_powers, pair), {})

    def _list_saturation_pairs(self) -> Iterator[CandidateTerm]:
        """Yield two substrates, or an activator and a repressor. A coarse grid serves, since constants are refined."""
        factors = dict.fromkeys(term.factors[0] for term, _ in self.common_factors)
        for pair in _list_family_pairs(factor for factor in factors if factor.shape in SATURATIONS):
            grids = [np.abs(self.points[factor.variables]).mean() * np.array([[0.4], [1.5]]) for factor in pair]
            for values in itertools.product(*grids):
                yield CandidateTerm(Term(self.unit_powers, pair), dict(zip(pair, values, strict=True)))

    def _compute_choice_length(self, variable: int, slot: int) -> float:
        if variable == slot < self.state_count:
            return min(self._choice_length, priors.SAME_STATE)
        return self._choice_length

    def compute_monomial_length(self, powers: Powers, slot: int) -> float:
        """`slot` is the index of the equation that holds the monomial."""
        if (powers, slot) not in self._monomial_lengths:
            length = 0.0
            for variable, power in enumerate(powers):
                if power:
                    length += self._compute_choice_length(variable, slot) + priors.VARIABLE
                    length += priors.DEGREE * (abs(power) - 1) + (priors.RECIPROCAL if power < 0 else 0.0)
            self._monomial_lengths[powers, slot] = length
        return self._monomial_lengths[powers, slot]

    def compute_factor_length(self, factor: Factor, slot: int) -> float:
        if (factor, slot) not in self._factor_lengths:
            digits = self.constant_length * factor.shape.constant_count
            self._factor_lengths[factor, slot] = self._compute_factor_form_length(factor, slot) + digits
        return self._factor_lengths[factor, slot]

    def _compute_factor_form_length(self, factor: Factor, slot: int) -> float:
        if any(factor[:2] == extra[:2] for term, _ in self.extra_terms for extra in term.factors):
            return priors.REUSE
        if self.state_count > 2 and factor.shape is get_reciprocal_total_shape(self.state_count):
            return priors.FACTOR + priors.TOTAL
        length = priors.FACTOR + factor.shape.length
        if factor.shape.family == "trigonometric" and np.abs(self.points[list(factor.variables)]).max() < 2.0:
            length += priors.SMALL_ANGLE
        return length + sum(self._compute_choice_length(variable, slot) for variable in factor.variables)

    def compute_form_length(self, term: Term, slot: int, reused_factors: Container[Factor] = ()) -> float:
        """Return the length of `term` without its coefficient, if other terms define the `reused_factors`."""
        length = self.compute_monomial_length(term.powers, slot) + _compute_overlap_length(term)
        for factor in term.factors:
            length += 2 * priors.REUSE if factor in reused_factors else self.compute_factor_length(factor, slot)
        return length

    def compute_tie_length(self, term: Term, stoichiometry: Stoichiometry) -> float:
        """Return what a shared flux costs beyond a term in one equation."""
        if len(stoichiometry) == 1:
            return 0.0
        sizes = [abs(ratio) for _, ratio in stoichiometry]
        unequal_count = len(sizes) - sizes.count(min(sizes))
        length = (len(sizes) - 1) * (self.slot_length + priors.SIGN) + priors.UNEQUAL_RATIO * unequal_count
        consumed = (slot for slot, ratio in stoichiometry if ratio < 0 and self._is_amount[slot])
        return length + priors.NEGATIVE_AMOUNT * sum(not term.uses(slot) for slot in consumed)

    def compute_length(self, system: TermSystem) -> float:
        """Return the description length of `system`. A part counts in full once, where it is shortest."""
        length, monomial_lengths = 0.0, dict[Term, list[float]]()
        slots: dict[Term, list[int]] = {}
        for term, stoichiometry in system.fluxes:
            length += self.term_length + self.compute_tie_length(term, stoichiometry)
            flux_slots = [slot for slot, _ in stoichiometry]
            slots.setdefault(term, []).extend(flux_slots)
            shortest = min(self.compute_monomial_length(term.powers, slot) for slot in flux_slots)
            monomial_lengths.setdefault(term, []).append(shortest)
        factor_lengths: dict[Factor, list[float]] = {}
        for term, lengths in monomial_lengths.items():
            first, *repeats = sorted(lengths)
            length += first + _compute_overlap_length(term)
            length += sum(self.slot_length if term.factors else min(repeat, self.slot_length) for repeat in repeats)
            for factor in term.factors:
                shortest = min(self.compute_factor_length(factor, slot) for slot in slots[term])
                factor_lengths.setdefault(factor, []).append(shortest)
        for shape, count in Counter(factor.shape for factor in factor_lengths).items():
            if shape.constant_count > 1:  # like parts follow like laws
                length -= (count - 1) * max(shape.length - 2 * priors.REUSE, 0.0)
        return length + sum(min(lengths) + 2 * priors.REUSE * (len(lengths) - 1) for lengths in factor_lengths.values())

    def compute_approximate_length(self, system: TermSystem) -> float:
        """Return the description length of a law that leaves a pattern in its residuals."""
        flux_count = len(system.fluxes)
        digits = self.term_length * flux_count + self.constant_length * (system.parameter_count - flux_count)
        return digits + priors.APPROXIMATE_FORM_WEIGHT * (self.compute_length(system) - digits)


def is_compatible(monomials: np.ndarray, factors: Iterable[Factor]) -> np.ndarray:
    """Return which rows of `monomials` may multiply `factors`."""
    mask = np.ones(len(monomials), bool)
    for factor in factors:
        powers, (low, high) = monomials[:, list(factor.variables)], factor.shape.power_range
        mask &= ((powers >= low) & (powers <= high)).all(axis=1)
        mask &= np.abs(monomials).sum(axis=1) <= MAX_DEGREE_BESIDE_FACTOR
    return mask


def compute_overlap_lengths(monomials: np.ndarray, factors: Iterable[Factor]) -> np.ndarray:
    """Return `priors.OVERLAP` for each row of `monomials` to which it applies beside `factors`, and otherwise 0."""
    return np.asarray(priors.OVERLAP * monomials[:, _list_fitted_variables(factors)].any(axis=1))


def _compute_overlap_length(term: Term) -> float:
    return priors.OVERLAP if any(term.powers[variable] for variable in _list_fitted_variables(term.factors)) else 0.0


def _list_fitted_variables(factors: Iterable[Factor]) -> list[int]:
    """Return the variable of each factor that has one variable and inner constants."""
    return [factor.variables[0] for factor in factors if factor.shape.constant_count and len(factor.variables) == 1]


def _list_family_pairs(factors: Iterable[Factor]) -> Iterator[tuple[Factor, Factor]]:
    for first, second in itertools.combinations(factors, 2):
        if first.variables != second.variables and first.shape.family == second.shape.family:
            yield first, second
