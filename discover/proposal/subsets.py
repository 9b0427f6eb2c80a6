"""Best subsets of regression columns, by a beam search that sweeps up and down in size on the Gram matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from discover.settings import BEAM_WIDTHS

_ROUNDING = 1e-12  # of a unit column's square: below this, the Gram matrix holds only rounding error

Subset = tuple[int, ...]


@dataclass(frozen=True)
class Regressors:
    """`values` (rows, columns) have unit norm. Columns of one group differ only in their inner constants."""

    values: np.ndarray
    lengths: np.ndarray
    groups: np.ndarray
    constant_counts: np.ndarray
    is_positive: np.ndarray | None = None  # whether each column's coefficient must be positive

    @staticmethod
    def from_columns(values: np.ndarray, lengths: np.ndarray, is_positive: np.ndarray | None = None) -> Regressors:
        """Return columns that have no inner constants."""
        return Regressors(values, lengths, np.arange(len(lengths)), np.zeros(len(lengths), int), is_positive)


@dataclass(frozen=True)
class _Level:
    members: np.ndarray  # (subsets, size)
    scores: np.ndarray


class SubsetSearch:
    """Minimise `cost(sum of squares)` plus the members' lengths, keeping one subset for each choice of groups."""

    def __init__(self, columns: Regressors, target: np.ndarray, cost: Callable[[np.ndarray], np.ndarray]):
        # Members are indices into the columns sorted by group, which makes each group a contiguous range.
        self.group_order = np.argsort(columns.groups, kind="stable")
        self.columns, groups = columns.values.T[self.group_order], columns.groups[self.group_order]
        self.moments = self.columns @ target
        # Only the rows of columns that enter a subset are needed, which are few.
        self._gram_rows, self._row_indices = np.empty((0, len(groups))), np.full(len(groups), -1)
        self.total, self.cost = float(target @ target), cost
        self.lengths, self.constant_counts = (
            columns.lengths[self.group_order],
            columns.constant_counts[self.group_order],
        )
        self.is_positive = None if columns.is_positive is None else columns.is_positive[self.group_order]
        self.hashes = np.random.default_rng(0).integers(2**55, size=len(groups))[groups]
        _, self.group_starts, self.group_sizes = np.unique(groups, True, return_counts=True)
        self.levels = {0: _Level(np.zeros((1, 0), int), self._compute_cost(np.array([self.total])))}

    def run(self, seeds: Iterable[Subset], max_size: int) -> list[Subset]:
        """Return the best subsets of each promising size up to `max_size`. Each of `seeds` is pruned backwards."""
        sorted_indices = np.argsort(self.group_order)
        self._prune_seeds([sorted_indices[list(seed)] for seed in seeds], max_size)
        expanded: dict[tuple[int, int], np.ndarray] = {}

        def expand_level(size: int, change: int) -> None:
            members = self.levels[size].members
            # The same parents would give the same subsets again.
            if (size, change) not in expanded or not np.array_equal(expanded[size, change], members):
                expanded[size, change] = members
                self._merge(*(self._add_member(members) if change > 0 else self._drop_member(members)[:2]))

        for _ in range(2 if len(self.lengths) else 0):
            size = 0
            while size < min(max_size, self._find_best_size() + 2) and size in self.levels:
                expand_level(size, 1)
                size += 1
            for size in sorted(self.levels.keys() - {0, 1}, reverse=True):
                expand_level(size, -1)
        best_size = self._find_best_size()
        levels = [level for size, level in self.levels.items() if size <= best_size + 1]
        return [tuple(members) for level in levels for members in self.group_order[level.members].tolist()]

    def swap_members(self) -> None:
        """Replace one or two members of the best subset by any others, for as long as that gains.

        A sweep misses this if the subset without them is too poor to stay in its beam.
        """
        previous = None
        while (size := self._find_best_size()) > 1:
            best = self.levels[size].members[self.levels[size].scores.argmin()]
            if previous is not None and np.array_equal(best, previous):
                return
            previous = best
            for count in (1, 2):
                members = np.array(list(itertools.combinations(best, size - count)), int)
                for _ in range(count):
                    members, scores = self._add_member(members)
                    self._merge(members, scores)
                    if not len(members := members[np.isfinite(scores)]):
                        break

    def list_best_subsets(self, count: int) -> list[list[int]]:
        """Return the `count` best subsets that `run` has seen, best first."""
        entries = [
            entry
            for level in self.levels.values()
            for entry in zip(level.scores.tolist(), self.group_order[level.members].tolist(), strict=True)
        ]
        return [members for _, members in sorted(entries)[:count]]

    def _prune_seeds(self, seeds: list[np.ndarray], max_size: int) -> None:
        """Drop each seed's least useful member until none is left, and merge every subset up to `max_size`.

        All seeds that have reached one size are pruned together.
        """
        # The order of `levels` breaks ties between sizes: it is the order in which the seeds, one by one, reach them.
        sizes = dict.fromkeys([0, *(size for seed in seeds for size in range(len(seed), 0, -1))])
        for size in range(max(sizes), 0, -1):
            indices = [index for index, seed in enumerate(seeds) if len(seed) == size]
            members = np.array([seeds[index] for index in indices])
            children, scores, squares = self._drop_member(members)
            if size <= max_size:
                self._merge(members, self._compute_cost(squares) + self.lengths[members].sum(axis=1))
            for row, position in enumerate(scores.reshape(-1, size).argmin(axis=1).tolist()):
                seeds[indices[row]] = children[row * size + position]
        self.levels = {size: self.levels[size] for size in sizes if size in self.levels}

    def _find_best_size(self) -> int:
        return min(self.levels, key=lambda size: self.levels[size].scores.min())

    def _merge(self, members: np.ndarray, scores: np.ndarray) -> None:
        if present := self.levels.get(members.shape[1]):
            members, scores = np.vstack([present.members, members]), np.concatenate([present.scores, scores])
        order = np.argsort(scores, kind="stable")
        order = order[np.isfinite(scores[order])]
        order = order[np.sort(np.unique(self.hashes[members[order]].sum(axis=1), return_index=True)[1])]
        if self.is_positive is not None and members.shape[1] and len(order):
            inverse_factors, coordinates, _ = self._factorize(members[order])
            is_negative = np.einsum("bji,bj->bi", inverse_factors, coordinates) < 0
            order = order[~(is_negative & self.is_positive[members[order]]).any(axis=1)]
        beams = np.minimum(self.constant_counts[members[order]].sum(axis=1), len(BEAM_WIDTHS) - 1)
        kept = np.concatenate([order[beams == beam][:width] for beam, width in enumerate(BEAM_WIDTHS)])
        if len(kept):
            self.levels[members.shape[1]] = _Level(members[kept], scores[kept])

    def _get_gram_rows(self, members: np.ndarray) -> np.ndarray:
        """Return rows of the Gram matrix, among which `_row_indices` locates at least those of `members`."""
        missing = np.unique(members[self._row_indices[members] < 0])
        if len(missing):
            start = self._row_indices.max() + 1
            if (end := start + len(missing)) > len(self._gram_rows):
                grown = np.empty((min(4 * end, len(self.columns)), len(self.columns)))
                grown[:start] = self._gram_rows[:start]
                self._gram_rows = grown
            self._gram_rows[start:end] = self.columns[missing] @ self.columns.T
            self._row_indices[missing] = np.arange(start, end)
        return self._gram_rows

    def _factorize(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each subset's inverse Cholesky factor, the target in its basis, and the residual sum of squares."""
        grams = self._get_gram_rows(members)[self._row_indices[members][:, :, None], members[:, None]]
        grams += 0.1 * _ROUNDING * np.eye(members.shape[1])
        inverse_factors = np.linalg.inv(np.linalg.cholesky(grams))
        coordinates = np.einsum("bij,bj->bi", inverse_factors, self.moments[members])
        return inverse_factors, coordinates, self.total - (coordinates**2).sum(axis=1)

    def _compute_cost(self, squares: np.ndarray) -> np.ndarray:
        return self.cost(np.maximum(squares, _ROUNDING * self.total))

    def _add_member(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inverse_factors, coordinates, squares = self._factorize(members)
        projections = inverse_factors @ self._gram_rows[self._row_indices[members]]
        norms = 1 - np.einsum("bim,bim->bm", projections, projections)
        correlations = self.moments - (coordinates[:, None] @ projections)[:, 0]
        gains = correlations**2 / np.maximum(norms, _ROUNDING)
        gains[norms < 10 * _ROUNDING] = -np.inf
        if self.is_positive is not None:
            gains[(correlations < 0) & self.is_positive] = -np.inf
        representatives = self.group_starts
        scores = self._compute_cost(squares[:, None] - np.maximum.reduceat(gains, self.group_starts, axis=1))
        scores = (scores + self.lengths[representatives] + self.lengths[members].sum(axis=1)[:, None]).ravel()
        beams = np.minimum(
            self.constant_counts[members].sum(axis=1)[:, None] + self.constant_counts[representatives],
            len(BEAM_WIDTHS) - 1,
        ).ravel()
        chosen = []
        for beam, width in enumerate(BEAM_WIDTHS):
            in_beam = np.flatnonzero(beams == beam)
            chosen.append(
                in_beam[np.argpartition(scores[in_beam], 4 * width)[: 4 * width]]
                if len(in_beam) > 4 * width
                else in_beam
            )
        best = np.concatenate(chosen)
        parents, groups = np.divmod(best, len(representatives))
        grids = self.group_starts[groups, None] + np.minimum(
            np.arange(self.group_sizes.max()), self.group_sizes[groups, None] - 1
        )
        added = grids[np.arange(len(best)), gains[parents[:, None], grids].argmax(axis=1)]
        return np.column_stack([members[parents], added]), scores[best]

    def _drop_member(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each subset less each member in turn, their scores, and the given subsets' sums of squares."""
        inverse_factors, coordinates, squares = self._factorize(members)
        losses = np.einsum("bji,bj->bi", inverse_factors, coordinates) ** 2 / (inverse_factors**2).sum(axis=1)
        lengths = self.lengths[members]
        scores = self._compute_cost(squares[:, None] + losses) + lengths.sum(axis=1)[:, None] - lengths
        count, size = members.shape
        rest = np.broadcast_to(members[:, None], (count, size, size))[:, ~np.eye(size, dtype=bool)]
        return rest.reshape(count * size, size - 1), scores.ravel(), squares
