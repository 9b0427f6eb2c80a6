"""Candidate terms for one equation as numbered columns, shortest first, evaluated in blocks."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from discover.proposal.batch import evaluate_candidates, split_into_blocks
from discover.proposal.variants import list_reshaped_terms
from discover.settings import MAX_SCORE_GAP, PROPOSAL_COUNT, SHORTLIST_SIZE
from discover.symbolic.system import TermSystem
from discover.symbolic.term_space import TermSpace, compute_overlap_lengths, is_compatible
from discover.symbolic.terms import NEW_TAG, CandidateTerm, Factor, Term, evaluate_monomial, list_fitted_factors


class Catalogue:
    """The `size` shortest products of a monomial and one of `products`, for the equation at index `slot`."""

    def __init__(self, space: TermSpace, slot: int, products: Sequence[CandidateTerm], size: int):
        self.space, self.products = space, products
        monomials = list(map(tuple, space.monomials.tolist()))
        self.monomial_lengths = np.array([space.compute_monomial_length(powers, slot) for powers in monomials])
        factor_sets: dict[tuple[Factor, ...], int] = {}
        set_indices = np.array([factor_sets.setdefault(term.factors, len(factor_sets)) for term, _ in products])
        lengths = np.full((len(factor_sets), len(monomials)), np.inf)
        for row, factors in zip(lengths, factor_sets, strict=True):
            mask = is_compatible(space.monomials, factors)
            row[mask] = (self.monomial_lengths + compute_overlap_lengths(space.monomials, factors))[mask]
            row += space.term_length + sum(space.compute_factor_length(factor, slot) for factor in factors)
        lengths = lengths[set_indices].ravel()
        constant_counts = np.array([sum(map(len, constants.values())) for _, constants in products])
        # A constant counts one nat here, or a long table would exclude every factor that has one.
        priorities = lengths - (space.constant_length - 1.0) * np.repeat(constant_counts, len(monomials))
        selected = np.argsort(priorities, kind="stable")[: min(size, np.isfinite(lengths).sum())]
        selected = selected[np.argsort(lengths[selected], kind="stable")]
        self.product_indices, self.monomial_indices = np.divmod(selected, len(monomials))
        self.lengths, self.constant_counts = lengths[selected], constant_counts[self.product_indices]
        # Columns of one group differ only in the values of their inner constants.
        self.groups = set_indices[self.product_indices] * len(monomials) + self.monomial_indices
        powers = space.monomials[self.monomial_indices]
        is_polynomial = (self.product_indices == 0) & (powers.min(axis=1) >= 0)
        self.degrees = np.where(is_polynomial, powers.sum(axis=1), np.inf)
        self._monomials, self._candidates = monomials, dict[int, CandidateTerm]()
        self._index_by_monomial = {powers: index for index, powers in enumerate(monomials)}
        self._index_by_factors = {
            frozenset(factor[:2] for factor in factors): index for factors, index in factor_sets.items()
        }

    def __len__(self) -> int:
        return len(self.lengths)

    def get_group(self, term: Term, is_tied: bool) -> int:
        """A term outside the catalogue, or one whose constants other equations share, has a negative group."""
        set_index = self._index_by_factors.get(frozenset(factor[:2] for factor in term.factors))
        if is_tied or set_index is None or term.powers not in self._index_by_monomial:
            tags = [factor.tag for factor in term.factors if is_tied]
            return -1 - zlib.crc32(repr((term.form, tags)).encode())
        return set_index * len(self._monomials) + self._index_by_monomial[term.powers]

    def get_candidate(self, column: int) -> CandidateTerm:
        if column not in self._candidates:
            product, powers = (
                self.products[self.product_indices[column]],
                self._monomials[self.monomial_indices[column]],
            )
            self._candidates[column] = CandidateTerm(Term(powers, product.term.factors), product.constants)
        return self._candidates[column]


class ValueTables:
    """The monomials and factor products of a term space at some points, which all equations share."""

    def __init__(self, space: TermSpace, points: np.ndarray):
        self.space, self.points = space, points
        self._monomials = np.array([evaluate_monomial(powers, points) for powers in space.monomials.tolist()])
        self._products = np.ones((1, points.shape[1]))  # the first product is 1

    def evaluate_columns(self, catalogue: Catalogue, columns: np.ndarray | slice) -> np.ndarray:
        """Return the values (columns, points) of some of the catalogue's terms."""
        if len(self._products) < len(catalogue.products):
            self._products = evaluate_candidates(self.points, catalogue.products)
        values: np.ndarray = self._products[catalogue.product_indices[columns]]
        values *= self._monomials[catalogue.monomial_indices[columns]]
        return values


