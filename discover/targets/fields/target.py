"""Equations in space, scored by integrating them.

The derivative of the fitted field by the coefficient of each term, present or not, makes the choice among them a linear
regression on the raw data. Unlike the weak form, it weights the noise as the likelihood does.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from discover.search.candidates import Candidate, Effort, Move, Prediction, SearchTarget
from discover.settings import FLEXIBLE_COUNT, MIN_EFFECTIVE_SAMPLE_SIZE
from discover.targets.fields.fitting import FieldFitter, allows_terms, compute_tempering, count_values
from discover.targets.fields.terms import MAX_FIELD_TERM_COUNT, Coefficients, FieldTerm, rank_subsets
from dynamics.models.problem import Problem
from pinn.candidates import linearize_candidate
from pinn.estimation.discretization import get_equation_class, replace_equation_class
from pinn.estimation.interfaces import Solution
from pinn.time_varying.curve_fitting import Conclusion

SOLVER_ERROR = 2e-3  # of a field's sd. It is added to the noise, so that it selects no term.


@dataclass(frozen=True, eq=False)
class FieldSystem:
    coefficients: Coefficients

    @property
    def key(self) -> Hashable:
        return frozenset(self.coefficients)


@dataclass(frozen=True, eq=False)
class FieldFit:
    solution: Solution
    conclusion: Conclusion  # of this fit if it is final, and otherwise of the one from which it started

    @property
    def is_final(self) -> bool:
        return self.conclusion.solution is self.solution


FieldCandidate = Candidate[FieldSystem, FieldFit]


class FieldRegression:
    """The likelihood about `candidate`, to second order in the coefficients of the `terms` that its ends allow."""

    def __init__(self, fitter: FieldFitter, candidate: FieldCandidate):
        solution, self.present = candidate.fit.solution, candidate.structure.coefficients
        frame, count = solution.problem.source, count_values(solution)
        self.terms = [term for term in fitter.names if allows_terms(frame, [term])]
        problem, values = fitter.build_problem(frame, {term: self.present.get(term, 0.0) for term in self.terms})
        # The nuisance parameters are the initial field and the boundaries, which are refitted with any terms.
        residuals, columns, nuisance = linearize_candidate(solution, problem, values)
        triangle = np.asarray(np.linalg.qr(np.c_[nuisance, columns, columns @ [*values.values()] - residuals], "r"))
        triangle = np.vstack([triangle[nuisance.shape[1] :, nuisance.shape[1] :], np.zeros(len(values) + 1)])
        triangle[-1, -1] = math.sqrt(count * _compute_solver_variance(solution))
        self._columns, self._target = triangle[:, :-1], triangle[:, -1]
        self._effective_sample_size = count * candidate.tempering
        self._lengths = np.array([term.length + math.log(count) / 2 for term in self.terms])
        self._max_size = MAX_FIELD_TERM_COUNT * len(frame.model.states)

    def _fit_terms(self, terms: list[FieldTerm]) -> tuple[np.ndarray, np.ndarray, float]:
        """Return the coefficients, their standard errors, and the score."""
        indices = [self.terms.index(term) for term in terms]
        columns = self._columns[:, indices]
        norms = np.linalg.norm(columns, axis=0) + 1e-300
        inverse = np.linalg.pinv(columns / norms, rcond=1e-12) / norms[:, None]
        squares = float(np.sum((columns @ (inverse @ self._target) - self._target) ** 2))
        errors = np.linalg.norm(inverse, axis=1) * math.sqrt(squares / self._effective_sample_size)
        score = self._effective_sample_size / 2 * math.log(squares + 1e-300) + self._lengths[indices].sum()
        return inverse @ self._target, errors, float(score)

    def propose_systems(self) -> Iterator[Prediction[FieldSystem]]:
        """Yield the other systems, best first."""
        present_score = self._fit_terms([*self.present])[2]
        subsets = rank_subsets(self._columns, self._target, self._lengths, self._effective_sample_size, self._max_size)
        for score, subset in subsets:
            coefficients = {self.terms[index]: value for index, value in subset.items()}
            if coefficients.keys() != self.present.keys():
                yield Prediction(FieldSystem(coefficients), score - present_score)

    def compute_omitted_term_bounds(self, state: str) -> dict[FieldTerm, float]:
        """Return the largest coefficient that the data allow each absent term of an equation."""
        absent = (term for term in self.terms if term.state == state and term not in self.present)
        fits = {term: self._fit_terms([*self.present, term]) for term in absent}
        return {term: float(abs(values[-1]) + 2 * errors[-1]) for term, (values, errors, _) in fits.items()}


class FieldTarget(SearchTarget[FieldSystem, FieldFit]):
    """The search keeps the boundaries of `frame`, and starts from its fit `initial`."""

    adapts_noise = False

    def __init__(self, fitter: FieldFitter, frame: Problem, initial: Conclusion):
        self.fitter, self._frame, self._initial = fitter, frame, initial
        self._regressions: dict[FieldCandidate, FieldRegression] = {}

    def list_initial_candidates(self) -> Sequence[FieldCandidate]:
        return [self._build_candidate(FieldFit(self._initial.solution, self._initial))]

    def list_moves(self, base: FieldCandidate, restart_count: int) -> Iterator[Sequence[Move]]:
        if base.fit.is_final:
            yield [Move(Effort.SCREEN, context=base.structure.key)]

    def linearize(self, candidate: FieldCandidate) -> FieldRegression:
        if candidate not in self._regressions:
            self._regressions[candidate] = FieldRegression(self.fitter, candidate)
        return self._regressions[candidate]

    def propose_structures(
        self, base: FieldCandidate, moves: Sequence[Move], tempering: float
    ) -> Sequence[Sequence[Prediction[FieldSystem]]]:
        """Each fit takes seconds, so there are few."""
        return [list(self.linearize(base).propose_systems())[:FLEXIBLE_COUNT]]

    def compute_length(self, structure: FieldSystem) -> float:
        return sum(term.length for term in structure.coefficients)

    def fit_structures(
        self, structures: Sequence[FieldSystem], warm_start: FieldCandidate, max_costs: Sequence[float]
    ) -> Iterator[FieldCandidate | None]:
        start = warm_start.fit
        for structure in structures:
            solution = self.fitter.fit(start.solution.problem.source, structure.coefficients, start.solution)
            if solution is None:
                yield None
                continue
            # It keeps the tempering of its start, under which it was proposed.
            yield replace(self._build_candidate(replace(start, solution=solution)), tempering=warm_start.tempering)

    def refine_candidate(self, candidate: FieldCandidate) -> FieldCandidate:
        fit, deadline = candidate.fit, self.fitter.deadline
        if fit.is_final:
            return candidate
        # The grid stays as fine as it has been, or a term that only corrects its errors would come and go.
        grid = get_equation_class(fit.solution.problem.source)
        frame = replace_equation_class(self._frame, step=grid.step, space=grid.space)
        conclusion = self.fitter.finalize(frame, candidate.structure.coefficients, fit.conclusion.solution)
        conclusion = conclusion or replace(
            fit.conclusion, solution=fit.solution.solver.finalize(fit.solution, deadline)
        )
        return self._build_candidate(FieldFit(conclusion.solution, conclusion))

    def _build_candidate(self, fit: FieldFit) -> FieldCandidate:
        solution, count = fit.solution, count_values(fit.solution)
        cost = solution.objective + count * math.log1p(_compute_solver_variance(solution)) / 2
        tempering = max(compute_tempering(solution), min(2 * MIN_EFFECTIVE_SAMPLE_SIZE / count, 1.0))
        structure = FieldSystem(self.fitter.get_coefficients(solution))
        return Candidate(structure, fit, cost, self.fitter.compute_length(solution), np.zeros(1, bool), tempering)


def _compute_solver_variance(solution: Solution) -> float:
    """Return it as a fraction of the noise's variance."""
    sds = np.array([np.nanstd(series.values) for series in solution.problem.source.series])
    return float(np.mean((SOLVER_ERROR * sds / [noise.scale for noise in solution.hyperparameters.noise]) ** 2))
