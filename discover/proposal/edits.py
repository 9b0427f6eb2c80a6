"""Changes to a whole system, which a search of one equation at a time cannot make."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from discover.proposal.projection import Proposal
from discover.proposal.variants import list_reshaped_terms, list_specialized_terms
from discover.symbolic.composites import Composite
from discover.symbolic.standard_shapes import get_hill_arguments
from discover.symbolic.system import Flux, TermSystem, normalize_flux
from discover.symbolic.terms import (
    NEW_TAG,
    CandidateTerm,
    Factor,
    Term,
    build_unit_powers,
    combine_powers,
    list_fitted_factors,
)

_TIE_RATIOS = ((1, 1), (1, -1), (2, 1), (2, -1), (1, 2), (1, -2))


class Edit(NamedTuple):
    """A changed system, and the rise in its negative log-likelihood that a Wald test predicts."""

    system: TermSystem
    cost_change: float


class Tie(NamedTuple):
    """The fluxes at two `positions` of a system, merged into `flux`."""

    positions: tuple[int, int]
    flux: Flux
    coefficient: float
    cost_change: float


def list_dropped_terms(system: TermSystem, covariance: np.ndarray, max_cost_change: float) -> Iterator[Edit]:
    """Yield `system` less one flux, or less one term in all its equations, with the other parameters adjusted."""
    terms = system.terms
    subsets = [[position] for position in range(len(terms))]
    for term, count in Counter(terms).items():
        if count > 1:
            subsets.append([position for position, other in enumerate(terms) if other == term])
    for positions in subsets:
        block, values = covariance[np.ix_(positions, positions)], system.coefficients[positions]
        weights = np.linalg.pinv(np.nan_to_num(block), rcond=0.0, hermitian=True) @ values
        if block.diagonal().all() and abs(cost_change := float(values @ weights) / 2) < max_cost_change:
            fluxes = [item for position, item in enumerate(system.fluxes.items()) if position not in positions]
            yield Edit(system.with_fluxes(fluxes), cost_change)


def drop_insignificant_terms(system: TermSystem, covariance: np.ndarray, max_cost_change: float) -> Edit:
    """Drop the least significant flux, given those dropped before, for as long as each costs little."""
    count, total = len(system.fluxes), 0.0
    values, covariance = system.coefficients.copy(), covariance[:count, :count].copy()
    is_free, is_kept = covariance.diagonal() > 0, np.ones(count, bool)
    while (is_free & is_kept).any():
        costs = np.where(is_free & is_kept, values**2 / (2 * np.abs(covariance.diagonal()) + 1e-300), np.inf)
        if not costs[position := costs.argmin()] < max_cost_change:
            break
        gains = covariance[position] / covariance[position, position]
        values -= gains * values[position]
        covariance -= np.outer(gains, covariance[position])
        is_kept[position], total = False, total + float(costs[position])
    return Edit(system.with_fluxes(itertools.compress(system.fluxes.items(), is_kept)), total)


def list_ties(system: TermSystem, covariance: np.ndarray, fixed_slots: Container[int]) -> list[Tie]:
    """Return, for each pair of fluxes with one term, the small integer ratio that suits their coefficients best."""
    fluxes, coefficients, ties = list(system.fluxes), system.coefficients, []
    for i, j in itertools.combinations(range(len(fluxes)), 2):
        if fluxes[i].term != fluxes[j].term:
            continue
        first, second = dict(fluxes[i].stoichiometry), dict(fluxes[j].stoichiometry)
        if first.keys() & second.keys() or any(slot in fixed_slots for slot in first | second):
            continue
        options = []
        for a, b in _TIE_RATIOS:
            variance = b * b * covariance[i, i] - 2 * a * b * covariance[i, j] + a * a * covariance[j, j]
            options.append(((b * coefficients[i] - a * coefficients[j]) ** 2 / (2 * abs(variance) + 1e-300), a, b))
        cost_change, a, b = min(options)
        ratios = {slot: a * ratio for slot, ratio in first.items()} | {
            slot: b * ratio for slot, ratio in second.items()
        }
        coefficient = coefficients[i] / a if covariance[i, i] < covariance[j, j] else coefficients[j] / b
        flux, coefficient = normalize_flux(Flux(fluxes[i].term, tuple(sorted(ratios.items()))), float(coefficient))
        ties.append(Tie((i, j), flux, coefficient, float(cost_change)))
    return sorted(ties, key=lambda tie: tie.cost_change)


def apply_ties(system: TermSystem, ties: list[Tie]) -> Edit:
    """Apply each of `ties` in turn, unless an earlier one has merged one of its fluxes."""
    fluxes, merged, cost_change = [], set[int](), 0.0
    for tie in ties:
        if merged.isdisjoint(tie.positions):
            merged.update(tie.positions)
            fluxes.append((tie.flux, tie.coefficient))
            cost_change += tie.cost_change
    fluxes += [item for position, item in enumerate(system.fluxes.items()) if position not in merged]
    return Edit(system.with_fluxes(fluxes), cost_change)


def replace_shared_terms(system: TermSystem, slot: int, proposal: Proposal) -> TermSystem | None:
    """Return `system` with `proposal`, whose new terms also replace the old ones in the equations that share those.

    It is None if the proposal replaces no shared term.
    """
    old = system.equations[slot]
    removed = [term for term in old if term not in proposal.equation]
    added = {term: value for term, value in proposal.equation.items() if term not in old}
    if not added or not any(term.factors for term in (*removed, *added)):
        return None
    equations, is_changed = list(system.equations), False
    for index, equation in enumerate(system.equations):
        if index != slot and (shared := [term for term in removed if term in equation]):
            ratio, is_changed = equation[shared[0]] / (old[shared[0]] or 1.0), True
            kept = {term: value for term, value in equation.items() if term not in shared}
            equations[index] = {term: ratio * value for term, value in added.items()} | kept
    equations[slot] = proposal.equation
    return TermSystem.from_equations(equations, {**system.constants, **proposal.constants}) if is_changed else None


def list_specializations(system: TermSystem, covariance: np.ndarray) -> Iterator[TermSystem]:
    """Yield `system` with two like factors merged, or one specialised, or made constant or linear.

    The coefficients are not adjusted. `covariance` rules out the changes that could not succeed.
    """
    if not system.constants:
        return
    errors, variable_count = _compute_relative_errors(system, covariance), len(system.terms[0].powers)
    unit = Term((0,) * variable_count)
    for (first, first_values), (second, second_values) in itertools.combinations(system.constants.items(), 2):
        if first[:2] == second[:2]:
            tolerance = (0.3 + 4 * (errors[first] + errors[second])) * np.abs(first_values + second_values)
            if (np.abs(first_values - second_values) <= tolerance).all():
                yield _substitute_factors(system, {second}, CandidateTerm(Term(unit.powers, (first,)), {}))
    for factor, values in system.constants.items():
        for candidate in list_specialized_terms(factor, values, unit.powers):
            yield _substitute_factors(system, {factor}, candidate)
        if errors[factor] < 0.15:
            continue
        yield (constant := _substitute_factors(system, {factor}, CandidateTerm(unit, {})))
        if len(factor.variables) == 1:
            variable = Term(build_unit_powers(variable_count, *factor.variables))
            linear = _substitute_factors(system, {factor}, CandidateTerm(variable, {}))
            yield system.with_fluxes({**constant.fluxes, **linear.fluxes}.items(), constant.constants)
        composite = Composite.from_factor(factor, values, variable_count)
        if composite and any(composite.multiplier):  # a saturation that is never approached
            yield _substitute_factors(system, {factor}, CandidateTerm(Term(composite.multiplier), {}))


def list_reshaped_pairs(system: TermSystem) -> Iterator[TermSystem]:
    """Yield `system` with two saturations of opposite sign in one equation replaced by one of a neighbouring shape.

    Their difference imitates a change of shape, and a change to either one alone makes the fit worse.
    """
    pairs = {
        (first.factors[0], second.factors[0]): first.powers
        for equation in system.equations
        for first, second in itertools.permutations(equation, 2)
        if first.powers == second.powers
        and len(first.factors) == len(second.factors) == 1
        and equation[first] * equation[second] < 0
    }
    for (kept, removed), powers in pairs.items():
        if kept.variables == removed.variables and get_hill_arguments(kept.shape) and get_hill_arguments(removed.shape):
            for candidate in list_reshaped_terms(kept, system.constants[kept], (0,) * len(powers)):
                if min(combine_powers(powers, candidate.term.powers)) >= 0:
                    yield _substitute_factors(system, {kept, removed}, candidate)


def _compute_relative_errors(system: TermSystem, covariance: np.ndarray) -> Mapping[Factor, float]:
    """Return the largest relative standard error among each factor's constants."""
    errors, start = {}, len(system.fluxes)
    for factor, values in system.constants.items():
        sds = np.sqrt(np.abs(covariance.diagonal()[start : start + len(values)]))
        errors[factor] = float(np.where(factor.shape.is_log_scaled, sds, sds / np.abs(values)).max())
        start += len(values)
    return errors


def _substitute_factors(system: TermSystem, old: set[Factor], new: CandidateTerm) -> TermSystem:
    fluxes = []
    for (term, stoichiometry), coefficient in system.fluxes.items():
        if old.intersection(term.factors):
            factors = (*(factor for factor in term.factors if factor not in old), *new.term.factors)
            term = Term(combine_powers(term.powers, new.term.powers), factors)
        fluxes.append((Flux(term, stoichiometry), coefficient))
    return system.with_fluxes(fluxes, new.constants)


def merge_equation(system: TermSystem, origin: TermSystem, slot: int, proposal: Proposal) -> TermSystem:
    """Return `system` with a `proposal` that was made for `origin`, whose tags may differ from those of `system`."""
    retagged: dict[Factor, Factor] = {}
    for index, factor in enumerate(list_fitted_factors(proposal.equation)):
        inherited = origin.constants.get(factor)
        matches = (other for other, values in system.constants.items() if values is inherited)
        retagged[factor] = next(matches, factor._replace(tag=NEW_TAG - index))
    equation = {term.replace_factors(retagged): value for term, value in proposal.equation.items()}
    constants = {new: proposal.constants[old] for old, new in retagged.items()}
    return system.replace_equation(slot, equation, constants, keeps_ties=True)
