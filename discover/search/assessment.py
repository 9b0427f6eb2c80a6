"""How far the data single out one equation of a system of terms: its alternatives, and what else is uncertain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from discover.proposal.projection import project
from discover.proposal.regression import Regression
from discover.search.support import Assessment, OmittedTermBound
from discover.settings import (
    EXTRAPOLATION_MARGIN,
    FLEXIBLE_COUNT,
    MAX_CANCELLATION,
    MAX_EXTRAPOLATION_ERROR,
    MAX_SCORE_GAP,
    MAX_SHORT_CONSTANT_COUNT,
    NEGLIGIBLE_ERROR,
    POINT_COUNT_RANGE,
)
from discover.symbolic.shapes import is_non_negative
from discover.symbolic.system import TermSystem
from discover.symbolic.term_space import TermSpace
from discover.symbolic.terms import Equation, Term, TermEvaluator, count_constants, count_terms_with_factors, get_form
from dynamics.statistics.estimates import compute_t_quantile

TOO_FEW_SAMPLES = "there are too few rows to test so many constants"


@dataclass(frozen=True, eq=False)
class Alternative:
    """A system that scores `gap` nats behind the answer."""

    system: TermSystem
    gap: float


def build_probe_points(points: np.ndarray) -> np.ndarray:
    """Return a Latin hypercube (variables, probes) over the widened bounding box. Amounts stay positive."""
    low, high = points.min(axis=1), points.max(axis=1)
    margin = EXTRAPOLATION_MARGIN * (high - low)
    is_amount = np.array([is_non_negative(values) for values in points])
    low = np.where(is_amount, np.maximum(low - margin, np.abs(low) / 2), low - margin)
    fractions = np.tile(np.linspace(0, 1, 2 * POINT_COUNT_RANGE[0]), (len(points), 1))
    return np.asarray(
        low[:, None] + (high + margin - low)[:, None] * np.random.default_rng(0).permuted(fractions, axis=1)
    )


def select_alternatives(
    answer: TermSystem, ranked: Sequence[Alternative], slot: int, points: np.ndarray, has_states: bool = True
) -> list[Alternative]:
    """Return those of `ranked` that are close, and really differ from `answer` in the equation at `slot`."""
    best_by_form: dict[object, Alternative] = {}
    for alternative in ranked:
        if alternative.gap < MAX_SCORE_GAP:
            best_by_form.setdefault(get_form(alternative.system.equations[slot]), alternative)
    probes, answer_form = build_probe_points(points), set(get_form(answer.equations[slot]))
    distinct = [
        item
        for item in best_by_form.values()
        if (has_states and is_only_positive_law(item.system, answer, slot, points))
        or not _is_equivalent(item.system, answer, slot, probes)
    ]
    # Other forms say more than the answer with one more term does.
    return sorted(distinct, key=lambda item: (answer_form < set(get_form(item.system.equations[slot])), item.gap))


def build_equation_assessment(
    answer: TermSystem,
    covariance: np.ndarray,
    alternatives: Sequence[Alternative],
    slot: int,
    regression: Regression,
    space: TermSpace,
    sample_count: float,
) -> Assessment:
    """Assess an equation that leaves only noise. `alternatives` come from `select_alternatives`."""
    ambiguities = list(_list_ambiguities(answer, covariance, slot, regression.points, sample_count))
    if slot < space.state_count and any(
        is_only_positive_law(item.system, answer, slot, regression.points) for item in alternatives
    ):
        ambiguities.append("it decreases even at zero, and a loss that saturates fits as well")
    return Assessment(
        alternative_gaps=[alternative.gap for alternative in alternatives],
        ambiguities=ambiguities,
        omitted_term=compute_omitted_term_bound(regression, answer, slot, space),
    )


def _list_ambiguities(
    answer: TermSystem, covariance: np.ndarray, slot: int, points: np.ndarray, sample_count: float
) -> Iterator[str]:
    equation = answer.equations[slot]
    if has_too_few_samples(answer, sample_count):
        yield TOO_FEW_SAMPLES
    if _compute_extrapolation_error(answer, covariance, slot, build_probe_points(points)) > MAX_EXTRAPOLATION_ERROR:
        yield "they identify its constants only weakly"
    # On precise data, a law beyond the grammar gains terms until nothing is left, and no alternative comes close.
    for variable in range(len(points)):
        terms = [term for term in equation if not any(term.uses(i) for i in range(len(points)) if i != variable)]
        if count_terms_with_factors(terms) and count_constants(terms) > MAX_SHORT_CONSTANT_COUNT:
            yield "so many constants could imitate any curve"
    contributions = np.array(list(equation.values()))[:, None] * TermEvaluator(points, answer.constants).evaluate(
        equation
    )
    if np.ptp(contributions, axis=1).max(initial=0.0) > MAX_CANCELLATION * np.ptp(contributions.sum(axis=0)):
        yield "its terms nearly cancel, so it may only imitate a simpler law"


def has_too_few_samples(system: TermSystem, sample_count: float) -> bool:
    return sample_count < 2 * system.parameter_count + 2


def is_flexible(equation: Equation) -> bool:
    """Return whether `equation` could reach the noise without being the law."""
    return count_constants(equation) >= FLEXIBLE_COUNT and bool(count_terms_with_factors(equation))


def can_become_negative(system: TermSystem, slot: int, points: np.ndarray) -> bool:
    """Return whether a state that is positive at all `points` would still decrease at zero, at many of them."""
    if not points[slot].min() > 0:
        return False
    at_zero = np.where(np.arange(len(points))[:, None] == slot, 0.0, points)
    return bool(np.mean(system.evaluate_equation(slot, at_zero) < 0) > 0.25)


def is_only_positive_law(other: TermSystem, answer: TermSystem, slot: int, points: np.ndarray) -> bool:
    """Return whether only `other` keeps an amount positive. That matters however alike they are on the data."""
    return can_become_negative(answer, slot, points) and not can_become_negative(other, slot, points)


def contains_equation(general: TermSystem, system: TermSystem, slot: int, probes: np.ndarray) -> bool:
    """Return whether one equation of `general` can be fitted to equal that of `system`, as sin² + cos² can equal 1."""
    if set(get_form(system.equations[slot])) <= set(get_form(general.equations[slot])):
        return True
    values = system.evaluate_equation(slot, probes)
    probes, values = probes[:, np.isfinite(values)], values[np.isfinite(values)]
    regression = Regression(probes, np.transpose, values, 1e-16 * float(np.mean(values**2)), len(values))
    fitted = project(regression, list(general.equations[slot]), general.constants)
    return bool(fitted and fitted.cost < regression.compute_cost(1e-13 * values @ values))


def _is_equivalent(other: TermSystem, answer: TermSystem, slot: int, probes: np.ndarray) -> bool:
    """Return whether `other` is `answer` rearranged, or with a further constant that makes no difference."""
    if count_constants(other.equations[slot]) > count_constants(answer.equations[slot]):
        return (
            compute_distance(other.evaluate_equation(slot, probes), answer.evaluate_equation(slot, probes))
            < NEGLIGIBLE_ERROR
        )
    return contains_equation(other, answer, slot, probes)


def compute_distance(other_values: np.ndarray, values: np.ndarray) -> float:
    """Return the relative L2 distance between two versions of an equation, where both are defined."""
    differences = other_values - values
    is_finite = np.isfinite(differences)
    return float(np.linalg.norm(differences[is_finite]) / (np.linalg.norm(values[is_finite]) + 1e-300))


def _compute_extrapolation_error(system: TermSystem, covariance: np.ndarray, slot: int, probes: np.ndarray) -> float:
    """Return the relative standard error of an equation's values at `probes`, from that of the parameters."""
    indices, jacobian = system.differentiate_equation(slot, TermEvaluator(probes, system.constants))
    values = system.evaluate_equation(slot, probes)
    is_finite = np.isfinite(values + jacobian.sum(axis=0))
    variance = np.sum(jacobian[:, is_finite] * (covariance[np.ix_(indices, indices)] @ jacobian[:, is_finite]))
    return math.sqrt(abs(variance)) / (float(np.linalg.norm(values[is_finite])) + 1e-300)


