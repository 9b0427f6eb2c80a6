"""A formula for a term that a model leaves open, as a function of its arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from discover.proposal import edits
from discover.search.assessment import build_equation_assessment, is_flexible
from discover.search.candidates import (
    Candidate,
    Effort,
    Move,
    Prediction,
    compute_effective_sample_size,
    compute_gap,
    compute_small_sample_correction,
)
from discover.search.loop import StructureSearch
from discover.search.support import Assessment, classify_support
from discover.settings import (
    APPROXIMATION_MARGIN,
    FLEXIBLE_COUNT,
    MIN_EFFECTIVE_SAMPLE_SIZE,
    MIN_SCORE_IMPROVEMENT,
    MIN_TRUSTED_SAMPLE_COUNT,
    NEGLIGIBLE_ERROR,
    PROPOSAL_COUNT,
)
from discover.symbolic.system import TermSystem
from discover.symbolic.terms import Term
from discover.targets.curve import CurveCandidate, CurveTarget, convert_candidate
from discover.targets.curve_formula import CurveFormula
from discover.targets.regression import RegressionCandidate, RegressionTarget
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.metrics import compute_relative_l2
from pinn.estimation.interfaces import TermRegression
from pinn.formulas.refits import FormulaRefitter


class OpenTermTarget(CurveTarget):
    """`linearized` is the finished search under the second-order model of the term's likelihood."""

    def __init__(
        self,
        refitter: FormulaRefitter,
        name: str,
        curve: TermRegression,
        linearized: StructureSearch,
        fixed: Mapping[str, CurveFormula],
        run_count: int,
    ):
        assert isinstance(linearized.target, RegressionTarget)
        self.regression_target, self._run_count = linearized.target, run_count
        ranked = linearized.rank_candidates()
        # That model ignores how a term acts back on its arguments, so the short laws are refitted whatever it says.
        seeds = [ranked[0], *_select_by_size(ranked, 1), *self._list_binomials()[:2]]
        super().__init__(refitter, name, curve, self._convert(seeds), self._convert(ranked[:PROPOSAL_COUNT]), fixed)

    def _convert(self, candidates: Sequence[RegressionCandidate]) -> list[CurveFormula]:
        distinct = {item.structure.key: item for item in candidates if item.structure.parameter_count}
        return [convert_candidate(self.regression_target, candidate) for candidate in distinct.values()]

    def _fit_linearized(self, systems: Sequence[TermSystem]) -> list[RegressionCandidate]:
        target = self.regression_target
        candidates = filter(None, target.fit_systems(systems, target.regression))
        return sorted(candidates, key=lambda candidate: candidate.compute_score(1.0))

    def _list_binomials(self) -> list[RegressionCandidate]:
        """Return the sums of two monomials up to the second degree, best first."""
        space = self.regression_target.space
        terms = [Term(powers) for powers in space.summands if min(powers) >= 0 and sum(powers) <= 2]
        pairs = itertools.combinations(terms[: PROPOSAL_COUNT // 2], 2)
        return self._fit_linearized([TermSystem.from_equations([dict.fromkeys(pair, 0.0)], {}) for pair in pairs])

    def list_moves(self, base: CurveCandidate, restart_count: int) -> Iterator[Sequence[Move]]:
        yield [Move(Effort.RECOMBINE)]
        yield [Move(Effort.SIMPLIFY, context=base.structure.key)]

    def propose_structures(
        self, base: CurveCandidate, moves: Sequence[Move], tempering: float
    ) -> Sequence[Sequence[Prediction[CurveFormula]]]:
        if moves[0].effort != Effort.SIMPLIFY:
            return super().propose_structures(base, moves, tempering)
        system = _get_system(base.structure)
        unknown_covariance = np.diag(np.full(system.parameter_count, np.inf))
        fluxes = list(system.fluxes.items())
        simpler = [system.with_fluxes(fluxes[:index] + fluxes[index + 1 :]) for index in range(len(fluxes))]
        simpler += edits.list_specializations(system, unknown_covariance)
        return [
            [Prediction(formula, MIN_SCORE_IMPROVEMENT) for formula in self._convert(self._fit_linearized(simpler))]
        ]

    def select_alternatives(self, ranked: Sequence[CurveCandidate]) -> list[CurveCandidate]:
        """The answer with a further constant that hardly changes it is no other law."""
        answer = ranked[0].structure
        values = self.curve.evaluate(answer.formula)
        return [
            other
            for other in super().select_alternatives(ranked)
            if len(other.structure.values) <= len(answer.values)
            or compute_relative_l2(self.curve.evaluate(other.structure.formula), values) > NEGLIGIBLE_ERROR
        ]

    def build_formula_assessment(self, ranked: Sequence[CurveCandidate]) -> Assessment:
        """Assess the first of `ranked` as if it left only noise."""
        if self.is_approximate:
            return Assessment(ambiguities=["they do not single it out"])
        target, sample_count = self.regression_target, self.refitter.effective_sample_size
        (linear,) = self._fit_linearized([_get_system(ranked[0].structure)])
        covariance = target.compute_covariance(linear)
        assessment = build_equation_assessment(
            linear.structure, covariance, [], 0, target.regression, target.space, sample_count
        )
        gaps = [compute_gap(other, ranked[0]) for other in self.select_alternatives(ranked)]
        return replace(assessment, alternative_gaps=gaps)

    def is_overfitted(self, ranked: Sequence[CurveCandidate]) -> bool:
        is_small = self.refitter.effective_sample_size < MIN_TRUSTED_SAMPLE_COUNT
        if not is_small and not is_flexible(_get_system(ranked[0].structure).equations[0]):
            return False
        return classify_support(self.build_formula_assessment(ranked)).mark != "supported"

    def build_approximation(self, ranked: Sequence[CurveCandidate]) -> OpenTermTarget | None:
        if self.is_approximate:
            return None
        linear, approximation = copy(self.regression_target), copy(self)
        tempering = min(MIN_EFFECTIVE_SAMPLE_SIZE / linear.sample_count, 1.0)
        linear.regression = replace(linear.regression, tempering=tempering)
        search = StructureSearch(linear, Deadline())
        search.run(Effort.RECOMBINE)
        short = [*_select_by_size(search.rank_candidates(), FLEXIBLE_COUNT), *self._list_binomials()[:FLEXIBLE_COUNT]]
        known = {candidate.structure.key: candidate for candidate in ranked}
        approximation.is_approximate, approximation.known = True, known
        approximation.seeds = [*(candidate.structure for candidate in ranked), *self._convert(short)]
        approximation.proposals = []
        return approximation

    def should_approximate(self, exact: CurveCandidate, approximate: CurveCandidate) -> bool:
        is_trusted = not exact.lack_of_fit.any() and self.refitter.effective_sample_size >= MIN_TRUSTED_SAMPLE_COUNT
        return not is_trusted or exact.structure.length >= approximate.structure.length + APPROXIMATION_MARGIN

    def compute_length(self, structure: CurveFormula) -> float:
        if not self.is_approximate:
            return structure.length
        space = self.regression_target.space
        length = space.compute_approximate_length(_get_system(structure))
        if not structure.variables:  # the user expects it to depend on something
            length += space.term_length
        return length + compute_small_sample_correction(len(structure.values), self.refitter.effective_sample_size)

    def build_candidate(self, formula: CurveFormula, delta_chi_square: float) -> CurveCandidate:
        """The free curve follows any pattern in the data, so an approximate law gets a noise level of its own."""
        candidate = super().build_candidate(formula, delta_chi_square)
        if not self.is_approximate or not math.isfinite(delta_chi_square):
            return candidate
        count = self.refitter.effective_sample_size
        dof = max(count - len(formula.values), 1.0)
        squares = max(count - self.refitter.count_curve_dof(self.name), 1.0) + max(delta_chi_square, 0.0)
        # What it leaves beyond chance is smooth, so that fraction of the variance is the autocorrelation.
        tempering = float(compute_effective_sample_size(count, 1 - dof / squares, self._run_count)) / count
        cost = count / 2 * math.log(squares / dof)
        return Candidate(formula, delta_chi_square, cost, candidate.length, candidate.lack_of_fit, tempering)


def _get_system(formula: CurveFormula) -> TermSystem:
    assert formula.system is not None
    return formula.system


def _select_by_size(ranked: Sequence[RegressionCandidate], count: int) -> Iterator[RegressionCandidate]:
    """Yield the best `count` with each number of constants, up to one more than the first has."""
    for size in range(1, ranked[0].structure.parameter_count + 2):
        yield from itertools.islice((item for item in ranked if item.structure.parameter_count == size), count)
