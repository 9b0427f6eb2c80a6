"""Local search inside the factors of the best equations, one edit at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from discover.proposal.library import Library
from discover.proposal.projection import FitRequest, Proposal, project_requests
from discover.proposal.refinement import RefinementGroup, compute_bases, refine_groups
from discover.proposal.regression import Regression
from discover.proposal.variants import list_variants
from discover.settings import (
    FLEXIBLE_COUNT,
    MAX_COMPOSITE_VARIABLES,
    MAX_SCORE_GAP,
    MAX_SUMMAND_CANDIDATES,
    PROPOSAL_COUNT,
    SURVIVOR_COUNTS,
)
from discover.symbolic.terms import CandidateTerm, Powers, Term, count_terms_with_factors, get_form


def expand_equations(
    library: Library, regression: Regression, present: Proposal | None, proposals: Sequence[Proposal]
) -> list[Proposal]:
    """Return the neighbours of `present` and of the best proposal of each size, and theirs while they gain."""

    def compute_score(proposal: Proposal) -> float:
        return proposal.cost + sum(map(library.compute_length, proposal.equation))

    ranked = sorted(proposals, key=compute_score)
    origins = [*filter(None, [present]), ranked[0]]
    if len(library.space.variables) <= MAX_COMPOSITE_VARIABLES:
        by_size = {len(proposal.equation): proposal for proposal in reversed(ranked)}
        sizes = range(1, min(len(ranked[0].equation), FLEXIBLE_COUNT))
        origins += [by_size[size] for size in sizes if size in by_size and by_size[size].constants]
    best_by_form: dict[object, Proposal] = {}
    visited = set()
    for current in origins:
        for _ in SURVIVOR_COUNTS:
            is_curve_fit = count_terms_with_factors(current.equation) > FLEXIBLE_COUNT
            if is_curve_fit or get_form(current.equation) in visited:
                break
            visited.add(get_form(current.equation))
            requests = list(_list_neighbours(library, regression, current))
            neighbours = list(filter(None, project_requests(regression, requests)))
            for neighbour in neighbours:
                form = get_form(neighbour.equation)
                best_by_form[form] = min(neighbour, best_by_form.get(form, neighbour), key=compute_score)
            current = min([current, *neighbours], key=compute_score)
    return list(best_by_form.values())


def _list_neighbours(library: Library, regression: Regression, proposal: Proposal) -> Iterator[FitRequest]:
    """Yield the equation with one term dropped, replaced by a variant, or added."""
    space, terms, constants = library.space, list(proposal.equation), proposal.constants
    candidates = {term: CandidateTerm.from_term(term, constants) for term in terms}
    max_score = proposal.cost + sum(map(library.compute_length, terms)) + MAX_SCORE_GAP
    tag = min([0, *(factor.tag for factor in constants)]) - 1
    remainders = [[other for other in terms if other != term] for term in terms]
    *bases, full_basis = compute_bases(
        regression, [[*map(candidates.__getitem__, rest)] for rest in (*remainders, terms)]
    )
    groups = []
    for term, rest, basis in zip(terms, remainders, bases, strict=True):
        variants = list_variants(term, constants, regression.points, _select_summands(library, term), tag)
        allowed = [item for item in variants if item.term not in candidates and space.allows(item.term, term.factors)]
        groups.append(RefinementGroup(allowed, basis, max_score - sum(map(library.compute_length, rest))))
    refined = refine_groups(regression, groups, library.compute_length, (6, 3, 3))
    for rest, replacements in zip(remainders, refined, strict=True):
        if constants:
            yield FitRequest(rest, constants)
        for replacement in replacements[:3]:
            yield FitRequest([*rest, replacement.term], {**replacement.constants, **constants})
    if constants:
        monomials = map(library.get_candidate, library.list_polynomial_columns(2)[:PROPOSAL_COUNT])
        group = RefinementGroup([item for item in monomials if item.term not in candidates], full_basis)
        for addition in refine_groups(regression, [group], library.compute_length, (1,))[0]:
            yield FitRequest([*terms, addition.term], constants)


def _select_summands(library: Library, term: Term) -> list[Powers]:
    """Return the monomials that are most probable inside the factors of `term`: of low degree in its variables."""
    summands = np.array(library.space.summands)
    penalties = library.compute_variable_penalties() + 1.0
    penalties[[term.uses(variable) for variable in range(len(penalties))]] = 0.0
    priorities = (summands != 0) @ penalties + np.abs(summands).sum(axis=1)
    selected = np.sort(np.argsort(priorities, kind="stable")[:MAX_SUMMAND_CANDIDATES])
    return [library.space.summands[index] for index in selected]
