"""Propose one equation: search the subsets of a shortlist, and then fit the inner constants of the best."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from discover.proposal.batch import TermBatch, pad_rows
from discover.proposal.composite_screening import screen_composites
from discover.proposal.growth import expand_equations
from discover.proposal.library import Library
from discover.proposal.projection import FitRequest, Proposal, compute_trust_radii, project_requests
from discover.proposal.regression import Regression
from discover.proposal.screening import Shortlist, screen_library
from discover.proposal.subsets import Regressors, Subset, SubsetSearch
from discover.settings import PROPOSAL_COUNT, SHORTLIST_SIZE
from discover.symbolic.terms import NEW_TAG


class SlotProposals(NamedTuple):
    """Alternatives for one equation, and that equation's cost as it is and after a refit to the same regression."""

    proposals: list[Proposal]
    present_cost: float
    refitted: Proposal | None


def propose_equations(
    library: Library,
    regression: Regression,
    values: np.ndarray,
    max_term_count: int,
    *,
    screens: bool,
    composes: bool,
    has_lack_of_fit: bool,
) -> SlotProposals:
    """`values` are the present equation's at the regression's points.

    Unless it `screens`, it uses only the catalogue's shortest terms and the library's preselected ones. If it
    `composes`, it searches inside the factors too.
    """
    is_builtin = len(library.catalogue) > 1
    if screens:
        if is_builtin:
            library.add_related_terms()
        shortlist = screen_library(library, regression)
    else:
        columns = [*range(min(len(library.catalogue), SHORTLIST_SIZE)), *library.preselected]
        shortlist = Shortlist(np.array(columns), [])
    if composes and is_builtin:
        is_nonlinear = has_lack_of_fit or any(library.get_candidate(column).term.factors for column in library.present)
        shortlist = screen_composites(shortlist, library, regression, is_nonlinear)
    requests = [
        _build_request(library, columns) for columns in _select_subsets(library, regression, shortlist, max_term_count)
    ]
    refitted, *fits = project_requests(regression, [_build_request(library, library.present), *requests])
    proposals = list(filter(None, fits))
    if composes and proposals:
        grown = expand_equations(library, regression, refitted, proposals)
        proposals += [proposal for proposal in grown if len(proposal.equation) <= max_term_count]
    residuals = regression.target - regression.whiten(values[None])[:, 0]
    return SlotProposals(proposals, float(regression.compute_cost(residuals @ residuals)), refitted)


