"""The collocation loss under AR(1) noise.

An innovation couples two rows, which may lie in different windows. So the inner nodes are eliminated by the ODE
residual alone, and the innovations form one more block of the banded system, on the windows' outer columns.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from dynamics.linalg.banded import Block, EliminationPlan, Factorization
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.loss import Linearization
from pinn.solvers.collocation.residuals import Residuals


class InnovationLayout:
    """The measured values in order of series and row, each with its predecessor, and their plan of elimination."""

    def __init__(self, layout: Layout):
        self.series_index, self.row_index = np.nonzero(layout.problem.is_measured.T)
        run_index = layout.problem.table.run_index[self.row_index]
        self.is_run_start = (np.diff(run_index, prepend=-1) != 0) | (np.diff(self.series_index, prepend=-1) != 0)
        self.previous_index = np.arange(len(run_index)) - ~self.is_run_start
        windows = layout.mesh.row_points.window_index[self.row_index]
        columns = np.hstack([layout.outer_columns[windows[self.previous_index]], layout.outer_columns[windows]])
        blocks = [
            *layout.plan.blocks,
            Block(layout.locate_shared(columns), layout.blocks[0].steps[windows]),
        ]
        self.plan = EliminationPlan(blocks, layout.plan.size)


_build_innovation_layout = lru_cache(maxsize=1)(InnovationLayout)  # every step of a minimisation has the same layout


class AutocorrelatedLinearization(Linearization):
    """The loss with exact equations, where each series' whitened residuals r have innovations (r - rho r_previous)/sd.

    `autocorrelations` holds rho, and `innovation_sds` holds sd, for each series.
    """

    def __init__(
        self,
        iterate: Iterate,
        autocorrelations: np.ndarray,
        innovation_sds: np.ndarray,
        residuals: Residuals | None = None,
    ):
        super().__init__(iterate, 0.0, residuals)
        self.innovations = _build_innovation_layout(self.layout)
        self._rows = self._build_outer_rows()
        self._set_weights(autocorrelations, innovation_sds)

    def copy_with_noise(self, autocorrelations: np.ndarray, innovation_sds: np.ndarray) -> AutocorrelatedLinearization:
        """Return the same linearisation under another AR(1) noise."""
        other = copy.copy(self)
        for cached_name in ("_innovation_block", "_base_factor"):
            other.__dict__.pop(cached_name, None)
        other._set_weights(autocorrelations, innovation_sds)
        return other

    def _set_weights(self, autocorrelations: np.ndarray, innovation_sds: np.ndarray) -> None:
        series_index, is_run_start = self.innovations.series_index, self.innovations.is_run_start
        rho, sd = autocorrelations[series_index], innovation_sds[series_index]
        self._current_weights = np.where(is_run_start, np.sqrt(1 - rho**2), 1.0) / sd
        self._previous_weights = np.where(is_run_start, 0.0, -rho) / sd

    def _get_data_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """There are none: the data enter by the block of innovations."""
        return self.data_jacobian[:, :0].copy(), self.residuals.data[:, :0].copy()

    def factorize(
        self, penalties: Sequence[np.ndarray | None], ridge: np.ndarray, plan: EliminationPlan | None = None
    ) -> Factorization:
        assert plan is None
        blocks = [self.window_rows, self.junction_rows, *penalties, self._innovation_block]
        return self.innovations.plan.factorize(blocks, ridge)

    def _compute_independent_residuals(self, data_residuals: np.ndarray) -> np.ndarray:
        values = data_residuals[self.innovations.row_index, self.innovations.series_index]
        previous_values = values[self.innovations.previous_index]
        return np.asarray(self._current_weights * values + self._previous_weights * previous_values)

    @cached_property
    def _innovation_block(self) -> np.ndarray:
        """Shaped (values, 1, 2 * outer columns + 1)."""
        current = self._current_weights[:, None] * self._rows
        previous = self._previous_weights[:, None] * self._rows[self.innovations.previous_index]
        return np.hstack([previous[:, :-1], current[:, :-1], previous[:, -1:] + current[:, -1:]])[:, None]

    def _build_outer_rows(self) -> np.ndarray:
        """Return each whitened residual's derivatives by its window's outer columns, then its value."""
        rows = self.compute_outer_jacobian()
        rows[:, :, -1] += self.residuals.data
        return np.asarray(rows[self.innovations.row_index, self.innovations.series_index])
