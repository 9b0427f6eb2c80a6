"""From a smooth fit of the data to exact equations: the weight of the ODE residual, the ramps and the mesh."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dynamics.runtime.deadline import Deadline
from pinn.estimation.curve_prior import INITIAL_RELATIVE_AMPLITUDE
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.loss import Linearizer, minimize_loss
from pinn.solvers.collocation.mesh import MAX_WINDOW_COUNT
from pinn.solvers.collocation.nodes import UNIT_COUNT
from pinn.solvers.collocation.pulses import refine_at_pulses

RAMP_WIDTHS = tuple(0.1 / 3**stage for stage in range(7))  # as fractions of the magnitude of a step's argument
OPERATIONS_PER_WORK = 2.5e9  # about a second


@dataclass
class Continuation:
    """Counts the steps and the work of a sequence of minimisations. Its tolerances are in chi-square."""

    deadline: Deadline | None = None
    linearize: Linearizer | None = None  # in place of the loss under independent noise
    step_count: int = 0
    work: float = 0.0
    converged: bool = False
    chi_square: float = math.inf

    def minimize(
        self, iterate: Iterate, process_noise: float, tolerance: float, max_step_count: int, damping: float = 0.0
    ) -> Iterate:
        """Raise `FloatingPointError` if the equations give a non-finite cost."""
        iterate, result = minimize_loss(
            iterate,
            process_noise,
            tolerance=tolerance,
            max_steps=max_step_count,
            damping=damping,
            deadline=self.deadline,
            linearize=self.linearize,
        )
        self.step_count += result.step_count
        self.work += result.step_count * iterate.layout.operation_count / OPERATIONS_PER_WORK
        self.converged, self.chi_square = result.converged, result.cost
        if not np.isfinite(result.cost):
            raise FloatingPointError
        return iterate

    def fit_from_data(self, iterate: Iterate) -> Iterate:
        """Raise the weight of the ODE residual stage by stage."""
        iterate = refine_at_pulses(iterate)
        if iterate.problem.step_functions:
            for factor in (9, 3, 1):
                iterate = self.minimize(iterate.with_ramps(factor * RAMP_WIDTHS[0]), 3.0, 3.0, 12, damping=1e-2)
        iterate = self.minimize(iterate, 3.0, 3.0, 12, damping=1e-2).with_fitted_magnitudes()
        amplitudes = INITIAL_RELATIVE_AMPLITUDE * iterate.parameter_magnitudes
        iterate = iterate.with_curves(
            {index: replace(prior, amplitude=amplitudes[index]) for index, prior in iterate.priors.items()}
        )
        iterate = self.minimize(refine_mesh(iterate, 1e-3), 0.3, 3.0, 8).with_fitted_magnitudes()
        return self.refine_ramps(self.minimize(refine_mesh(iterate, 1e-3), 0.0, 1.0, 12))

    def fit_from_simulation(self, iterate: Iterate) -> Iterate:
        """Start at the last stage, since the states of `iterate` solve the equations."""
        return self.refine_ramps(
            self.minimize(refine_mesh(refine_at_pulses(iterate), 1e-3), 0.0, 1.0, 25, damping=1e-2)
        )

    def refine_ramps(self, iterate: Iterate) -> Iterate:
        """Narrow the ramps that stand for steps, with the mesh following them."""
        if not iterate.problem.step_functions:
            return iterate
        for width in RAMP_WIDTHS:
            narrower = self.minimize(refine_mesh(iterate, 1e-7).with_ramps(width), 0.0, 1.0, 8)
            narrower = self.minimize(refine_mesh(narrower, 1e-6), 0.0, 1.0, 8)
            # A state that sticks at its step, as under dry friction, makes too narrow a ramp impossible to follow.
            if not self.converged and width < RAMP_WIDTHS[0] and iterate.problem.has_state_switch:
                return self.minimize(iterate, 0.0, 1.0, 2)
            iterate = narrower
        return iterate


def refine_mesh(iterate: Iterate, tolerance: float | None = None) -> Iterate:
    """Split the windows that may contain an unresolved pulse, or whose relative error is above `tolerance`.

    By default that is well below the noise. The result is `iterate` itself if no window is split.
    """
    tolerance = tolerance or float(np.clip(0.1 * iterate.min_relative_noise, 3e-9, 1e-5))
    iterate = refine_at_pulses(iterate)
    mesh = iterate.layout.mesh
    error_ratios = (mesh.estimate_errors(iterate.nodes) / iterate.compute_local_scales()).max(axis=1) / tolerance
    error_ratios[mesh.width < 1e-9 * iterate.problem.span] = 0.0
    required_counts = np.ceil((3 * error_ratios) ** (1 / (UNIT_COUNT - 1))).clip(2, 6)
    split_counts = np.where(error_ratios > 1, required_counts, 1).astype(int)
    return (
        iterate.split_windows(split_counts) if mesh.window_count < split_counts.sum() <= MAX_WINDOW_COUNT else iterate
    )
