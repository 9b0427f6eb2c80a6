"""Fit the constants of given terms: coefficients by projection, inner constants by Gauss-Newton around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from discover.proposal.batch import TermBatch, pad_rows, split_into_blocks
from discover.proposal.regression import Regression, solve_least_squares_stack
from discover.settings import MAX_PROJECTION_STEPS, MIN_SCORE_IMPROVEMENT
from discover.symbolic.shapes import apply_step
from discover.symbolic.terms import Constants, Equation, Term


@dataclass(frozen=True)
class Proposal:
    """An equation fitted to a regression, with the `cost` that it leaves there."""

    equation: Equation
    constants: Constants
    cost: float


class FitRequest(NamedTuple):
    """Terms to be fitted, with initial values for their inner constants."""

    terms: Sequence[Term]
    constants: Constants
    max_step_count: int = MAX_PROJECTION_STEPS


def project(regression: Regression, terms: Sequence[Term], constants: Constants) -> Proposal | None:
    """Run Kaufman's variable projection from `constants`. Return None if a term is undefined there."""
    return project_requests(regression, [FitRequest(terms, constants)])[0]


def project_requests(regression: Regression, requests: Sequence[FitRequest]) -> list[Proposal | None]:
    """Return the result of `project` for each request. Fitting them together is several times faster."""
    empty = Proposal({}, {}, float(regression.compute_cost(regression.target @ regression.target)))
    proposals: list[Proposal | None] = [empty] * len(requests)
    # Requests of similar size share a block, so that little of it is padding.
    order = sorted(
        (index for index, request in enumerate(requests) if request.terms), key=lambda index: len(requests[index].terms)
    )
    mean_term_count = sum(len(request.terms) for request in requests) // max(len(order), 1)
    for block in split_into_blocks(len(order), mean_term_count * regression.points.shape[1]):
        results = _project_block(regression, [requests[index] for index in order[block]])
        for index, proposal in zip(order[block], results, strict=True):
            proposals[index] = proposal
    return proposals


def _project_block(regression: Regression, requests: Sequence[FitRequest]) -> list[Proposal | None]:
    """Iterate all `requests` in lockstep. `active` holds the indices of those that have not terminated."""
    batch = TermBatch(regression.points, (request[:2] for request in requests))
    max_steps = np.array([request.max_step_count for request in requests])
    has_constants = batch.constant_mask.sum(axis=1) > 0
    best_costs, best_coefficients = np.full(len(requests), np.inf), np.zeros(batch.term_mask.shape)
    best_constants, steps = batch.initial_constants.copy(), np.zeros(batch.constant_mask.shape)
    active, trial, step_count = np.arange(len(requests)), batch.initial_constants, 0
    while len(active):
        step_count += 1
        may_continue = has_constants[active] & (step_count < max_steps[active])
        factor_rows = batch.evaluate_factors(active, trial, include_tangents=bool(may_continue.any()))
        term_mask = batch.term_mask[active]
        columns = pad_rows(regression.whiten(batch.compute_values(active, factor_rows)).T, term_mask)
        coefficients = solve_least_squares_stack(columns, regression.target, term_mask)
        residuals = regression.target - (coefficients[:, None] @ columns)[:, 0]
        costs = regression.compute_cost(np.vecdot(residuals, residuals))

        gains = best_costs[active] - costs
        is_accepted = gains > -MIN_SCORE_IMPROVEMENT / 5
        accepted = active[is_accepted]
        best_costs[accepted], best_coefficients[accepted] = costs[is_accepted], coefficients[is_accepted]
        best_constants[accepted] = trial[is_accepted]
        may_continue &= np.where(is_accepted, gains >= MIN_SCORE_IMPROVEMENT, np.isfinite(best_costs[active]))

        steps[active] /= 4  # backtracking, unless a new step replaces it below
        if len(positions := np.flatnonzero(may_continue & is_accepted)):
            indices, constant_mask = active[positions], batch.constant_mask[active[positions]]
            tangents = batch.compute_tangents(
                indices, [factor_rows[position] for position in positions], coefficients[positions]
            )
            jacobians = np.hstack([columns[positions], pad_rows(regression.whiten(tangents).T, constant_mask)])
            solutions = solve_least_squares_stack(
                jacobians, residuals[positions], np.hstack([term_mask[positions], constant_mask])
            )
            full_steps = solutions[:, term_mask.shape[1] :]
            steps[indices] = (
                full_steps * compute_step_fractions(full_steps, trial[positions], batch.is_log_scaled[indices])[:, None]
            )
        active = active[may_continue & np.isfinite(steps[active]).all(axis=1)]
        trial = apply_step(best_constants[active], steps[active], batch.is_log_scaled[active])

    proposals: list[Proposal | None] = [None] * len(requests)
    for index in np.flatnonzero(np.isfinite(best_costs)).tolist():
        equation = dict(zip(requests[index].terms, best_coefficients[index].tolist(), strict=False))
        constants = batch.unpack_constants(index, best_constants[index])
        proposals[index] = Proposal(equation, constants, float(best_costs[index]))
    return proposals


def compute_trust_radii(constants: np.ndarray, is_log_scaled: np.ndarray) -> np.ndarray:
    """Return how far each inner constant can move before its linearisation fails."""
    return np.where(is_log_scaled, 1.0, 0.3 + 0.6 * np.abs(constants))


def compute_step_fractions(steps: np.ndarray, constants: np.ndarray, is_log_scaled: np.ndarray) -> np.ndarray:
    """Return the fraction of each row of `steps` that stays within the trust radii of that row of `constants`."""
    ratios = np.abs(steps) / compute_trust_radii(constants, is_log_scaled)
    return np.asarray(1 / np.fmax(ratios.max(axis=1, initial=0.0), 1.0))


def compute_overshoot_ratio(constants: Constants, step: np.ndarray) -> float:
    """Return the largest ratio of a `step` in the inner constants to its trust radius."""
    radii = [compute_trust_radii(values, factor.shape.is_log_scaled) for factor, values in constants.items()]
    return float(np.max(np.abs(step) / np.concatenate([np.zeros(0), *radii]), initial=0.0))
