"""Least squares with a bordered banded matrix, by a frontal QR factorisation.

Rows are processed in steps, in order of time. A column enters the front at the first step that references it and is
eliminated at the last, so the cost is linear in the step count. Givens rotations, unlike the normal equations, keep
full accuracy when the physics rows have 1e8 times the weight of the data, and the data 1e8 times that of the prior.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import uint64

from dynamics.linalg.givens import BATCH_ROW_COUNT, insert_rows_by_givens
from dynamics.runtime.compilation import compile_kernel

_EMPTY = np.empty(0)


@dataclass(frozen=True)
class Block:
    """The position of a stack of equal-sized dense submatrices. Its values have shape (count, rows, columns + 1)."""

    columns: np.ndarray  # (submatrices, columns): the column indices of each submatrix
    steps: np.ndarray  # (submatrices,): the step at which each submatrix is processed


class EliminationPlan:
    """The elimination order for `blocks` in a matrix with `size` columns.

    The columns in `last_columns` are eliminated last, in the given order.
    """

    def __init__(self, blocks: Sequence[Block], size: int, last_columns: np.ndarray | None = None):
        step_count = 1 + max(int(block.steps.max(initial=0)) for block in blocks)
        first_step, last_step = np.full(size, step_count - 1), np.zeros(size, int)
        for block in blocks:
            np.minimum.at(first_step, block.columns, block.steps[:, None])
            np.maximum.at(last_step, block.columns, block.steps[:, None])
        last_step = np.maximum(first_step, last_step)
        tie_break = np.arange(size)
        if last_columns is not None:
            last_step[last_columns] = step_count - 1
            tie_break[last_columns] = size + np.arange(len(last_columns))
        order = np.lexsort((tie_break, last_step))
        rank = np.argsort(order)
        lifetimes = last_step - first_step + 1  # the number of steps for which each column is in the front
        entry_steps = np.arange(lifetimes.sum()) - np.repeat(np.cumsum(lifetimes) - lifetimes - first_step, lifetimes)
        keys = np.sort(entry_steps * size + np.repeat(rank, lifetimes))

        self.size = size
        self.front = order[keys % size]  # the columns in the front of each step, concatenated
        self.front_starts = np.searchsorted(keys, np.arange(step_count + 1) * size)  # of each step in `front`
        self.eliminated_counts = np.bincount(last_step, minlength=step_count)
        # For each entry of `front`, the index of its column within the front of the next step.
        self.next_slot = np.searchsorted(keys, keys + size) - self.front_starts[keys // size + 1]
        # For each step, the index of its first value in `Factorization.rows`.
        self.offsets = np.r_[0, np.cumsum(self.eliminated_counts * (np.diff(self.front_starts) + 1))]
        self.blocks = tuple(blocks)
        self.slots = [
            np.searchsorted(keys, block.steps[:, None] * size + rank[block.columns])
            - self.front_starts[block.steps, None]
            for block in blocks
        ]
        self._flat_slots = np.concatenate([slots.ravel() for slots in self.slots])
        self._submatrix_indices: dict[tuple[int, ...], np.ndarray] = {}  # by the row count of each block

    def factorize(
        self, values: Sequence[np.ndarray | None], ridge: np.ndarray | None = None, base: Factorization | None = None
    ) -> Factorization:
        """Factorise to minimise |A x + b|² + |ridge x|², plus the sum of squares of `base`.

        `values` has an item for each block: None to omit it, or an array whose last column is its part of b. `base`
        is a factorisation of other rows by this plan, and may be singular. It has only one row for each column, so
        it saves most of the work when few of the rows change.
        """
        row_counts = tuple([0 if block is None else block.shape[1] for block in values])
        if row_counts not in self._submatrix_indices:
            self._submatrix_indices[row_counts] = self._index_submatrices(row_counts)
        rows = np.empty(self.offsets[-1])
        cost, log_determinant = _factorize_fronts(
            self._layout,
            self._submatrix_indices[row_counts],
            self._flat_slots,
            np.concatenate([block.ravel() for block in values if block is not None]),
            _EMPTY if ridge is None else ridge,
            _EMPTY if base is None else base.rows,
            rows,
        )
        return Factorization(self, rows, cost if base is None else cost + base.cost, log_determinant)

    @property
    def _layout(self) -> tuple[np.ndarray, ...]:
        return self.front, self.front_starts, self.eliminated_counts, self.next_slot, self.offsets

    def _index_submatrices(self, block_row_counts: Sequence[int]) -> np.ndarray:
        """Return (step, row count, column count, slot offset, value offset) for each submatrix, sorted by step."""
        submatrix_counts = [len(block.steps) for block in self.blocks]
        row_counts = np.repeat(block_row_counts, submatrix_counts)
        column_counts = np.repeat([block.columns.shape[1] for block in self.blocks], submatrix_counts)
        steps = np.concatenate([block.steps for block in self.blocks])
        sizes = row_counts * (column_counts + 1)
        submatrices = np.column_stack(
            [steps, row_counts, column_counts, np.cumsum(column_counts) - column_counts, np.cumsum(sizes) - sizes]
        )
        return submatrices[np.argsort(steps, kind="stable")]


@dataclass(frozen=True)
class Factorization:
    plan: EliminationPlan
    rows: np.ndarray  # of R, step by step, each followed by its right-hand side
    cost: float  # the minimum sum of squares
    log_determinant: float  # of RᵀR

    def solve(self) -> np.ndarray:
        """Return the x that minimises the sum of squares."""
        result = np.zeros((self.plan.size, 1))
        _solve_triangular(self.plan._layout, self.rows, result, 1.0)
        return result[:, 0]

    def get_marginal_rows(self, column_count: int) -> np.ndarray:
        """Return the rows of R, with their right-hand side, of the marginal problem in the last columns."""
        last_step_rows = self.rows[self.plan.offsets[-2] :].reshape(self.plan.eliminated_counts[-1], -1)
        return last_step_rows[-column_count:, -column_count - 1 :]

    def compute_covariance_root(self, columns: np.ndarray) -> np.ndarray:
        """Return S, of shape (size, len(columns)), such that SᵀS is the submatrix of (RᵀR)⁻¹ for `columns`."""
        root = np.zeros((self.plan.size, len(columns)))
        root[columns, np.arange(len(columns))] = 1.0
        _solve_transposed(self.plan._layout, self.rows, root)
        return root

    def compute_covariance_columns(self, columns: np.ndarray) -> np.ndarray:
        """Return these `columns` of (RᵀR)⁻¹, with shape (size, len(columns))."""
        result = self.compute_covariance_root(columns)
        _solve_triangular(self.plan._layout, self.rows, result, 0.0)
        return result

    def compute_block_covariance_roots(self) -> np.ndarray:
        """Return, for each submatrix of the first block, S such that SᵀS is the covariance of its columns.

        The first block must have one submatrix per step.
        """
        slots = self.plan.slots[0]
        result = np.zeros((len(slots), slots.shape[1], slots.shape[1]))
        _compute_covariance_roots(self.plan._layout, self.rows, slots, np.argsort(self.plan.blocks[0].steps), result)
        return result


@compile_kernel()
def _factorize_fronts(
    layout: tuple[np.ndarray, ...],
    submatrices: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    ridge: np.ndarray,
    base_rows: np.ndarray,
    rows: np.ndarray,
) -> tuple[float, float]:
    """Write the rows of R to `rows`, and return the minimum sum of squares and the log-determinant of RᵀR.

    `base_rows` are those of an earlier R. They and `ridge` may be empty.
    """
    front, front_starts, eliminated_counts, next_slot, offsets = layout
    max_width = 0
    for step in range(len(eliminated_counts)):
        max_width = max(max_width, front_starts[step + 1] - front_starts[step] + 1)
    triangle, next_triangle = np.zeros((max_width, max_width)), np.zeros((max_width, max_width))
    batch = np.zeros((BATCH_ROW_COUNT + 2 * max_width, max_width))  # with space for the base's rows and the ridge
    index, log_determinant, cost = 0, 0.0, 0.0
    for step in range(len(eliminated_counts)):
        front_start, width = front_starts[step], front_starts[step + 1] - front_starts[step]
        row_length, row_count = uint64(width + 1), np.intp(0)
        while index < len(submatrices) and submatrices[index, 0] == step:
            column_count, slot_offset, value_offset = (
                submatrices[index, 2],
                submatrices[index, 3],
                submatrices[index, 4],
            )
            for _ in range(submatrices[index, 1]):
                if row_count == BATCH_ROW_COUNT:
                    insert_rows_by_givens(triangle, batch, row_count, width + 1)
                    row_count = np.intp(0)
                batch[row_count, :width] = 0.0
                for j in range(column_count):
                    batch[row_count, slots[slot_offset + j]] += values[value_offset + j]
                batch[row_count, width] = values[value_offset + column_count]
                value_offset += column_count + 1
                row_count += 1
            index += 1
        for i in range(eliminated_counts[step]):
            if len(base_rows):
                row_offset = uint64(offsets[step] + i * (width + 1))
                for j in range(row_length):
                    batch[row_count, j] = base_rows[row_offset + j]
                row_count += 1
            if len(ridge) and ridge[front[front_start + i]]:
                batch[row_count, : width + 1] = 0.0
                batch[row_count, i] = ridge[front[front_start + i]]
                row_count += 1
        insert_rows_by_givens(triangle, batch, row_count, width + 1)
        for i in range(eliminated_counts[step]):
            log_determinant += 2 * np.log(abs(triangle[i, i]))
            row_offset = uint64(offsets[step] + i * (width + 1))
            for j in range(row_length):
                rows[row_offset + j] = triangle[i, j]
        cost += triangle[width, width] ** 2
        if step + 1 < len(eliminated_counts):
            next_width = front_starts[step + 2] - front_starts[step + 1]
            next_triangle[: next_width + 1, : next_width + 1] = 0.0
            for i in range(eliminated_counts[step], width):
                next_row = next_slot[front_start + i]
                for j in range(uint64(i), uint64(width)):
                    next_triangle[next_row, uint64(next_slot[uint64(front_start) + j])] = triangle[i, j]
                next_triangle[next_row, next_width] = triangle[i, width]
            triangle, next_triangle = next_triangle, triangle
    return cost, log_determinant


@compile_kernel()
def _solve_triangular(
    layout: tuple[np.ndarray, ...], rows: np.ndarray, right_hand_sides: np.ndarray, rhs_weight: float
) -> None:
    """Solve R x = right_hand_sides - rhs_weight * (the right-hand side stored in `rows`) in place."""
    front, front_starts, eliminated_counts, _, offsets = layout
    for step in range(len(eliminated_counts) - 1, -1, -1):
        front_start, width = front_starts[step], front_starts[step + 1] - front_starts[step]
        for i in range(eliminated_counts[step] - 1, -1, -1):
            row_offset = offsets[step] + i * (width + 1)
            for column in range(right_hand_sides.shape[1]):
                total = right_hand_sides[front[front_start + i], column] - rhs_weight * rows[row_offset + width]
                for j in range(i + 1, width):
                    total -= rows[row_offset + j] * right_hand_sides[front[front_start + j], column]
                right_hand_sides[front[front_start + i], column] = total / rows[row_offset + i]


@compile_kernel()
def _solve_transposed(layout: tuple[np.ndarray, ...], rows: np.ndarray, right_hand_sides: np.ndarray) -> None:
    """Solve Rᵀ x = right_hand_sides in place."""
    front, front_starts, eliminated_counts, _, offsets = layout
    for step in range(len(eliminated_counts)):
        front_start, width = front_starts[step], front_starts[step + 1] - front_starts[step]
        for i in range(eliminated_counts[step]):
            row_offset = offsets[step] + i * (width + 1)
            for column in range(right_hand_sides.shape[1]):
                value = right_hand_sides[front[front_start + i], column] / rows[row_offset + i]
                right_hand_sides[front[front_start + i], column] = value
                for j in range(i + 1, width):
                    right_hand_sides[front[front_start + j], column] -= rows[row_offset + j] * value


@compile_kernel()
def _compute_covariance_roots(
    layout: tuple[np.ndarray, ...],
    rows: np.ndarray,
    slots: np.ndarray,
    submatrix_by_step: np.ndarray,
    result: np.ndarray,
) -> None:
    """Fill `result` by Takahashi's recurrence in square-root form. A row of `root` is an independent error source."""
    _, front_starts, eliminated_counts, next_slot, offsets = layout
    next_root = np.zeros((0, 0))
    for step in range(len(eliminated_counts) - 1, -1, -1):
        front_start, width, eliminated_count = (
            front_starts[step],
            front_starts[step + 1] - front_starts[step],
            eliminated_counts[step],
        )
        root, batch = np.zeros((width, width)), np.zeros((len(next_root), width))
        for source in range(len(next_root)):
            for j in range(eliminated_count, width):
                batch[source, j] = next_root[source, next_slot[front_start + j]]
        insert_rows_by_givens(root, batch, len(batch), width)
        submatrix, batch = submatrix_by_step[step], np.empty((width, slots.shape[1]))
        for source in range(width):
            for i in range(eliminated_count - 1, -1, -1):
                row_offset = offsets[step] + i * (width + 1)
                total = 1.0 if i == source else 0.0
                for j in range(i + 1, width):
                    total -= rows[row_offset + j] * root[source, j]
                root[source, i] = total / rows[row_offset + i]
            for j in range(slots.shape[1]):
                batch[source, j] = root[source, slots[submatrix, j]]
        insert_rows_by_givens(result[submatrix], batch, width, slots.shape[1])
        next_root = root
