"""Move the inner constants of many alternative terms off their grids at once, beside the same other terms."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from discover.proposal.batch import TermBatch, pad_rows, split_into_blocks
from discover.proposal.projection import compute_step_fractions
from discover.proposal.regression import Regression
from discover.symbolic.shapes import apply_step
from discover.symbolic.terms import CandidateTerm, Term


def linearize_candidates(regression: Regression, candidates: Sequence[CandidateTerm]) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's values followed by its tangents, shaped (rows, points), and each row's candidate index."""
    batch = TermBatch.from_candidates(regression.points, candidates)
    rows, mask = batch.linearize_candidates(np.arange(len(candidates)), batch.initial_constants)
    return rows, np.nonzero(mask)[0]


def remove_scaling_tangents(rows: np.ndarray) -> None:
    """Subtract from the tangents, which follow the first of `rows`, the part that only rescales the term."""
    values, tangents = rows[..., :1, :], rows[..., 1:, :]
    tangents -= (np.vecdot(tangents, values) / (np.vecdot(values, values) + 1e-300))[..., None] * values


def compute_bases(regression: Regression, candidate_sets: Sequence[Sequence[CandidateTerm]]) -> list[np.ndarray]:
    """Return, for each of `candidate_sets`, orthonormal columns that span its terms and their tangents."""
    # Sets that share a candidate share its dict of constants, so it is evaluated once.
    candidates = {(item.term, id(item.constants)): item for candidate_set in candidate_sets for item in candidate_set}
    if not candidates:
        return [np.zeros((len(regression.target), 0)) for _ in candidate_sets]
    rows, owners = linearize_candidates(regression, list(candidates.values()))
    columns, keys = regression.whiten_to_unit_norm(rows), list(candidates)
    column_indices = defaultdict[tuple[Term, int], list[int]](list)
    for index, owner in enumerate(owners.tolist()):
        column_indices[keys[owner]].append(index)
    bases = []
    for candidate_set in candidate_sets:
        indices = [index for term, constants in candidate_set for index in column_indices[term, id(constants)]]
        bases.append(np.linalg.qr(columns[:, indices])[0])
    return bases


class _Iterates:
    """The Gauss-Newton state of every term in `batch`, one row each.

    A term's best `constants` so far take its `gains` off the sum of squares. Its next trial is `steps` away from them,
    and `predicted_gains` is the gain that is predicted there.
    """

    def __init__(self, batch: TermBatch):
        self.is_log_scaled = batch.is_log_scaled
        self.constants, self.steps = batch.initial_constants.copy(), np.zeros(batch.is_log_scaled.shape)
        self.gains, self.predicted_gains = np.full((2, len(self.steps)), -np.inf)

    def compute_trials(self, indices: np.ndarray) -> np.ndarray:
        return apply_step(self.constants[indices], self.steps[indices], self.is_log_scaled[indices])

    def update(self, indices: np.ndarray, trials: np.ndarray, grams: np.ndarray, moments: np.ndarray) -> None:
        """Accept or reject `trials`, given the normal equations of each term's values and tangents there."""
        gains = moments[:, 0] ** 2 / (grams[:, 0, 0] + 1e-300)
        is_accepted = np.isfinite(grams.sum(axis=(1, 2))) & (gains > self.gains[indices])
        rejected, accepted = indices[~is_accepted], indices[is_accepted]
        self.steps[rejected] /= 3
        self.predicted_gains[rejected] = (self.gains[rejected] + self.predicted_gains[rejected]) / 2

        trials, grams, moments, gains = (
            trials[is_accepted],
            grams[is_accepted],
            moments[is_accepted],
            gains[is_accepted],
        )
        grams += (1e-12 * grams + 1e-300) * np.eye(grams.shape[1])
        solutions = np.linalg.solve(grams, moments[..., None])[..., 0]
        steps = np.zeros(trials.shape)
        steps[:, : grams.shape[1] - 1] = solutions[:, 1:] / solutions[:, :1]
        if not np.isfinite(steps).all():
            steps = np.nan_to_num(steps)
        fractions = compute_step_fractions(steps, trials, self.is_log_scaled[accepted])
        self.constants[accepted], self.gains[accepted], self.steps[accepted] = trials, gains, fractions[:, None] * steps
        self.predicted_gains[accepted] = gains + fractions * (2 - fractions) * (np.vecdot(solutions, moments) - gains)


class RefinementGroup(NamedTuple):
    """Alternative `candidates` beside the same orthonormal `basis`.

    A term is dropped once its cost plus length is predicted to stay above `max_score`.
    """

    candidates: Sequence[CandidateTerm]
    basis: np.ndarray
    max_score: float = np.inf


def refine_groups(
    regression: Regression,
    groups: Sequence[RefinementGroup],
    compute_length: Callable[[Term], float],
    survivor_counts: Sequence[int],
) -> list[list[CandidateTerm]]:
    """Return each group's candidates after Gauss-Newton steps, best first.

    `survivor_counts` gives, for each step, how many candidates of each group go on to the next.
    """
    candidates = [candidate for group in groups for candidate in group.candidates]
    batch = TermBatch.from_candidates(regression.points, candidates)
    iterates, lengths = _Iterates(batch), np.array([compute_length(term) for term, _ in candidates])
    group_indices = np.repeat(np.arange(len(groups)), [len(group.candidates) for group in groups])
    targets = [regression.target - group.basis @ (regression.target @ group.basis) for group in groups]
    totals = np.array([target @ target for target in targets])[group_indices]
    active = [np.flatnonzero(group_indices == index) for index in range(len(groups))]
    dropped: list[list[int]] = [[] for _ in groups]
    for step, count in enumerate(survivor_counts):
        if not any(map(len, active)):
            break
        indices = np.concatenate(active)
        for block in split_into_blocks(len(indices), (1 + batch.is_log_scaled.shape[1]) * regression.points.shape[1]):
            trials = iterates.compute_trials(indices[block])
            rows, mask = batch.linearize_candidates(indices[block], trials)
            columns = pad_rows(regression.whiten(rows).T, mask)
            remove_scaling_tangents(columns)
            moments, end = np.empty(mask.shape), 0
            for index, candidate_count in Counter(group_indices[indices[block]].tolist()).items():
                start, end = end, end + candidate_count
                stacked, basis = columns[start:end].reshape(-1, columns.shape[2]), groups[index].basis
                stacked -= (stacked @ basis) @ basis.T
                moments[start:end] = (stacked @ targets[index]).reshape(candidate_count, -1)
            iterates.update(indices[block], trials, columns @ columns.mT, moments)
        costs = regression.compute_cost(np.maximum(totals - iterates.predicted_gains, 1e-13 * totals))
        scores = np.where(np.isnan(costs), np.inf, costs) + lengths
        for index, group in enumerate(groups):
            ranked = active[index][scores[active[index]].argsort(kind="stable")]
            if step:
                ranked = ranked[scores[ranked] <= group.max_score]
            active[index], dropped[index] = ranked[:count], ranked[count : survivor_counts[0]].tolist() + dropped[index]

    def build_candidate(index: int) -> CandidateTerm:
        return CandidateTerm(candidates[index].term, batch.unpack_constants(index, iterates.constants[index]))

    return [
        [build_candidate(index) for index in (*remaining.tolist(), *eliminated) if iterates.gains[index] > -np.inf]
        for remaining, eliminated in zip(active, dropped, strict=True)
    ]
