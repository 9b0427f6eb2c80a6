"""Reduce a library to a shortlist, and move the inner constants of its most promising terms off their grids."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from discover.proposal.library import Library
from discover.proposal.refinement import RefinementGroup, linearize_candidates, refine_groups
from discover.proposal.regression import Regression
from discover.proposal.subsets import Subset
from discover.settings import PROPOSAL_COUNT, SHORTLIST_SIZE, SURVIVOR_COUNTS


@dataclass(frozen=True)
class Shortlist:
    """Columns of a library, and subsets of them from which the subset search should start."""

    columns: np.ndarray
    seeds: list[Subset]


def screen_library(library: Library, regression: Regression) -> Shortlist:
    """Return the shortest terms, and those that best complete a probable part of the equation.

    The refined terms are added to `library`.
    """
    column_count, base_sets = len(library), list_base_sets(library)
    subsets = list(dict.fromkeys([*base_sets, *_list_partial_equations(library)]))
    frame, triangle, indices_by_column = _factorize_columns(library, regression, sorted(set().union(*subsets)))
    projections = np.hstack([_project_onto_frame(regression, values, frame) for values in library.evaluate_blocks()])
    ranks, groups = np.full(column_count, np.inf), {}
    for subset in subsets:
        basis = np.linalg.qr(triangle[:, [index for column in subset for index in indices_by_column[column]]])[0]
        residuals = triangle[:, -1] - basis @ (triangle[:, -1] @ basis)
        in_basis = basis.T @ projections
        gains = (residuals @ projections) ** 2 / np.maximum(1 - np.einsum("bc,bc->c", in_basis, in_basis), 1e-11)
        scores = regression.compute_cost(residuals @ residuals - gains) + library.lengths[:column_count]
        best = _select_best_of_groups(scores, library.groups)
        ranks[best] = np.minimum(ranks[best], np.arange(len(best)))
        if subset in base_sets:
            nonlinear = best[library.constant_counts[best] > 0][: SURVIVOR_COUNTS[0]]
            groups[subset] = RefinementGroup(list(map(library.get_candidate, nonlinear.tolist())), frame @ basis)
    added, seeds = [], []
    refined = refine_groups(regression, list(groups.values()), library.compute_length, SURVIVOR_COUNTS[1:])
    for subset, candidates in zip(groups, refined, strict=True):
        columns = library.add(candidates)
        added += columns
        seeds += [(*subset, column) for column in columns[:2]]
    share = SHORTLIST_SIZE // 3  # at least this many are chosen by length, and as many by score
    ranks[: min(share, len(library.catalogue))] = -1
    ranks[[*library.preselected, *library.list_polynomial_columns(3)[: share // 2]]] = -1
    kept = np.argsort(ranks, kind="stable")[: max(SHORTLIST_SIZE, np.sum(ranks < 0) + share)]
    return Shortlist(np.r_[np.sort(kept), np.array(added, int)], seeds)


def list_base_sets(library: Library) -> list[Subset]:
    """Return sets of columns that probably hold all of the true equation but one term with a factor."""
    present = library.present
    with_factors = [column for column in present if library.get_candidate(column).term.factors]
    monomials = tuple(column for column in present if column not in with_factors)
    polynomials = [tuple(library.list_polynomial_columns(degree)) for degree in (0, 1, 2)]
    polynomials = [columns for columns in polynomials if len(columns) <= PROPOSAL_COUNT + 10]
    remainders = [tuple(column for column in present if column != dropped) for dropped in with_factors[:3]]
    return list(dict.fromkeys([*polynomials, monomials, *remainders, present]))


def _list_partial_equations(library: Library) -> list[Subset]:
    """Return sets of columns beside which the true equation may need just one more term."""
    present, shortest = library.present, tuple(library.list_polynomial_columns(2)[:2])
    sizes = [size for size in (len(present) - 1, 0, 1, len(present) - 2) if size >= 0]
    subsets = itertools.chain.from_iterable(itertools.combinations(present, size) for size in sizes)
    return [*itertools.islice(subsets, PROPOSAL_COUNT), shortest[:1], shortest[1:], shortest]


def _factorize_columns(
    library: Library, regression: Regression, columns: list[int]
) -> tuple[np.ndarray, np.ndarray, dict[int, list[int]]]:
    """Return the QR factors of `columns`, their tangents and last the target, and each column's indices in those."""
    rows, owners = linearize_candidates(regression, list(map(library.get_candidate, columns)))
    indices_by_column: dict[int, list[int]] = {column: [] for column in columns}
    for index, owner in enumerate(owners.tolist()):
        indices_by_column[columns[owner]].append(index)
    frame, triangle = np.linalg.qr(np.column_stack([regression.whiten_to_unit_norm(rows), regression.target]))
    return frame, triangle, indices_by_column


def _project_onto_frame(regression: Regression, values: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return the coordinates of each whitened unit column, or zeros for one that is undefined."""
    whitened = regression.whiten(values)
    coordinates = frame.T @ whitened / np.sqrt(np.einsum("rc,rc->c", whitened, whitened))
    return np.asarray(np.where(np.abs(coordinates) < 2, coordinates, 0.0))


def _select_best_of_groups(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the best column of each group that is among the best SHORTLIST_SIZE columns, best first."""
    best = np.arange(len(scores))
    if len(scores) > SHORTLIST_SIZE:
        best = np.argpartition(scores, SHORTLIST_SIZE)[:SHORTLIST_SIZE]
    best = best[np.argsort(scores[best], kind="stable")]
    return np.asarray(best[np.sort(np.unique(groups[best], return_index=True)[1])])
