"""What the targets whose structures are systems of terms have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from discover.proposal.pysr_terms import PysrTerms
from discover.search.assessment import (
    Alternative,
    build_equation_assessment,
    build_probe_points,
    compute_distance,
    is_flexible,
    is_only_positive_law,
    select_alternatives,
)
from discover.search.candidates import Candidate, Effort, FitT, Move, Prediction, SearchTarget, compute_gap
from discover.search.support import Assessment, classify_support
from discover.settings import APPROXIMATION_MARGIN, FIT_MARGIN, MIN_TRUSTED_SAMPLE_COUNT, NEGLIGIBLE_ERROR
from discover.symbolic.system import TermSystem
from discover.targets.term_proposer import Linearization, Neighbourhood, Predictions, TermProposer
from dynamics.runtime.deadline import Deadline


class TermTarget(SearchTarget[TermSystem, FitT]):
    """The data have `sample_count` rows, and `measurement_count` values."""

    def __init__(self, proposer: TermProposer, deadline: Deadline, sample_count: float, measurement_count: float):
        self.proposer, self.space, self.deadline = proposer, proposer.space, deadline
        self.sample_count, self.measurement_count = sample_count, measurement_count

    @abstractmethod
    def linearize(self, candidate: Candidate[TermSystem, FitT]) -> Linearization: ...

    @abstractmethod
    def compute_covariance(self, candidate: Candidate[TermSystem, FitT]) -> np.ndarray:
        """Return that of the parameters, before tempering."""

    @abstractmethod
    def list_pysr_searches(
        self, base: Candidate[TermSystem, FitT], moves: Sequence[Move]
    ) -> Sequence[Callable[[], PysrTerms]]: ...

    def list_moves(self, base: Candidate[TermSystem, FitT], restart_count: int) -> Iterator[Sequence[Move]]:
        return self.proposer.list_moves(base, restart_count)

    def build_neighbourhood(self, base: Candidate[TermSystem, FitT], tempering: float) -> Neighbourhood:
        return Neighbourhood(base, self.linearize(base), self.compute_covariance(base), tempering, self.compute_length)

    def propose_structures(
        self, base: Candidate[TermSystem, FitT], moves: Sequence[Move], tempering: float
    ) -> Sequence[Predictions]:
        if moves[0].effort == Effort.PYSR:
            self.proposer.run_pysr(base.structure, self.list_pysr_searches(base, moves), self.deadline)
        near = self.build_neighbourhood(base, tempering)
        system, probes = base.structure, build_probe_points(near.linearization.points)
        values = system.evaluate(probes)

        def is_distinct(other: TermSystem, slot: int) -> bool:
            if other.equations[slot].keys() == system.equations[slot].keys():
                return False
            if self.space.state_count and is_only_positive_law(other, system, slot, near.linearization.points):
                return True
            return compute_distance(other.evaluate_equation(slot, probes), values[slot]) >= NEGLIGIBLE_ERROR

        def is_relevant(prediction: Prediction[TermSystem]) -> bool:
            """A longer system that is no better, and hardly differs, would not count as an alternative."""
            other = prediction.structure
            if not 0 < prediction.score_change < FIT_MARGIN or other.parameter_count <= system.parameter_count:
                return True
            return any(is_distinct(other, slot) for slot in self.proposer.slots)

        return [list(filter(is_relevant, group)) for group in self.proposer.propose_structures(near, moves)]

    def list_alternatives(self, ranked: Sequence[Candidate[TermSystem, FitT]]) -> list[Alternative]:
        """Return all of `ranked` but the first, with their gaps behind it."""
        return [Alternative(candidate.structure, compute_gap(candidate, ranked[0])) for candidate in ranked[1:]]

    def build_equation_assessment(
        self, ranked: Sequence[Candidate[TermSystem, FitT]], slot: int
    ) -> tuple[Assessment, list[Alternative]]:
        """Assess one equation of the first of `ranked` as if it left only noise, and return its alternatives too."""
        answer, linearization = ranked[0], self.linearize(ranked[0])
        alternatives = select_alternatives(
            answer.structure, self.list_alternatives(ranked), slot, linearization.points, self.space.state_count > 0
        )
        if slot not in self.proposer.slots:
            return Assessment(), alternatives
        covariance = self.compute_covariance(answer) / answer.tempering
        regression = linearization.build_regression(slot)
        assessment = build_equation_assessment(
            answer.structure, covariance, alternatives, slot, regression, self.space, self.measurement_count
        )
        return assessment, alternatives

    def is_overfitted(self, ranked: Sequence[Candidate[TermSystem, FitT]]) -> bool:
        is_small = self.sample_count < MIN_TRUSTED_SAMPLE_COUNT
        slots = (slot for slot in self.proposer.slots if is_small or is_flexible(ranked[0].structure.equations[slot]))
        return any(
            classify_support(self.build_equation_assessment(ranked, slot)[0]).mark != "supported" for slot in slots
        )

    def is_much_shorter(self, approximate: Candidate[TermSystem, Any], exact: Candidate[TermSystem, FitT]) -> bool:
        """Return whether `exact`, whose residuals are white, should yield to `approximate`."""
        if approximate.structure.key == exact.structure.key:
            return False
        if self.sample_count < MIN_TRUSTED_SAMPLE_COUNT:
            return approximate.structure.parameter_count <= exact.structure.parameter_count
        return exact.length >= approximate.length + APPROXIMATION_MARGIN