class Library:
    """The catalogue's columns, then the terms of `system`, then `extra_terms`, and then any that are added."""

    def __init__(
        self,
        tables: ValueTables,
        catalogue: Catalogue,
        system: TermSystem,
        slot: int,
        extra_terms: Sequence[CandidateTerm] = (),
    ):
        self.tables, self.space, self.catalogue, self.slot = tables, tables.space, catalogue, slot
        self.lengths, self.constant_counts, self.groups = catalogue.lengths, catalogue.constant_counts, catalogue.groups
        self._added: list[CandidateTerm] = []
        self._term_lengths: dict[Term, float] = {}
        equations = system.equations
        self._other_terms = {term for index, equation in enumerate(equations) if index != slot for term in equation}
        self._other_factors = {factor for term in self._other_terms for factor in term.factors}
        terms = dict.fromkeys([*equations[slot], *system.terms])
        if len(catalogue) > 1:  # the system's factors, beside other monomials
            terms |= dict.fromkeys(self._list_recombined_terms(list(terms)))
        self._inherited = range(len(catalogue), len(catalogue) + len(terms))
        # The columns that skip screening.
        self.preselected = self.add(
            [*(CandidateTerm.from_term(term, system.constants) for term in terms), *extra_terms]
        )
        self.present = tuple(self.preselected[: len(equations[slot])])
        self.shared = [
            column
            for column, term in zip(self._inherited, terms, strict=True)
            if term.factors and term in self._other_terms
        ]

    def _list_recombined_terms(self, terms: Sequence[Term]) -> Iterator[Term]:
        monomials = self.space.monomials
        novel_terms = (
            term for term in terms if list_fitted_factors([term]) or self.catalogue.get_group(term, False) < 0
        )
        for factors in dict.fromkeys(term.factors for term in novel_terms if term.factors):
            indices = np.flatnonzero(is_compatible(monomials, factors))
            shortest = indices[np.argsort(self.catalogue.monomial_lengths[indices], kind="stable")[:PROPOSAL_COUNT]]
            yield from (Term(tuple(powers), factors) for powers in monomials[shortest].tolist())

    def add_related_terms(self) -> None:
        """Add the system's factors with other shapes or variables, and the equation's terms times one more factor."""
        present = [self.get_candidate(column) for column in self.present]
        analogues = list(self._list_analogues())
        reshaped = [
            variant
            for term, constants in (*present, *analogues)
            if len(term.factors) == 1 and constants
            for variant in list_reshaped_terms(term.factors[0], constants[term.factors[0]], term.powers)
            if is_compatible(np.array([variant.term.powers]), variant.term.factors)[0]
        ]
        self.preselected += self.add([*analogues, *reshaped])
        self.add(list(itertools.islice(self._list_products(present), SHORTLIST_SIZE)))

    def _list_analogues(self) -> Iterator[CandidateTerm]:
        """Yield another equation's lone factor of one variable, for each other variable."""
        for term, constants in map(self.get_candidate, self.shared):
            if constants and not any(term.powers) and [factor.shape.arity for factor in term.factors] == [1]:
                (factor,) = term.factors
                for variable in self.space.variables:
                    if (variable,) != factor.variables:
                        analogue = Factor(factor.shape, (variable,), NEW_TAG)
                        yield CandidateTerm.from_factor(term.powers, analogue, constants[factor])

    def _list_products(self, candidates: Sequence[CandidateTerm]) -> Iterator[CandidateTerm]:
        """Yield each term of one factor times a common factor, which replaces any power of its variable."""
        for term, constants in (candidate for candidate in candidates if len(candidate.term.factors) == 1):
            for common in self.space.common_factors:
                factor = common.term.factors[0]._replace(tag=NEW_TAG)
                if factor[:2] != term.factors[0][:2]:
                    powers = tuple(0 if index in factor.variables else power for index, power in enumerate(term.powers))
                    new_constants = dict(zip([factor], common.constants.values(), strict=False))
                    yield CandidateTerm(Term(powers, (*term.factors, factor)), {**constants, **new_constants})

    def __len__(self) -> int:
        return len(self.lengths)

    def add(self, candidates: Sequence[CandidateTerm]) -> list[int]:
        """Append `candidates`, and return their columns."""
        columns = list(range(len(self), len(self) + len(candidates)))
        self._added += candidates
        lengths, constant_counts, groups = [], [], []
        for column, (term, constants) in zip(columns, candidates, strict=True):
            reused = self._list_reused_factors(term, self.is_inherited(column))
            lengths.append(self._compute_length(term, reused))
            constant_counts.append(sum(len(values) for factor, values in constants.items() if factor not in reused))
            groups.append(self.catalogue.get_group(term, any(factor.shape.constant_count for factor in reused)))
        self.lengths = np.concatenate([self.lengths, lengths])
        self.constant_counts = np.concatenate([self.constant_counts, np.array(constant_counts, int)])
        self.groups = np.concatenate([self.groups, np.array(groups, int)])
        return columns

    def _list_reused_factors(self, term: Term, is_inherited: bool) -> list[Factor]:
        known = (factor for factor in term.factors if factor in self._other_factors)
        return [factor for factor in known if is_inherited or not factor.shape.constant_count]

    def _compute_length(self, term: Term, reused_factors: Sequence[Factor]) -> float:
        length = self.space.compute_form_length(term, self.slot, reused_factors)
        if len(reused_factors) == len(term.factors) and term in self._other_terms:
            length = min(length, self.space.slot_length)
        return length + self.space.term_length

    def compute_length(self, term: Term) -> float:
        """Return what `term` adds to the system's description length, with its tags taken as the system's."""
        if term not in self._term_lengths:
            self._term_lengths[term] = self._compute_length(term, self._list_reused_factors(term, True))
        return self._term_lengths[term]

    def get_candidate(self, column: int) -> CandidateTerm:
        if column < len(self.catalogue):
            return self.catalogue.get_candidate(column)
        return self._added[column - len(self.catalogue)]

    def is_inherited(self, column: int) -> bool:
        """Return whether the column's factors are the system's, with their tags."""
        return column in self._inherited

    def evaluate(self, columns: np.ndarray) -> np.ndarray:
        """Return the values, shaped (columns, points)."""
        values, is_added = np.empty((len(columns), self.tables.points.shape[1])), columns >= len(self.catalogue)
        values[~is_added] = self.tables.evaluate_columns(self.catalogue, columns[~is_added])
        added = [self.get_candidate(column) for column in columns[is_added].tolist()]
        values[is_added] = evaluate_candidates(self.tables.points, added)
        return values

    def evaluate_blocks(self) -> Iterator[np.ndarray]:
        """Yield the values of all columns, in consecutive blocks."""
        points = self.tables.points
        for block in split_into_blocks(len(self.catalogue), points.shape[1]):
            yield self.tables.evaluate_columns(self.catalogue, block)
        for block in split_into_blocks(len(self._added), points.shape[1]):
            yield evaluate_candidates(points, self._added[block])

    def list_polynomial_columns(self, max_degree: int) -> list[int]:
        return list(np.flatnonzero(self.catalogue.degrees <= max_degree).tolist())

    def compute_variable_penalties(self) -> np.ndarray:
        """Return the nats by which each variable delays a term's trial: none if the present equation has it."""
        terms = [self.get_candidate(column).term for column in self.present]
        is_absent = [not any(term.uses(variable) for term in terms) for variable in range(len(self.tables.points))]
        return np.array(is_absent) * (MAX_SCORE_GAP / 2 if terms else 0.0)
