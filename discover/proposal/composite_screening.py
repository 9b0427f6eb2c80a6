"""Screen every outer function of a short sum of monomials."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from discover.proposal.batch import evaluate_grid, split_into_blocks
from discover.proposal.library import Library
from discover.proposal.projection import compute_trust_radii
from discover.proposal.refinement import RefinementGroup, compute_bases, refine_groups, remove_scaling_tangents
from discover.proposal.regression import Regression
from discover.proposal.screening import Shortlist, list_base_sets
from discover.settings import (
    COMPOSITE_COUNT,
    MAX_COMPOSITE_VARIABLES,
    MAX_SCORE_GAP,
    POINT_COUNT_RANGE,
    PROPOSAL_COUNT,
    SURVIVOR_COUNTS,
)
from discover.symbolic.composite_shapes import POWER
from discover.symbolic.composites import Composite
from discover.symbolic.shapes import ConstantGrid
from discover.symbolic.term_space import TermSpace, is_compatible
from discover.symbolic.terms import CandidateTerm, Factor, Powers, Term, evaluate_monomial


class _FactorGrid(NamedTuple):
    """A factor with its `grid` of constants, the `monomials` that may multiply it, and the `lengths` of those terms."""

    factor: Factor
    grid: ConstantGrid
    monomials: list[Powers]
    lengths: np.ndarray

    def build_candidate(self, index: int) -> CandidateTerm:
        """Return the term at `index` in the product of `grid` and `monomials`."""
        grid_index, monomial_index = divmod(index, len(self.monomials))
        return CandidateTerm.from_factor(self.monomials[monomial_index], self.factor, self.grid[grid_index])


def screen_composites(shortlist: Shortlist, library: Library, regression: Regression, is_nonlinear: bool) -> Shortlist:
    """Return `shortlist` with the best short composites beside each probable rest of the equation, refined."""
    base_sets = list(dict.fromkeys([(), *list_base_sets(library)]))
    bases = compute_bases(regression, [list(map(library.get_candidate, columns)) for columns in base_sets])
    # The work stays bounded if the points could not be reduced.
    term_count = int(
        COMPOSITE_COUNT * (4 if is_nonlinear else 1) * min(POINT_COUNT_RANGE[1] / regression.points.shape[1], 1.0)
    )
    grids = list(_list_factor_grids(library, term_count, _estimate_max_length(library, regression)))
    if not grids:
        return shortlist
    lengths = [np.tile(grid.lengths, len(grid.grid)) for grid in grids]
    offsets = np.cumsum([0, *map(len, lengths)]).tolist()
    groups = []
    for basis, scores in zip(bases, _predict_costs(regression, bases, grids) + np.concatenate(lengths), strict=True):
        best: dict[Term, CandidateTerm] = {}
        for index in np.argsort(scores, kind="stable").tolist():
            grid_index = bisect_right(offsets, index) - 1
            candidate = grids[grid_index].build_candidate(index - offsets[grid_index])
            best.setdefault(candidate.term, candidate)
            if len(best) == SURVIVOR_COUNTS[0] // 2:
                break
        groups.append(RefinementGroup(list(best.values()), basis))
    columns, seeds = [], []
    refined = refine_groups(regression, groups, library.compute_length, SURVIVOR_COUNTS[1:])
    for base_set, candidates in zip(base_sets, refined, strict=True):
        added = library.add(candidates[: SURVIVOR_COUNTS[2]])
        columns += added
        seeds += [(*base_set, column) for column in added[:3]]
    return Shortlist(np.r_[shortlist.columns, np.array(columns, int)], [*shortlist.seeds, *seeds])


def _estimate_max_length(library: Library, regression: Regression) -> float:
    """Return the longest term that could replace the present equation, judged by what a polynomial would gain."""
    present = list(map(library.get_candidate, library.present))
    flexible = [*present, *map(library.get_candidate, library.list_polynomial_columns(3)[:PROPOSAL_COUNT])]
    costs, count = [], regression.sample_count
    for basis in compute_bases(regression, [present, flexible]):
        residuals = regression.target - basis @ (regression.target @ basis)
        costs.append(float(regression.compute_cost(residuals @ residuals * count / max(count - basis.shape[1], 1))))
    # A shared term counts in full, since it can be replaced in all its equations.
    length = sum(
        library.space.compute_form_length(term, library.slot) + library.space.term_length for term, _ in present
    )
    return length + 2 * max(costs[0] - costs[1], 0.0) + MAX_SCORE_GAP / 2


def _list_short_composites(space: TermSpace, excluded: tuple[int, ...]) -> Iterator[Composite]:
    offset = space.unit_powers
    summands = [powers for powers in space.summands if not any(powers[variable] for variable in excluded)]
    exponent = 1.0 if "power" in space.grammar.families else Fraction(-1)
    for pair in itertools.combinations(summands, 2):
        for signs in ((1.0, 1.0), (1.0, -1.0), (-1.0, 1.0)):
            yield Composite(POWER, dict(zip(pair, signs, strict=True)), exponent)
    for pair in itertools.combinations((powers for powers in summands if min(powers) == 0 and sum(powers) == 1), 2):
        yield from (Composite(POWER, dict.fromkeys([offset, *pair], 1.0), Fraction(power)) for power in (-1, -2))
    for powers in filter(any, summands):
        yield from (Composite("log", {offset: 1.0, powers: sign}, fixed=frozenset([offset])) for sign in (1.0, -1.0))
        if sum(map(abs, powers)) > 1:  # the catalogue has those of one variable
            yield Composite(POWER, {powers: 1.0}, exponent)
            yield from (Composite(outer, {powers: 1.0}) for outer in ("exp", "tanh", "sin"))
            yield Composite("logistic", {offset: 1.0, powers: 1.0})


@lru_cache(maxsize=2)
def _list_short_factors(space: TermSpace, excluded: tuple[int, ...]) -> list[Term]:
    composites = _list_short_composites(space, excluded)
    candidates = filter(None, (composite.to_candidate(space.unit_powers) for composite in composites))
    return [term for term, _ in candidates if term.factors and not any(term.powers) and space.allows(term)]


def _list_factor_grids(library: Library, term_count: int, max_length: float) -> Iterator[_FactorGrid]:
    """Yield about `term_count` terms that are short, and mostly in variables that the equation already has."""
    space, penalties = library.space, library.compute_variable_penalties()
    excluded: tuple[int, ...] = ()
    if len(space.variables) > MAX_COMPOSITE_VARIABLES:
        excluded = tuple(sorted(space.variables, key=penalties.__getitem__)[MAX_COMPOSITE_VARIABLES // 2 :])
    terms = _list_short_factors(space, excluded)
    if not terms:
        return
    is_simple = (np.abs(space.monomials).sum(axis=1) <= 2) & ~space.monomials[:, excluded].any(axis=1)
    monomials, monomial_lengths = space.monomials[is_simple], library.catalogue.monomial_lengths[is_simple]
    # These depend on a factor only through its variables and its range of powers, which many factors share.
    rows: dict[object, tuple[np.ndarray, np.ndarray]] = {}
    lengths, priorities = np.empty((2, len(terms), len(monomials)))
    for index, term in enumerate(terms):
        (factor,) = term.factors
        if (key := (factor.variables, factor.shape.power_range)) not in rows:
            is_used = monomials != 0
            is_used[:, list(factor.variables)] = True
            rows[key] = np.where(is_compatible(monomials, [factor]), monomial_lengths, np.inf), is_used @ penalties
        lengths[index] = library.compute_length(term) + rows[key][0]
        priorities[index] = rows[key][1]
    priorities += np.where(lengths < max_length, lengths, np.inf)
    # A factor has about six points in its grid, and half of the factors are defined on the data.
    rank = min(term_count // 3, priorities.size - 1)
    limit = min(np.partition(priorities, rank, axis=None)[rank], 1e100)
    for index in np.flatnonzero(priorities.min(axis=1) <= limit).tolist():
        (factor,), is_selected = terms[index].factors, priorities[index] <= limit
        if grid := factor.shape.list_initial_constants(*factor.select_columns(library.tables.points)):
            yield _FactorGrid(
                factor, grid, list(map(tuple, monomials[is_selected].tolist())), lengths[index, is_selected]
            )


def _predict_costs(regression: Regression, bases: Sequence[np.ndarray], grids: Sequence[_FactorGrid]) -> np.ndarray:
    """Return the cost (bases, terms) after one Gauss-Newton step in a trust region, so that a coarse grid serves."""
    points, target = regression.points, regression.target
    frame, triangle = np.linalg.qr(np.column_stack([*bases, target]))
    values = {powers: evaluate_monomial(powers, points) for powers in {p for grid in grids for p in grid.monomials}}
    # Each term has its values, and up to two tangents in units of their trust radii.
    term_count = sum(len(grid.grid) * len(grid.monomials) for grid in grids)
    grams, projections = np.zeros((term_count, 3, 3)), np.zeros((term_count, 3, frame.shape[1]))
    end = 0
    for factor, grid, monomials, _ in grids:
        multipliers, row_count = np.array([values[powers] for powers in monomials]), 1 + factor.shape.constant_count
        for block in split_into_blocks(len(grid), row_count * multipliers.size):
            rows = evaluate_grid(factor, points, grid[block])
            rows /= np.abs(rows[:, :1]).max(axis=2, keepdims=True)
            rows[:, 1:] *= compute_trust_radii(np.array(grid[block]), factor.shape.is_log_scaled)[..., None]
            remove_scaling_tangents(rows)
            whitened = regression.whiten((rows[:, None] * multipliers[:, None]).reshape(-1, points.shape[1])).T
            columns = whitened.reshape(-1, row_count, len(target))
            start, end = end, end + len(columns)
            grams[start:end, :row_count, :row_count] = columns @ columns.mT
            projections[start:end, :row_count] = (whitened @ frame).reshape(len(columns), row_count, -1)
    is_usable = np.isfinite(grams.sum(axis=(1, 2))) & (grams[:, 0, 0] > 0)
    grams[~is_usable], projections[~is_usable] = np.eye(3), 0.0
    grams += 1e-11 * np.trace(grams, axis1=1, axis2=2)[:, None, None] * np.eye(3)
    costs, end, flat_projections = [], 0, projections.reshape(3 * term_count, -1)
    for basis in bases:
        span, end = triangle[:, end : end + basis.shape[1]], end + basis.shape[1]
        residuals = triangle[:, -1] - span @ (triangle[:, -1] @ span)
        in_basis = (flat_projections @ span).reshape(term_count, 3, -1)
        reduced_grams, moments = grams - in_basis @ in_basis.mT, (flat_projections @ residuals).reshape(-1, 3)
        solutions = np.linalg.solve(reduced_grams, moments[..., None])[..., 0]
        linear_gains, full_gains = moments[:, 0] ** 2 / reduced_grams[:, 0, 0], np.vecdot(solutions, moments)
        fractions = 1 / np.fmax(np.abs(solutions[:, 1:] / solutions[:, :1]).max(axis=1) / 2, 1.0)
        squares = residuals @ residuals - linear_gains - fractions * (2 - fractions) * (full_gains - linear_gains)
        costs.append(regression.compute_cost(np.maximum(squares, 1e-12 * target @ target)))
    return np.array(costs)
