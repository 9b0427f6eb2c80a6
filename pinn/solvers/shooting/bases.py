"""Free curves as formulas with coefficients: a spline in time, or radial basis functions of an open term's arguments.

An open term is one function of its arguments in all runs, which is what lets it stand beside random effects.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import sympy as sp
from scipy.spatial.distance import cdist

from dynamics.basis_functions import Gaussian, QuinticBSpline, UnitClip
from dynamics.expressions import TIME
from pinn.estimation.curve_prior import CurvePrior, get_row_columns
from pinn.estimation.splines import SoftClip, SplineBasis

Points = Mapping[sp.Symbol, np.ndarray]

_CENTRE_COUNTS = (16, 30)  # for one argument, and for more
_WIDTH_PER_SPACING = 1.5
_MARGIN = 0.2  # of the arguments' ranges, by which the centres extend beyond the trajectory
_LINEAR_AMPLITUDE_RATIO = 3.0


@dataclass(frozen=True)
class TimeBasis:
    spline: SplineBasis
    clip: SoftClip

    @property
    def coefficient_count(self) -> int:
        return self.spline.coefficient_count

    def build_formulas(self) -> list[sp.Expr]:
        spline = self.spline
        position = spline.cell_count * UnitClip((TIME - spline.start) / (spline.end - spline.start))
        return [QuinticBSpline(position + 2 - index) for index in range(self.coefficient_count)]

    def build_design(self, points: Points) -> np.ndarray:
        return self.spline.build_design(points[TIME])

    def build_prior_root(self, prior: CurvePrior) -> np.ndarray:
        """Return L such that the coefficients are L times white noise."""
        matrix = np.zeros((self.coefficient_count, self.coefficient_count))
        np.put_along_axis(
            matrix, get_row_columns(self.spline), prior.with_basis(self.spline).build_rows(self.spline)[0], axis=1
        )
        return np.linalg.inv(matrix)


@dataclass(frozen=True, eq=False)
class StateBasis:
    """A linear function of each argument, then Gaussians about `centres`, which are in scaled arguments."""

    arguments: tuple[sp.Symbol, ...]
    midpoints: np.ndarray
    ranges: np.ndarray
    centres: np.ndarray  # (centres, arguments)
    width: float
    span: float  # the length of a prior, in time, that stands for the whole range of an argument
    clip = SoftClip()

    @staticmethod
    def from_points(arguments: Sequence[sp.Symbol], points: Points, span: float) -> StateBasis:
        """Spread the centres over `points` by taking the farthest one each time."""
        values = np.column_stack([points[symbol] for symbol in arguments])
        low, high = values.min(axis=0), values.max(axis=0)
        midpoints, ranges = (low + high) / 2, np.maximum(high - low, 1e-3 * np.abs(high)) + (low == high)
        candidates = (values - midpoints) / ranges * (1 + _MARGIN)
        if len(arguments) == 1:
            centres = np.linspace(-0.5, 0.5, _CENTRE_COUNTS[0])[:, None] * (1 + _MARGIN)
        else:
            centres = candidates[[np.linalg.norm(candidates, axis=1).argmax()]]
            while len(centres) < _CENTRE_COUNTS[1] and (distances := cdist(candidates, centres).min(axis=1)).any():
                centres = np.vstack([centres, candidates[distances.argmax()]])
        spacing = float(np.sort(cdist(centres, centres), axis=1)[:, 1:2].mean()) if len(centres) > 1 else 1.0
        return StateBasis(tuple(arguments), midpoints, ranges, centres, _WIDTH_PER_SPACING * spacing, span)

    @property
    def coefficient_count(self) -> int:
        return len(self.arguments) + len(self.centres)

    def _scale_points(self, points: Points) -> np.ndarray:
        return np.asarray(
            (np.column_stack([points[symbol] for symbol in self.arguments]) - self.midpoints) / self.ranges
        )

    def is_covering(self, points: Points) -> bool:
        """Return whether `points` lie among the centres, and are spread over most of them."""
        distances = cdist(self._scale_points(points), self.centres) / self.width
        return bool(np.quantile(distances.min(axis=1), 0.98) < 1 and np.median(distances.min(axis=0)) < 1)

    def build_formulas(self) -> list[sp.Expr]:
        triples = zip(self.arguments, self.midpoints.tolist(), self.ranges.tolist(), strict=True)
        scaled = [(symbol - midpoint) / size for symbol, midpoint, size in triples]
        distances = (
            sum(((x - c) / self.width) ** 2 for x, c in zip(scaled, row, strict=True)) for row in self.centres.tolist()
        )
        return [*scaled, *map(Gaussian, distances)]

    def build_design(self, points: Points) -> np.ndarray:
        scaled = self._scale_points(points)
        return np.c_[scaled, np.exp(-cdist(scaled, self.centres, "sqeuclidean") / (2 * self.width**2))]

    def build_prior_root(self, prior: CurvePrior) -> np.ndarray:
        """Return L such that the coefficients are L times white noise. The Gaussians interpolate a Matérn process."""
        distances, identity = cdist(self.centres, self.centres), np.eye(len(self.centres))
        scaled = np.sqrt(5) * distances * self.span / prior.length
        root = np.linalg.cholesky((1 + scaled + scaled**2 / 3) * np.exp(-scaled) + 1e-10 * identity)
        count = len(self.arguments)
        matrix = _LINEAR_AMPLITUDE_RATIO * np.eye(self.coefficient_count)
        matrix[count:, count:] = np.linalg.solve(np.exp(-((distances / self.width) ** 2) / 2) + 1e-6 * identity, root)
        return prior.amplitude * matrix


CurveBasis = TimeBasis | StateBasis


def fit_coefficients(basis: CurveBasis, points: Points, raw_values: np.ndarray) -> np.ndarray:
    """Return the offset and then the coefficients that follow `raw_values` at `points`."""
    design, offset = basis.build_design(points), float(raw_values.mean())
    ridge = 1e-3 * np.eye(basis.coefficient_count)
    coefficients = np.linalg.lstsq(np.vstack([design, ridge]), np.r_[raw_values - offset, np.zeros(len(ridge))])[0]
    return np.r_[offset, coefficients]


def list_curve_symbols(name: str, basis: CurveBasis) -> list[str]:
    """Return the names of a curve's offset and coefficients. No name of a user's starts with an underscore."""
    return [f"_offset_{name}", *(f"_coefficient_{index}_{name}" for index in range(basis.coefficient_count))]
