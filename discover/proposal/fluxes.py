"""Propose whole systems at once, as subsets of fluxes that may enter several equations."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array

from discover.proposal.edits import Edit
from discover.proposal.regression import compute_gaussian_cost, reduce_rows, solve_linear
from discover.proposal.subsets import Regressors, SubsetSearch
from discover.settings import PROPOSAL_COUNT
from discover.symbolic.standard_shapes import get_hill_arguments
from discover.symbolic.system import Flux, TermSystem
from discover.symbolic.terms import Constants, Term, TermEvaluator, build_unit_powers

Complex = Counter[int]
"""The count of each species on one side of a reaction."""


@dataclass(frozen=True)
class JointRegression:
    """The whitened `residuals` of all states, to first order in the right-hand side at `points`.

    `whiten` takes an equation's index and forcings of it (columns, points) to changes (rows, columns) in the
    residuals. The effect of the system's inner constants has been projected out of both.
    """

    points: np.ndarray
    whiten: Callable[[int, np.ndarray], np.ndarray]
    residuals: np.ndarray
    min_variance: float


def list_reactions(species: Sequence[int], variable_count: int) -> Iterator[Flux]:
    """Yield each mass-action reaction between complexes of up to two `species`.

    Reactions that differ only in their rate constant, as A + A -> B + B and A + A -> A + B do, appear once.
    """
    members = itertools.chain.from_iterable(itertools.combinations_with_replacement(species, n) for n in (2, 1, 0))
    complexes = [Counter(combination) for combination in members]
    for reactants in complexes:
        term = Term(build_unit_powers(variable_count, *reactants.elements()))
        for products in complexes:
            changes = {index: products[index] - reactants[index] for index in sorted(reactants | products)}
            ratios = {index: change for index, change in changes.items() if change}
            is_dimer_half = list(reactants.values()) == [2] and reactants & products and min(changes.values()) < 0
            is_doubled_source = list(ratios.values()) == [2]
            if ratios and not is_dimer_half and not is_doubled_source:
                yield Flux(term, tuple(ratios.items()))


def split_reaction(flux: Flux, species_count: int) -> tuple[Complex, Complex]:
    """Return the reactants and the products. A catalyst is on both sides."""
    reactants = Counter({index: power for index, power in enumerate(flux.term.powers[:species_count]) if power > 0})
    for factor in flux.term.factors:
        if (get_hill_arguments(factor.shape) or (None, False))[1] and factor.variables[0] < species_count:
            reactants[factor.variables[0]] += 1
    reactants |= Counter({index: -ratio for index, ratio in flux.stoichiometry if ratio < 0})
    products = reactants.copy()
    products.update(dict(flux.stoichiometry))
    return reactants, +products


def propose_flux_subsets(
    regression: JointRegression,
    system: TermSystem,
    fluxes: Sequence[Flux],
    constants: Constants,
    lengths: np.ndarray,
    is_positive: np.ndarray,
    tempering: float,
) -> list[Edit]:
    """Return the best subsets of `fluxes`, which must include those of `system`, with their predicted costs.

    `lengths` and `is_positive` have an element for each flux. Inner constants stay at `constants`.
    """
    # Each term is whitened once for each equation, and the fluxes are sparse combinations of those columns.
    pairs = sorted({(slot, flux.term) for flux in fluxes for slot, _ in flux.stoichiometry}, key=_get_pair_key)
    index_by_pair = {pair: index for index, pair in enumerate(pairs)}
    evaluator, blocks = TermEvaluator(regression.points, constants), []
    for slot, group in itertools.groupby(pairs, key=lambda pair: pair[0]):
        blocks.append(regression.whiten(slot, evaluator.evaluate([term for _, term in group])))
    columns, residuals = reduce_rows(np.nan_to_num(np.hstack(blocks), posinf=0, neginf=0), regression.residuals)
    entries = [
        (ratio, position, index_by_pair[slot, flux.term])
        for position, flux in enumerate(fluxes)
        for slot, ratio in flux.stoichiometry
    ]
    ratios, positions, indices = zip(*entries, strict=True)
    columns = (coo_array((ratios, (positions, indices)), (len(fluxes), len(pairs))).tocsr() @ columns.T).T
    position_by_flux = {flux: position for position, flux in enumerate(fluxes)}
    present = [position_by_flux[flux] for flux in system.fluxes]
    target = columns[:, present] @ system.coefficients - residuals

    def compute_cost(sum_of_squares: np.ndarray) -> np.ndarray:
        cost = compute_gaussian_cost(sum_of_squares, len(regression.residuals), regression.min_variance)
        return np.asarray(tempering * cost)

    norms = np.linalg.norm(columns, axis=0) + 1e-150
    search = SubsetSearch(Regressors.from_columns(columns / norms, lengths, is_positive), target, compute_cost)
    max_size = min(3 * system.equation_count + 2, len(regression.residuals) // 2)
    search.run([tuple(present)], max(max_size, len(present)))
    search.swap_members()
    present_cost, edits = float(compute_cost(residuals @ residuals)), []
    for subset in search.list_best_subsets(PROPOSAL_COUNT):
        coefficients = solve_linear(columns[:, subset], target) if subset else np.zeros(0)
        remainder = target - columns[:, subset] @ coefficients
        proposal = system.with_fluxes(
            zip([fluxes[index] for index in subset], coefficients.tolist(), strict=True), constants
        )
        edits.append(Edit(proposal, (float(compute_cost(remainder @ remainder)) - present_cost) / tempering))
    return edits


def _get_pair_key(pair: tuple[int, Term]) -> tuple[object, ...]:
    slot, term = pair
    return slot, term.form, [factor.tag for factor in term.factors]
