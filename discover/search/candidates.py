"""The one score, and the interface between the search loop and what it searches.

A score is tempering × negative log-likelihood + description length, in nats. It is the negative logarithm of an
unnormalised posterior probability, so lower is better.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from discover.settings import MIN_EFFECTIVE_SAMPLE_SIZE


class Structure(Protocol):
    """Formulas with values for their constants."""

    @property
    def key(self) -> Hashable:
        """Equal for structures that differ only in those values."""


StructureT = TypeVar("StructureT", bound=Structure)
FitT = TypeVar("FitT")


@dataclass(frozen=True, eq=False)
class Candidate(Generic[StructureT, FitT]):
    """A fitted structure. A slot is one of its formulas, such as one equation of a system."""

    structure: StructureT
    fit: FitT
    cost: float  # the negative log-likelihood, up to a constant of the target
    length: float
    lack_of_fit: np.ndarray  # whether each slot leaves more than noise
    tempering: float = 1.0  # the effective sample size of its residuals, over the sample size

    def compute_score(self, tempering: float) -> float:
        return tempering * self.cost + self.length


class Effort(IntEnum):
    """The kinds of move, cheapest first."""

    SIMPLIFY = 0  # drop, specialise or tie terms
    SHARE = 1  # select fluxes for all equations at once
    RECOMBINE = 2  # select among monomials and the terms that have been seen
    SCREEN = 3  # select among the whole catalogue
    COMPOSE = 4  # also search inside the factors
    PYSR = 5


class Move(NamedTuple):
    """A way to propose structures near a candidate. It is made once for each value of `context`."""

    effort: Effort
    slot: int | None = None
    context: Hashable = None


class Prediction(NamedTuple, Generic[StructureT]):
    """A structure, and its predicted score less that of the candidate from which it was proposed."""

    structure: StructureT
    score_change: float


class SearchTarget(ABC, Generic[StructureT, FitT]):
    """A likelihood over structures, with the moves that propose them."""

    is_approximate = False
    """Whether its candidates are expected to leave a pattern in their residuals."""

    adapts_noise = True
    """Whether a candidate's cost depends on the noise of its warm start, until `refine_candidate` gives it its own."""

    @abstractmethod
    def list_initial_candidates(self) -> Sequence[Candidate[StructureT, FitT]]:
        """Return at least one."""

    @abstractmethod
    def list_moves(self, base: Candidate[StructureT, FitT], restart_count: int) -> Iterator[Sequence[Move]]:
        """Yield batches of moves, in the order in which they should be tried.

        `restart_count` rises whenever the incumbent improves so much that earlier moves may give new proposals.
        """

    @abstractmethod
    def propose_structures(
        self, base: Candidate[StructureT, FitT], moves: Sequence[Move], tempering: float
    ) -> Sequence[Sequence[Prediction[StructureT]]]:
        """Return groups of predictions. The best few of each group are fitted, the first group before the others."""

    @abstractmethod
    def compute_length(self, structure: StructureT) -> float:
        """Return the description length."""

    @abstractmethod
    def fit_structures(
        self, structures: Sequence[StructureT], warm_start: Candidate[StructureT, FitT], max_costs: Sequence[float]
    ) -> Iterable[Candidate[StructureT, FitT] | None]:
        """Yield each fit under the noise of `warm_start`, or None. A fit may be abandoned above its maximum cost."""

    def refine_candidate(self, candidate: Candidate[StructureT, FitT]) -> Candidate[StructureT, FitT] | None:
        """Return `candidate` under a noise model of its own, or None if it must not be the answer."""
        return candidate

    def is_overfitted(self, ranked: Sequence[Candidate[StructureT, FitT]]) -> bool:
        """Return whether the first of `ranked` may have white residuals only because it is flexible."""
        return False

    def list_extensions(self, incumbent: Candidate[StructureT, FitT]) -> Iterable[SearchTarget[StructureT, FitT]]:
        """Return targets with further variables, whose scores compare with this one's."""
        return ()

    def build_approximation(
        self, ranked: Sequence[Candidate[StructureT, FitT]]
    ) -> SearchTarget[StructureT, Any] | None:
        """Return the target that ranks laws which are only nearly right, starting from `ranked`, if there is one."""
        return None

    def refit_approximation(self, approximate: Candidate[StructureT, Any]) -> Candidate[StructureT, FitT] | None:
        """Return a candidate of `build_approximation` under this target's likelihood, if that could show it exact."""
        return None

    def should_approximate(self, exact: Candidate[StructureT, FitT], approximate: Candidate[StructureT, Any]) -> bool:
        """Return whether `approximate`, of `build_approximation`, is a better answer than `exact`."""
        return True


def compute_gap(candidate: Candidate[Any, Any], answer: Candidate[Any, Any]) -> float:
    """Return the nats by which `candidate` is behind `answer`, under the tempering of the shorter of the two."""
    tempering = (candidate if candidate.length < answer.length else answer).tempering
    return candidate.compute_score(tempering) - answer.compute_score(tempering)


def select_best(candidates: Iterable[Candidate[StructureT, FitT]]) -> Candidate[StructureT, FitT]:
    """Return the shortest candidate that has the best score under the tempering of its own residuals.

    A long formula can whiten its residuals by following a pattern, and so avoid tempering. It must therefore first
    outscore each shorter one under that one's tempering.
    """
    pool = list(candidates)
    best, tempering = min(pool, key=lambda candidate: candidate.length), 0.0
    while best.tempering > tempering:
        tempering = best.tempering
        best = min(pool, key=lambda candidate: candidate.compute_score(tempering))
    return best


def compute_effective_sample_size(
    sample_count: ArrayLike, autocorrelation: ArrayLike, run_count: int = 1
) -> np.ndarray:
    """Return sample_count * (1 - rho) / (1 + rho) for AR(1) residuals, where rho = max(autocorrelation, 0).

    The result is at least MIN_EFFECTIVE_SAMPLE_SIZE * sqrt(run_count), and at most `sample_count`.
    """
    rho = np.maximum(autocorrelation, 0.0)
    size = np.maximum(sample_count * (1 - rho) / (1 + rho), MIN_EFFECTIVE_SAMPLE_SIZE * run_count**0.5)
    return np.asarray(np.minimum(size, sample_count))


def compute_small_sample_correction(parameter_count: int, sample_count: float) -> float:
    """Return the term in nats that AICc adds to Akaike's criterion."""
    return parameter_count * (parameter_count + 1) / max(sample_count - parameter_count - 1, 1e-3)