def compute_omitted_term_bound(
    regression: Regression, system: TermSystem, slot: int, space: TermSpace
) -> OmittedTermBound:
    """Return how large a monomial of degree two or less the data could hide in the equation at `slot`."""
    equation, points = system.equations[slot], regression.points
    monomials = (Term(powers) for powers in space.summands if min(powers) >= 0 and sum(powers) <= 2)
    omitted = [term for term in monomials if term not in equation]
    if not omitted or not equation:
        return OmittedTermBound()
    evaluator = TermEvaluator(points, system.constants)
    jacobian, omitted_values = evaluator.differentiate_by_parameters(equation), evaluator.evaluate(omitted)
    fitted = np.nan_to_num(regression.whiten(jacobian))
    targets = np.column_stack([regression.whiten(omitted_values), regression.target])
    norms = np.linalg.norm(fitted, axis=0) + 1e-300
    adjustments = np.linalg.lstsq(fitted / norms, targets, rcond=1e-13)[0] / norms[:, None]
    *columns, residuals = (targets - fitted @ adjustments).T
    dof = max(regression.tempering * regression.sample_count - len(jacobian), 1.0)
    noise_sd = np.sqrt(max(residuals @ residuals / dof, regression.min_variance))
    column_norms = np.linalg.norm(columns, axis=1) + 1e-300
    bounds = (np.abs(np.array(columns) @ residuals) / column_norms + compute_t_quantile(dof) * noise_sd) / column_norms

    def compute_effect(at: np.ndarray) -> float:
        local = TermEvaluator(at, system.constants)
        changes = local.evaluate(omitted) - adjustments[:, :-1].T @ local.differentiate_by_parameters(equation)
        is_finite = np.isfinite(changes).all(axis=0)
        sizes = bounds * np.linalg.norm(changes[:, is_finite], axis=1)
        return float(sizes.max() / np.linalg.norm(system.evaluate_equation(slot, at)[is_finite]))

    equation_size = np.linalg.norm(system.evaluate_equation(slot, points))
    term_sizes = np.abs(list(equation.values())) * np.linalg.norm(jacobian[: len(equation)], axis=1)
    return OmittedTermBound(
        size=float((bounds * np.linalg.norm(omitted_values, axis=1)).max() / equation_size),
        effect=max(compute_effect(points), compute_effect(build_probe_points(points))),
        smallest_term_size=float(term_sizes.min() / equation_size),
    )
