"""The prior on a curve: a Matérn Gaussian process, written as an autoregression so that it stays banded.

With B the lag operator on the coefficients c, (1 - ρB)^order c is white noise. `order` sets the smoothness, ρ the
correlation length, and the variance of the noise the amplitude. Pairs of complex conjugate ρ make the curve periodic.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from pinn.estimation.splines import SUPPORT, SplineBasis, refine_coefficients

_LOG_LENGTH_ERROR = 0.35  # set so that 95% bands cover about 95% of simulated curves
INITIAL_RELATIVE_AMPLITUDE = 0.3


@dataclass(frozen=True)
class CurvePrior:
    amplitude: float
    length: float
    order: int = 4
    frequency: float = 0.0  # in radians per time; needs an even order
    roughness: np.ndarray | None = field(default=None, compare=False)  # a factor on each innovation

    def with_scales(self, amplitude: float, length: float) -> CurvePrior:
        return CurvePrior(amplitude, length, self.order, self.frequency, self.roughness)

    def with_uncertain_shape(self, span: float) -> CurvePrior:
        """Return the prior for error bars. The length is a poor estimate when the `span` holds few lengths."""
        if self.roughness is not None:
            from scipy.ndimage import maximum_filter1d  # slow to load, and few curves are abrupt

            # So is the time of a jump, which may lie at any coefficient nearby.
            return replace(self, roughness=maximum_filter1d(self.roughness, SUPPORT - 1))
        return replace(self, length=self.length * math.exp(-_LOG_LENGTH_ERROR / math.sqrt(1 + span / self.length)))

    def with_basis(self, basis: SplineBasis) -> CurvePrior:
        """Return the prior for a basis with another number of cells."""
        if (roughness := self.roughness) is None:
            return self
        while len(roughness) < basis.coefficient_count:
            roughness = refine_coefficients(roughness)
        if len(roughness) > basis.coefficient_count:
            positions = np.linspace(0, len(roughness) - 1, basis.coefficient_count)
            roughness = np.interp(positions, np.arange(len(roughness)), roughness)
        return replace(self, roughness=roughness)

    def build_rows(self, basis: SplineBasis) -> tuple[np.ndarray, float]:
        """Return a whitening row for each coefficient, over `get_row_columns`, and the precision's log-determinant."""
        width = basis.cell_width
        rows, log_determinant = _build_unit_rows(
            basis.coefficient_count, self.order, float(width / self.length), float(width * self.frequency)
        )
        if self.roughness is not None:
            rows = rows / self.roughness[:, None]
            log_determinant -= float(np.log(self.roughness).sum())
        return rows / self.amplitude, 2 * (log_determinant - len(rows) * math.log(self.amplitude))


CurvePriors = Mapping[str, CurvePrior]


def build_initial_prior(magnitude: float, basis: SplineBasis, *, is_fast: bool = False) -> CurvePrior:
    """A curve that `is_fast` changes as quickly as the states do."""
    length = min((basis.end - basis.start) / 4, (3 if is_fast else 12) * basis.cell_width)
    return CurvePrior(INITIAL_RELATIVE_AMPLITUDE * magnitude, length)


def flatten_priors(priors: CurvePriors, names: Collection[str]) -> dict[str, CurvePrior]:
    """Return priors under which the curves in `names` are constant."""
    return {
        name: CurvePrior(1e-12 * prior.amplitude, 1e-3 * prior.length, 1) if name in names else prior
        for name, prior in priors.items()
    }


@lru_cache(maxsize=8)
def get_row_columns(basis: SplineBasis) -> np.ndarray:
    """Return the coefficients that each of a prior's rows acts on, shaped (coefficients, SUPPORT)."""
    return np.maximum(np.arange(basis.coefficient_count) - SUPPORT + 1, 0)[:, None] + np.arange(SUPPORT)


@lru_cache(maxsize=16)
def _build_unit_rows(count: int, order: int, cell_over_length: float, phase_step: float) -> tuple[np.ndarray, float]:
    """Return `count` whitening rows for an amplitude of 1, and their log-determinant."""
    from pinn.estimation.matern import fill_unit_rows  # only now, since it loads Numba

    rows = np.zeros((count, SUPPORT))
    log_determinant = fill_unit_rows(rows, order, cell_over_length, phase_step)
    if math.isnan(log_determinant):
        raise np.linalg.LinAlgError(f"The prior is singular at cell_over_length = {cell_over_length:g}.")
    return rows, log_determinant
