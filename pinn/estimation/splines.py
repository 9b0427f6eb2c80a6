"""Curves in time, as quintic B-splines on equal cells, with a soft clip that keeps them within bounds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import polynomial

SUPPORT = 6  # the coefficients that act in one cell
_SUBDIVISION_MASK = np.array([1, 6, 15, 20, 15, 6, 1]) / 32


def _build_cell_polynomials() -> np.ndarray:
    """Return each basis function's polynomial in the position within a cell, shaped (powers, SUPPORT)."""
    coefficients = np.zeros((SUPPORT, SUPPORT))
    for index in range(SUPPORT):
        for k in range(SUPPORT - index):
            power = polynomial.polypow([SUPPORT - 1 - index - k, 1], SUPPORT - 1)
            coefficients[:, index] += (-1) ** k * math.comb(SUPPORT, k) * power
    return coefficients / math.factorial(SUPPORT - 1)


_CELL_POLYNOMIALS = _build_cell_polynomials()


def evaluate_cell_basis(positions: np.ndarray) -> np.ndarray:
    """Return the basis functions at `positions` in [0, 1] of a cell, shaped (*positions, SUPPORT)."""
    return np.asarray(polynomial.polyvander(positions, SUPPORT - 1) @ _CELL_POLYNOMIALS)


@dataclass(frozen=True)
class SplineBasis:
    start: float
    end: float
    cell_count: int

    @property
    def cell_width(self) -> float:
        return (self.end - self.start) / self.cell_count

    @property
    def edges(self) -> np.ndarray:
        return np.linspace(self.start, self.end, self.cell_count + 1)

    @property
    def coefficient_count(self) -> int:
        return self.cell_count + SUPPORT - 1

    def find_cells(self, times: np.ndarray) -> np.ndarray:
        return ((times - self.start) / self.cell_width).astype(int).clip(0, self.cell_count - 1)

    def evaluate_in_cells(self, times: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """Return the basis functions that act in each time's cell, shaped (*times, SUPPORT)."""
        return evaluate_cell_basis((times - self.start) / self.cell_width - cells)

    def build_design(self, times: np.ndarray) -> np.ndarray:
        """Return the dense matrix from all coefficients to the curve at `times`, which keeps its end values."""
        times = np.clip(times, self.start, self.end)
        cells, matrix = self.find_cells(times), np.zeros((len(times), self.coefficient_count))
        np.put_along_axis(matrix, cells[:, None] + np.arange(SUPPORT), self.evaluate_in_cells(times, cells), axis=1)
        return matrix

    def evaluate(self, coefficients: np.ndarray, times: np.ndarray) -> np.ndarray:
        times = np.clip(times, self.start, self.end)
        cells = self.find_cells(times)
        return np.asarray(
            np.sum(self.evaluate_in_cells(times, cells) * coefficients[cells[:, None] + np.arange(SUPPORT)], 1)
        )

    def with_halved_cells(self) -> SplineBasis:
        return SplineBasis(self.start, self.end, 2 * self.cell_count)


def refine_coefficients(coefficients: np.ndarray) -> np.ndarray:
    """Return the coefficients of the same curve on twice as many cells."""
    upsampled = np.zeros(2 * len(coefficients) - 1)
    upsampled[::2] = coefficients
    return np.convolve(upsampled, _SUBDIVISION_MASK)[SUPPORT - 1 : 1 - SUPPORT]


def _compute_softplus(values: Any) -> Any:
    return np.logaddexp(0.0, values)


@dataclass(frozen=True)
class SoftClip:
    """The identity, bending away within `softness` of each finite bound."""

    low: float = -math.inf
    high: float = math.inf
    softness: float = 1.0

    @staticmethod
    def from_bounds(low: float, high: float, magnitude: float) -> SoftClip:
        return SoftClip(float(low), float(high), float(0.1 * min(magnitude, high - low)))

    @property
    def is_identity(self) -> bool:
        return self.low == -math.inf and self.high == math.inf

    def apply(self, raw: Any, softplus: Callable[[Any], Any] = _compute_softplus) -> Any:
        """`softplus` suits the type of `raw`: an array, a tensor or a formula."""
        low, high, softness = self.low, self.high, self.softness
        if low > -math.inf:
            overshoot = softness * softplus((raw - high) / softness) if high < math.inf else 0.0
            return low + softness * softplus((raw - low) / softness) - overshoot
        return high - softness * softplus((high - raw) / softness) if high < math.inf else raw

    def differentiate(self, raw: np.ndarray) -> np.ndarray:
        lower, upper = (np.exp(-np.logaddexp(0.0, (bound - raw) / self.softness)) for bound in (self.low, self.high))
        return np.asarray(lower - upper)

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Values are first moved a little inside the bounds."""
        inside = np.clip(values, self.low + 0.05 * self.softness, self.high - 0.05 * self.softness)
        distances = inside - self.low, self.high - inside
        lower, upper = (np.log(-np.expm1(-distance / self.softness)) for distance in distances)
        return np.asarray(inside + self.softness * (lower - upper))


@dataclass(frozen=True)
class SplineCurve:
    """The curve is clip(offset + basis @ coefficients)."""

    basis: SplineBasis
    offset: float
    coefficients: np.ndarray
    clip: SoftClip

    def evaluate_raw(self, times: np.ndarray) -> np.ndarray:
        return self.offset + self.basis.evaluate(self.coefficients, times)
