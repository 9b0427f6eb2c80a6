"""The one search loop: expand the incumbent, cheap moves first, and fit the best few proposals."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic

from discover.search.candidates import (
    Candidate,
    Effort,
    FitT,
    Move,
    Prediction,
    SearchTarget,
    StructureT,
    compute_gap,
    select_best,
)
from discover.settings import (
    DECISIVE_GAP,
    FIT_MARGIN,
    MAX_FITS_PER_MOVE,
    MAX_SCORE_GAP,
    MAX_SCREENS_PER_SLOT,
    MIN_SCORE_IMPROVEMENT,
    RESTART_GAIN,
)
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress

_SCREENS = (Effort.SCREEN, Effort.COMPOSE)


class StructureSearch(Generic[StructureT, FitT]):
    """The candidates of one target that have been fitted. The incumbent is valid whenever the search is stopped."""

    def __init__(self, target: SearchTarget[StructureT, FitT], deadline: Deadline, progress: Progress = skip_progress):
        self.target, self.deadline, self.progress = target, deadline, progress
        self._pool = {candidate.structure.key: candidate for candidate in target.list_initial_candidates()}
        self.incumbent = select_best(self._pool.values())
        self._restart_count = 0
        self._fitted_at = dict.fromkeys(self._pool, 0)  # the restart count at each structure's last fit
        self._warm_starts: dict[Hashable, Candidate[StructureT, FitT]] = {}  # the start of each structure's last fit
        self._refined: set[Candidate[StructureT, FitT]] = set()
        self._completed_moves: set[Move] = set()
        self._move_counts = Counter[Hashable]()

    def compute_gap(self, candidate: Candidate[StructureT, FitT]) -> float:
        return compute_gap(candidate, self.incumbent)

    def rank_candidates(self) -> list[Candidate[StructureT, FitT]]:
        """Return the incumbent, and then the other candidates in order of their gaps."""
        others = (candidate for candidate in self._pool.values() if candidate is not self.incumbent)
        return [self.incumbent, *sorted(others, key=self.compute_gap)]

    def run(self, max_effort: Effort = Effort.PYSR, max_round_count: float = math.inf) -> None:
        """Make moves up to `max_effort`, until none is left that could change the answer.

        It stops sooner once it has made `max_round_count` rounds of moves for single slots.
        """
        while max_round_count > 0:
            self.deadline.check()
            if (step := next(self._list_pending_moves(max_effort), None)) is None:
                if self.incumbent in self._refined:
                    return
                self._refine_candidate(self.incumbent)
                self._update_incumbent()
                continue
            base, moves = step
            self._completed_moves.update(moves)
            max_round_count -= moves[0].slot is not None
            for move in moves:
                if move.effort in _SCREENS or (move.effort != Effort.SIMPLIFY and base.lack_of_fit.any()):
                    self._move_counts[move.effort in _SCREENS, move.slot] += 1
            self._expand_candidate(base, moves)
            if len(self._pool) > 1:
                self.progress("Searching for equations", 1 - 0.95 ** len(self._completed_moves))

    def _list_pending_moves(self, max_effort: Effort) -> Iterator[tuple[Candidate[StructureT, FitT], list[Move]]]:
        """Yield the incumbent's moves. Then a close runner-up is simplified, which may put it ahead."""
        runners_up = [item for item in self.rank_candidates()[1:3] if self.compute_gap(item) < MAX_SCORE_GAP]
        for base in (self.incumbent, *runners_up):
            limit = max_effort if base is self.incumbent else Effort.SIMPLIFY
            for batch in self.target.list_moves(base, self._restart_count):
                moves = [
                    move
                    for move in batch
                    if move.effort <= limit and move not in self._completed_moves and not self._is_exhausted(move, base)
                ]
                if moves:
                    yield base, moves

    def _is_exhausted(self, move: Move, base: Candidate[StructureT, FitT]) -> bool:
        """Cheap moves are limited only while the fit is poor, when each new term gains something."""
        if move.effort in _SCREENS:
            return self._move_counts[True, move.slot] >= MAX_SCREENS_PER_SLOT
        is_limited = move.effort in (Effort.SHARE, Effort.RECOMBINE) and bool(base.lack_of_fit.any())
        return is_limited and self._move_counts[False, move.slot] >= 2 * MAX_SCREENS_PER_SLOT

    def _expand_candidate(self, base: Candidate[StructureT, FitT], moves: Sequence[Move]) -> None:
        """Fit what promises a gain, and then the close alternatives, unless a large gain has outdated them."""
        groups = self.target.propose_structures(base, moves, self.incumbent.tempering)
        groups = [sorted(group, key=lambda prediction: prediction.score_change) for group in groups if group]
        is_exploring = bool(base.lack_of_fit.any()) and self.target.adapts_noise
        # While the fit is poor, only a gain matters, and no close alternative does.
        fit_count = max(MAX_FITS_PER_MOVE // (3 if is_exploring else 1) // max(len(groups), 1), 2)
        margin = FIT_MARGIN * (2 if base.lack_of_fit.any() else 1)  # the linearisation is then less exact
        best_predicted = min((group[0].score_change for group in groups), default=0.0)
        shortlists = [
            [item for item in group if item.score_change < min(group[0].score_change, 0.0) + margin] for group in groups
        ]
        shortlists = [[item for item in items if self._requires_fit(item, base)][:fit_count] for items in shortlists]
        best_predictions = [items[0] for items in shortlists[:1] if items and items[0].score_change < 0]
        fitted = self._fit_predictions(best_predictions, base)
        if min(map(self.compute_gap, fitted), default=0.0) > min(best_predicted, -MAX_SCORE_GAP) / 2:
            fitted += self._fit_predictions([item for items in shortlists for item in items], base)
        if is_exploring:
            # Under the noise of a poor fit, a good one does not show its advantage.
            for candidate in dict.fromkeys([*sorted(fitted, key=self.compute_gap)[:1], *fitted[:1]]):
                if (refined := self._refine_candidate(candidate)) and self.compute_gap(refined) < 0:
                    break
        self._update_incumbent()

    def _requires_fit(self, prediction: Prediction[StructureT], base: Candidate[StructureT, FitT]) -> bool:
        key = prediction.structure.key
        if key == base.structure.key:  # other constants may reach a better local optimum
            return prediction.score_change < -FIT_MARGIN
        if prediction.score_change < -MAX_SCORE_GAP / 3 and self._warm_starts.get(key) is not base:
            return True  # an earlier fit may have stopped at a local optimum
        return key not in self._fitted_at or (self.target.adapts_noise and self._fitted_at[key] < self._restart_count)

    def _fit_predictions(
        self, predictions: Sequence[Prediction[StructureT]], base: Candidate[StructureT, FitT]
    ) -> list[Candidate[StructureT, FitT]]:
        pending = {
            item.structure.key: item.structure for item in reversed(predictions) if self._requires_fit(item, base)
        }
        structures, tempering = list(pending.values())[::-1], self.incumbent.tempering
        max_score = math.inf if base.lack_of_fit.any() else self.incumbent.compute_score(tempering) + RESTART_GAIN
        max_costs = [(max_score - self.target.compute_length(structure)) / tempering for structure in structures]
        self._fitted_at.update(dict.fromkeys(pending, self._restart_count))
        self._warm_starts.update(dict.fromkeys(pending, base))
        fitted = []
        for candidate in self.target.fit_structures(structures, base, max_costs):
            self.deadline.check()
            if candidate is not None:
                known = self._pool.get(candidate.structure.key)
                if known is None or candidate.cost < known.cost - MIN_SCORE_IMPROVEMENT:
                    self._pool[candidate.structure.key] = candidate
                    fitted.append(candidate)
        return fitted

    def _refine_candidate(self, candidate: Candidate[StructureT, FitT]) -> Candidate[StructureT, FitT] | None:
        refined = self.target.refine_candidate(candidate)
        if refined is None and len(self._pool) > 1:
            del self._pool[candidate.structure.key]
            return None
        refined = self._pool[candidate.structure.key] = refined or candidate
        self._refined.add(refined)
        return refined

    def _update_incumbent(self) -> None:
        """Adopt the best candidate. It gets its own noise first, unless that can hardly differ from the incumbent's."""
        while True:
            best = select_best(self._pool.values())
            gain = -self.compute_gap(best)
            is_similar = abs(gain) < RESTART_GAIN and not (best.lack_of_fit.any() or self.incumbent.lack_of_fit.any())
            if is_similar or best is self.incumbent or best in self._refined:
                break
            self._refine_candidate(best)
        if gain > RESTART_GAIN:
            self._restart_count += 1
            self._fitted_at[best.structure.key] = self._restart_count
        self.incumbent = best

    def add_candidate(self, candidate: Candidate[StructureT, FitT]) -> bool:
        """Add a refined `candidate` from another search, and return whether it has become the incumbent."""
        if self.compute_gap(candidate) >= 0:
            return False
        self._pool[candidate.structure.key] = candidate
        self._refined.add(candidate)
        self._update_incumbent()
        return True

    def is_conclusive(self) -> bool:
        """Return whether the incumbent leaves only noise, and not merely by being flexible."""
        return not self.incumbent.lack_of_fit.any() and not self.target.is_overfitted(self.rank_candidates())


def search_structures(original: StructureSearch[StructureT, Any]) -> StructureSearch[StructureT, Any]:
    """Complete `original`, and return the search whose incumbent is the answer, also on a timeout or Ctrl-C.

    While no law is conclusive, it tries further variables, and then ranks the laws as approximations.
    """
    answer = original
    with original.deadline.stop_on_timeout():
        answer.run()
        if answer.target.is_approximate or answer.is_conclusive():
            return answer
        searches = [original]
        for extension in _search_extensions(searches):
            if answer.compute_gap(extension.incumbent) < 0:
                (answer := extension).run()
                if answer.is_conclusive():
                    break
        else:
            # Under process noise, laws in different variables compare only roughly, so each is ranked once more.
            answer = _select_approximation(searches, answer)
    return answer


def _search_extensions(searches: list[StructureSearch[StructureT, Any]]) -> Iterator[StructureSearch[StructureT, Any]]:
    """Append and yield each search in further variables that beats the first of `searches` after a few moves."""
    original = searches[0]
    for parent in searches:
        trials = [
            StructureSearch(extension, original.deadline, original.progress)
            for extension in parent.target.list_extensions(parent.incumbent)
        ]
        for trial in trials:
            trial.run(Effort.RECOMBINE, max_round_count=2)
        for trial in sorted(trials, key=lambda search: search.incumbent.compute_score(1.0)):
            if parent.compute_gap(trial.incumbent) > 0 and parent.incumbent.lack_of_fit.any():
                trial.run(Effort.SCREEN, max_round_count=1)
            if parent.compute_gap(trial.incumbent) < 0:
                searches.append(trial)
                yield trial


def _select_approximation(
    searches: Sequence[StructureSearch[StructureT, Any]], best_exact: StructureSearch[StructureT, Any]
) -> StructureSearch[StructureT, Any]:
    """Return the best search for approximate laws in the variables of `searches`, or else `best_exact`."""
    approximations = {}
    for exact in searches:
        if (target := exact.target.build_approximation(exact.rank_candidates())) is not None:
            approximation = StructureSearch(target, exact.deadline, exact.progress)
            with exact.deadline.stop_on_timeout():
                is_close = best_exact.compute_gap(exact.incumbent) < DECISIVE_GAP
                approximation.run(Effort.COMPOSE if is_close else Effort.RECOMBINE, math.inf if is_close else 1)
                # The search for short laws may find one that reaches the noise after all.
                has_lack_of_fit = exact.incumbent.lack_of_fit.any()
                candidate = exact.target.refit_approximation(approximation.incumbent) if has_lack_of_fit else None
                if candidate and not candidate.lack_of_fit.any() and exact.add_candidate(candidate):
                    exact.run(Effort.COMPOSE)
                    if exact.is_conclusive():
                        return exact
            approximations[approximation.incumbent] = approximation
    if not approximations:
        return best_exact
    best, exact = approximations[select_best(approximations)], best_exact
    # An approximation replaces a law that reaches the noise only if it has outscored that law.
    keys = {candidate.structure.key for search in approximations.values() for candidate in search.rank_candidates()}
    is_compared = exact.incumbent.lack_of_fit.any() or exact.incumbent.structure.key in keys
    if not (is_compared and exact.target.should_approximate(exact.incumbent, best.incumbent)):
        return exact
    with exact.deadline.stop_on_timeout():
        if (target := best.target.build_approximation(best.rank_candidates())) is not None:
            best = StructureSearch(target, exact.deadline, exact.progress)
            best.run(Effort.RECOMBINE)
    return best
