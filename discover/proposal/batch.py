"""Evaluate many sets of terms together, with one NumPy call for all the constants of each shape.

On a few hundred points, a NumPy call costs more than its arithmetic.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from discover.symbolic.shapes import Shape
from discover.symbolic.terms import CandidateTerm, Constants, Factor, Term, evaluate_monomial

BLOCK_SIZE = 200_000
"""Array elements to process at a time. More would leave the processor's cache, and fewer would add calls."""

FactorRows = list[np.ndarray]
"""For each factor of a term set, its values and then any tangents, shaped (rows, points)."""


class _Layout(NamedTuple):
    """The distinct factors of a term set, and each term's monomial values and indices into those factors."""

    factors: list[tuple[Factor, slice]]  # the slice selects the factor's constants from the set's row
    terms: list[tuple[np.ndarray, list[int]]]


class TermBatch:
    """Sets of terms at the same `points`, each with its own constants.

    A set's constants form one row of a matrix, in the order of `list_fitted_factors`, padded with zeros. A tangent is a
    derivative by one of them, in the coordinates of `Shape.differentiate_by_constants`.
    """

    def __init__(self, points: np.ndarray, term_sets: Iterable[tuple[Sequence[Term], Constants]]):
        self.points = points
        self._layouts: list[_Layout] = []
        self._monomials: dict[tuple[int, ...], np.ndarray] = {}
        values: list[float] = []
        is_log_scaled: list[bool] = []
        constant_counts = []
        for terms, constants in term_sets:
            self._layouts.append(layout := self._build_layout(terms))
            start = len(values)
            for factor, _ in layout.factors:
                if factor.shape.constant_count:
                    values += constants[factor].tolist()
                    is_log_scaled += factor.shape.is_log_scaled.tolist()
            constant_counts.append(len(values) - start)
        self.term_mask = build_prefix_mask([len(layout.terms) for layout in self._layouts])
        self.constant_mask = build_prefix_mask(constant_counts)
        self.initial_constants = pad_rows(np.array(values, float), self.constant_mask)
        self.is_log_scaled = pad_rows(np.array(is_log_scaled, bool), self.constant_mask)

    @staticmethod
    def from_candidates(points: np.ndarray, candidates: Iterable[CandidateTerm]) -> TermBatch:
        """Return a batch with one set for each candidate."""
        return TermBatch(points, (((term,), constants) for term, constants in candidates))

    def _build_layout(self, terms: Sequence[Term]) -> _Layout:
        layout, factor_indices, start = _Layout([], []), dict[Factor, int](), 0
        for powers, factors in terms:
            for factor in factors:
                if factor not in factor_indices:
                    factor_indices[factor] = len(factor_indices)
                    layout.factors.append((factor, slice(start, start + factor.shape.constant_count)))
                    start += factor.shape.constant_count
            if powers not in self._monomials:
                self._monomials[powers] = evaluate_monomial(powers, self.points)
            layout.terms.append((self._monomials[powers], [factor_indices[factor] for factor in factors]))
        return layout

    def unpack_constants(self, index: int, row: np.ndarray) -> dict[Factor, np.ndarray]:
        """Return the constants in `row` by factor, for the set at `index`."""
        return {
            factor: row[span].copy() for factor, span in self._layouts[index].factors if factor.shape.constant_count
        }

    def evaluate_factors(
        self, indices: np.ndarray, constants: np.ndarray, *, include_tangents: bool = True
    ) -> list[FactorRows]:
        """Return the factors of the sets at `indices`, given one row of `constants` for each."""
        groups = defaultdict[tuple[Shape, tuple[int, ...]], dict[tuple[float, ...], int]](dict)
        references = []
        for index, row in zip(indices.tolist(), constants.tolist(), strict=True):
            set_references = []
            for factor, span in self._layouts[index].factors:
                group = groups[key := factor[:2]]
                set_references.append((key, group.setdefault(tuple(row[span]), len(group))))
            references.append(set_references)
        results = {
            key: evaluate_grid(Factor(*key), self.points, list(group), include_tangents=include_tangents)
            for key, group in groups.items()
        }
        return [[results[key][position] for key, position in set_references] for set_references in references]

    def compute_values(self, indices: np.ndarray, factor_rows: Sequence[FactorRows]) -> np.ndarray:
        """Return the terms of the sets at `indices`, concatenated to shape (terms, points)."""
        values = []
        for index, rows in zip(indices.tolist(), factor_rows, strict=True):
            for value, factor_indices in self._layouts[index].terms:
                for factor_index in factor_indices:
                    value = value * rows[factor_index][0]
                values.append(value)
        return np.array(values).reshape(-1, self.points.shape[1])

    def compute_tangents(
        self, indices: np.ndarray, factor_rows: Sequence[FactorRows], coefficients: np.ndarray
    ) -> np.ndarray:
        """Return the tangents of each set's sum, given its row of `coefficients`, in shape (constants, points)."""
        tangents, end = np.empty((self.constant_mask[indices].sum(), self.points.shape[1])), 0
        for index, rows, weights in zip(indices.tolist(), factor_rows, coefficients.tolist(), strict=True):
            end += self._write_tangents(index, rows, weights, tangents[end:])
        return tangents

    def _write_tangents(self, index: int, rows: FactorRows, coefficients: Sequence[float], output: np.ndarray) -> int:
        """Write the tangents of the set at `index` to the first rows of `output`, and return their count."""
        multipliers: dict[int, np.ndarray] = {}  # the sum's derivative by each factor that has constants
        for (values, factor_indices), coefficient in zip(self._layouts[index].terms, coefficients, strict=False):
            for position, factor_index in enumerate(factor_indices):
                if len(rows[factor_index]) > 1:
                    multiplier = values if coefficient == 1.0 else coefficient * values
                    for other_index in factor_indices[:position] + factor_indices[position + 1 :]:
                        multiplier = multiplier * rows[other_index][0]
                    if factor_index in multipliers:
                        multiplier = multiplier + multipliers[factor_index]
                    multipliers[factor_index] = multiplier
        end = 0
        for factor_index, multiplier in multipliers.items():
            start, end = end, end + len(rows[factor_index]) - 1
            np.multiply(multiplier, rows[factor_index][1:], out=output[start:end])
        return end

    def linearize_candidates(self, indices: np.ndarray, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each single-term set's values followed by its tangents, and the mask for `pad_rows`.

        The rows are concatenated to shape (rows, points), and the mask is shaped (sets, 1 + maximum constant count).
        """
        row_counts = 1 + self.constant_mask[indices].sum(axis=1)
        output, end = np.empty((row_counts.sum(), self.points.shape[1])), 0
        factor_rows = self.evaluate_factors(indices, constants)
        for index, rows, row_count in zip(indices.tolist(), factor_rows, row_counts.tolist(), strict=True):
            ((values, factor_indices),) = self._layouts[index].terms
            start, end = end, end + row_count
            if len(factor_indices) == 1:  # the usual case, in one call
                np.multiply(values, rows[0], out=output[start:end])
            else:
                output[start] = math.prod((rows[position][0] for position in factor_indices), start=values)
                self._write_tangents(index, rows, [1.0], output[start + 1 :])
        return output, build_prefix_mask(row_counts)


def evaluate_grid(
    factor: Factor, points: np.ndarray, grid: Sequence[Sequence[float]], *, include_tangents: bool = True
) -> np.ndarray:
    """Return the factor's values, then any tangents, at each vector of constants in `grid`: (grid, rows, points)."""
    shape, columns = factor.shape, factor.select_columns(points)
    # Scalars broadcast faster than arrays of one element.
    constants = np.array(grid[0]) if len(grid) == 1 else np.array(grid).T[:, :, None]
    if include_tangents and shape.constant_count:
        rows = shape.linearize(columns, constants)
    else:
        rows = [shape.evaluate(columns, constants)]
    result = np.empty((len(grid), len(rows), points.shape[1]))
    for index, row in enumerate(rows):
        result[:, index] = row
    return result


def evaluate_candidates(points: np.ndarray, candidates: Sequence[CandidateTerm]) -> np.ndarray:
    """Return the candidate terms' values, shaped (candidates, points)."""
    values = np.empty((len(candidates), points.shape[1]))
    for block in split_into_blocks(len(candidates), points.shape[1]):
        batch = TermBatch.from_candidates(points, candidates[block])
        indices = np.arange(len(batch.term_mask))
        factor_rows = batch.evaluate_factors(indices, batch.initial_constants, include_tangents=False)
        values[block] = batch.compute_values(indices, factor_rows)
    return values


def split_into_blocks(count: int, item_size: int) -> Iterator[slice]:
    """Yield slices that cover `count` items of `item_size` elements, about BLOCK_SIZE elements at a time."""
    length = max(BLOCK_SIZE // max(item_size, 1), 1)
    for start in range(0, count, length):
        yield slice(start, start + length)


def build_prefix_mask(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return a matrix whose row i is true in its first `counts[i]` columns."""
    lengths = np.asarray(counts, int)
    return np.asarray(np.arange(lengths.max(initial=0)) < lengths[:, None])


def pad_rows(rows: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `rows` scattered to the true entries of `mask`, with zeros at the others."""
    padded = np.zeros(mask.shape + rows.shape[1:], rows.dtype)
    padded[mask] = rows
    return padded
