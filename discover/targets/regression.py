"""One formula, fitted to a regression in which nothing has to be integrated."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import sympy as sp

from discover.proposal.projection import FitRequest, project_requests
from discover.proposal.pysr_terms import PysrTerms, search_with_pysr
from discover.proposal.regression import Regression
from discover.search.candidates import Candidate, Move, compute_small_sample_correction
from discover.settings import MAX_COMPOSITE_VARIABLES, MAX_PROJECTION_STEPS, MAX_TERM_COUNT, PYSR_SECONDS
from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import SearchPlan
from discover.symbolic.system import TermSystem
from discover.symbolic.term_space import TermSpace
from discover.symbolic.terms import Term, TermEvaluator
from discover.targets.term_proposer import TermProposer
from discover.targets.terms import TermTarget
from dynamics.runtime.deadline import Deadline


@dataclass(frozen=True, eq=False)
class RegressionFit:
    """A formula's whitened residuals in `regression`, which is also its linearisation."""

    regression: Regression
    residuals: np.ndarray

    @property
    def points(self) -> np.ndarray:
        return self.regression.points

    def build_regression(self, slot: int, is_screened: bool = False) -> Regression:
        return self.regression


RegressionCandidate = Candidate[TermSystem, RegressionFit]


def build_formula_proposer(
    points: np.ndarray,
    symbols: Sequence[sp.Symbol],
    grammar: Grammar,
    plan: SearchPlan,
    sample_count: float,
    max_term_count: int = MAX_TERM_COUNT,
) -> TermProposer:
    """Return the proposer of one formula in those `symbols` whose `points` vary."""
    variables = np.flatnonzero(np.ptp(points, axis=1) > 0).tolist()
    space = TermSpace(grammar, points, symbols, variables, 0, sample_count)
    # Among more variables, scanning each for sinusoids would cost more than the rest of the search.
    scanned = variables if len(variables) < MAX_COMPOSITE_VARIABLES // 2 else []
    return TermProposer(space, plan, sinusoid_variables=scanned, max_term_count=max_term_count)


class RegressionTarget(TermTarget[RegressionFit]):
    """The noise of `regression` has unit variance, if it is right. PySR is given `values` with these `weights`.

    A formula may have up to `max_shape_count` monomials and factors, beside a constant.
    """

    adapts_noise = False

    def __init__(
        self,
        proposer: TermProposer,
        regression: Regression,
        values: np.ndarray,
        weights: np.ndarray,
        seed: int,
        deadline: Deadline,
        max_shape_count: float = math.inf,
    ):
        super().__init__(proposer, deadline, regression.sample_count, regression.sample_count)
        self.regression, self.values, self.weights, self.seed = regression, values, weights, seed
        self._max_shape_count = max_shape_count
        self.constant_system = TermSystem.from_equations([{Term(self.space.unit_powers): 0.0}], {})

    def list_initial_candidates(self) -> Sequence[RegressionCandidate]:
        return list(filter(None, self.fit_systems([self.constant_system], self.regression)))

    def compute_length(self, structure: TermSystem) -> float:
        """It has twice the usual small-sample correction, since the form too is chosen on these rows."""
        if sum(any(term.powers) + len(term.factors) for term in structure.terms) > self._max_shape_count:
            return math.inf
        correction = compute_small_sample_correction(structure.parameter_count, self.sample_count)
        return self.space.compute_length(structure) + 2 * correction

    def fit_structures(
        self, structures: Sequence[TermSystem], warm_start: RegressionCandidate, max_costs: Sequence[float]
    ) -> Iterator[RegressionCandidate | None]:
        return self.fit_systems(structures, warm_start.fit.regression)

    def fit_systems(
        self, systems: Sequence[TermSystem], regression: Regression
    ) -> Iterator[RegressionCandidate | None]:
        for system in project_systems(systems, regression):
            yield self._build_candidate(system, regression) if system else None

    def _build_candidate(self, system: TermSystem, regression: Regression) -> RegressionCandidate:
        fit = RegressionFit(regression, compute_residuals(system, regression))
        squares, count = float(fit.residuals @ fit.residuals), len(fit.residuals)
        has_lack_of_fit = squares > count + 3 * np.sqrt(2 * count)
        cost = float(regression.compute_cost(squares))
        return Candidate(system, fit, cost, self.compute_length(system), np.array([has_lack_of_fit]))

    def linearize(self, candidate: RegressionCandidate) -> RegressionFit:
        return candidate.fit

    def compute_covariance(self, candidate: RegressionCandidate) -> np.ndarray:
        system, (regression, residuals) = candidate.structure, (candidate.fit.regression, candidate.fit.residuals)
        derivatives = TermEvaluator(regression.points, system.constants).differentiate_by_parameters(
            system.equations[0]
        )
        jacobian = np.nan_to_num(regression.whiten(derivatives))
        norms = np.linalg.norm(jacobian, axis=0) + 1e-150
        gram = (jacobian / norms).T @ (jacobian / norms) + 1e-14 * np.eye(len(norms))
        variance = residuals @ residuals / max(regression.sample_count - system.parameter_count, 1.0)
        return np.asarray(np.linalg.inv(gram) / np.outer(norms, norms) * max(variance, regression.min_variance))

    def list_pysr_searches(self, base: RegressionCandidate, moves: Sequence[Move]) -> Sequence[Callable[[], PysrTerms]]:
        if not self.proposer.plan.builtin and moves[0].context is None:
            return []  # a second search would be given the same values
        space = self.space
        arguments = space.points.T, self.values, self._get_pysr_weights(base), space.symbols, range(len(space.symbols))
        return [partial(search_with_pysr, *arguments, 2 * PYSR_SECONDS, self.seed, self.deadline)]

    def _get_pysr_weights(self, base: RegressionCandidate) -> np.ndarray:
        return self.weights


def project_systems(systems: Sequence[TermSystem], regression: Regression) -> list[TermSystem | None]:
    """Return each system of one equation fitted to `regression`, or None if it is undefined there."""
    requests = [FitRequest(system.terms, system.constants, 2 * MAX_PROJECTION_STEPS) for system in systems]
    proposals = project_requests(regression, requests)
    return [TermSystem.from_equations([item.equation], item.constants) if item else None for item in proposals]


def compute_residuals(system: TermSystem, regression: Regression) -> np.ndarray:
    return np.asarray(regression.target - regression.whiten(system.evaluate(regression.points))[:, 0])


def build_weighted_regression(inputs: np.ndarray, target: np.ndarray, weights: np.ndarray | float = 1.0) -> Regression:
    """`inputs` is shaped (rows, variables), and `weights` multiply the squared errors."""
    roots = np.sqrt(weights)

    def whiten(values: np.ndarray) -> np.ndarray:
        return np.asarray((values * roots).T)

    # No value is trusted beyond nine digits.
    min_variance = 1e-18 * float(np.mean((target * roots) ** 2)) + 1e-300
    return Regression(np.ascontiguousarray(inputs.T), whiten, target * roots, min_variance, len(target))