def _select_subsets(
    library: Library, regression: Regression, shortlist: Shortlist, max_term_count: int
) -> list[list[int]]:
    """Return the columns of the best subsets, and of the best of each smaller size, which may gain more from a fit."""
    whitened = regression.whiten_to_unit_norm(library.evaluate(shortlist.columns))
    is_usable = whitened.any(axis=0)
    columns, whitened = shortlist.columns[is_usable], whitened[:, is_usable]
    groups = np.unique(library.groups[columns], return_inverse=True)[1]
    regressors = Regressors(whitened, library.lengths[columns], groups, library.constant_counts[columns])
    polynomials = [library.list_polynomial_columns(degree) for degree in (1, 2, 3)]
    dense = [*polynomials, *([*polynomial, *library.shared] for polynomial in polynomials)]
    positions = {column: position for position, column in enumerate(columns.tolist())}
    seeds = dict.fromkeys(
        tuple(sorted({positions[column] for column in seed if column in positions}))
        for seed in (library.present, *dense, *shortlist.seeds)
    )
    max_seed_size = min(2 * PROPOSAL_COUNT, len(whitened) - 1)
    search = SubsetSearch(regressors, regression.target, regression.compute_cost)
    subsets = search.run([seed for seed in seeds if len(seed) <= max_seed_size], min(max_term_count, len(whitened) - 1))
    scores = _predict_scores(library, regression, columns, whitened, subsets)
    ranked = [subsets[index] for index in np.argsort(scores, kind="stable")]
    selected, size_count = ranked[: PROPOSAL_COUNT // 2], len(ranked[0]) + 1
    for size in range(size_count):
        selected += [subset for subset in ranked if len(subset) == size][: 1 + PROPOSAL_COUNT // (2 * size_count)]
    return [columns[list(subset)].tolist() for subset in dict.fromkeys(selected)]


def _predict_scores(
    library: Library, regression: Regression, columns: np.ndarray, whitened: np.ndarray, subsets: Sequence[Subset]
) -> np.ndarray:
    """Return each subset's score after one damped Gauss-Newton step in its inner constants.

    On a grid of constants, the true shape can lose to a wrong one that happens to lie near its best value.
    """
    members = sorted({member for subset in subsets for member in subset})
    if not members:
        return np.zeros(len(subsets))
    batch = TermBatch.from_candidates(regression.points, map(library.get_candidate, columns[members].tolist()))
    rows, mask = batch.linearize_candidates(np.arange(len(members)), batch.initial_constants)
    owners, positions = np.nonzero(mask)
    whitened_rows, is_tangent = regression.whiten(rows), positions > 0
    norms = np.linalg.norm(whitened_rows[:, ~is_tangent], axis=0)
    radii = compute_trust_radii(batch.initial_constants, batch.is_log_scaled)[batch.constant_mask]
    tangents = np.nan_to_num(whitened_rows[:, is_tangent] * radii / norms[owners[is_tangent]], posinf=0, neginf=0)
    table = np.column_stack([whitened[:, members], tangents.clip(-1e3, 1e3), regression.target])
    gram = table.T @ table
    tangent_indices = pad_rows(len(members) + np.arange(len(radii)), batch.constant_mask)
    constant_counts = dict(zip(members, batch.constant_mask.sum(axis=1).tolist(), strict=True))
    groups = defaultdict[tuple[int, int], list[int]](list)
    for index, subset in enumerate(subsets):
        groups[len(subset), sum(constant_counts[member] for member in subset)].append(index)
    squares, lengths = np.empty((2, len(subsets)))
    for (_, constant_count), indices in groups.items():
        group = np.array([subsets[index] for index in indices], int)
        value_indices = np.searchsorted(members, group)
        group_mask, shape = batch.constant_mask[value_indices], (len(group), constant_count)
        chosen = np.hstack([value_indices, tangent_indices[value_indices][group_mask].reshape(shape)])
        squares[indices] = _predict_squares(gram, chosen, np.nonzero(group_mask)[1].reshape(shape))
        lengths[indices] = library.lengths[columns[group]].sum(axis=1)
    return np.asarray(regression.compute_cost(np.maximum(squares, 1e-12 * gram[-1, -1])) + lengths)


def _predict_squares(gram: np.ndarray, chosen: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return the sum of squares after the step, for subsets with equal numbers of terms and of constants.

    A row of `chosen` indexes one subset's terms and then their tangents in `gram`, whose last column is the target.
    `owners` (subsets, constants) gives the position in that row of each tangent's term.
    """
    size = chosen.shape[1] - owners.shape[1]
    grams, moments = gram[chosen[:, :, None], chosen[:, None]], gram[chosen, -1]
    diagonal = np.arange(chosen.shape[1])
    grams[:, diagonal, diagonal] = grams[:, diagonal, diagonal] * (1 + 1e-13) + 1e-30
    coefficients = np.linalg.solve(grams[:, :size, :size], moments[:, :size, None])[..., 0]
    gains = np.vecdot(coefficients, moments[:, :size])
    if owners.size:
        solutions = np.linalg.solve(grams, moments[..., None])[..., 0]
        steps = solutions[:, size:] / (np.take_along_axis(solutions, owners, axis=1) + 1e-300)
        fractions = 1 / np.fmax(np.abs(steps).max(axis=1), 1.0)
        gains += fractions * (2 - fractions) * (np.vecdot(solutions, moments) - gains)
    return np.asarray(gram[-1, -1] - gains)


def _build_request(library: Library, columns: Sequence[int]) -> FitRequest:
    """Give each new factor a tag that no system uses, and the same one wherever its constants are the same."""
    terms, constants, tags = [], {}, dict[object, int]()
    for column in columns:
        candidate, retagged = library.get_candidate(column), {}
        for factor, values in candidate.constants.items():
            if not library.is_inherited(column):
                retagged[factor] = factor._replace(tag=tags.setdefault((*factor[:2], *values), NEW_TAG - len(tags)))
            constants[retagged.get(factor, factor)] = values
        terms.append(candidate.term.replace_factors(retagged))
    return FitRequest(list(dict.fromkeys(terms)), constants)
