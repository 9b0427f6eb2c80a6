"""A fitted system of terms, integrated as the simulator will integrate it for users."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from discover.symbolic.system import TermSystem
from discover.trajectories.fitting import SystemFit
from dynamics.models.smoothing import clamp_roots
from dynamics.results.system import System, SystemRun, Tabulated
from dynamics.simulation import SimulationError, simulate_system

_MAX_EXCURSION = 3.0  # of a bounded trajectory beyond the data, in their ranges
_MAX_STEPS = 50_000  # a system that needs more counts as unbounded


def is_bounded(fit: SystemFit, symbols: Sequence[sp.Symbol]) -> bool:
    """Whether every run can be integrated from its initial states, and stays near the range of the fitted states."""
    mesh, nodes = fit.trajectory.mesh, fit.trajectory.nodes
    system = build_simulated_system(fit.system, symbols, fit.trajectory.points)
    input_names = [symbol.name for symbol in symbols[len(system.slopes) + 1 :]]
    low, high = nodes.min(axis=0), nodes.max(axis=0)
    margin = _MAX_EXCURSION * (high - low) + 1e-3 * mesh.scale
    for run_indices, times, fitted in zip(*map(mesh.split_by_run, (mesh.runs, mesh.times, nodes)), strict=True):
        signals = mesh.inputs[run_indices[0]] if mesh.inputs else ()
        inputs = dict(zip(input_names, map(Tabulated.from_signal, signals), strict=True))
        run = SystemRun.from_exact_values(times, np.r_[fitted[0], mesh.scale], inputs)
        states = try_simulation(system, run, times, 1e-6, _MAX_STEPS)
        if states is None or ((states < low - margin) | (states > high + margin)).any():
            return False
    return True


def build_simulated_system(terms: TermSystem, symbols: Sequence[sp.Symbol], points: np.ndarray) -> System:
    """Return `terms` as the simulator will integrate them for users. `points` are the fitted values of `symbols`."""
    right_hand_sides = {
        symbols[index].name: clamp_roots(terms.build_formula(index, symbols), symbols, points)
        for index in range(len(terms.equations))
    }
    return System(slopes=right_hand_sides, observed={}, constants=(), courses=())


def try_simulation(
    system: System, run: SystemRun, times: np.ndarray, tolerance: float, max_steps: int
) -> np.ndarray | None:
    """Return the states, shaped (times, states), or None if the integration fails."""
    try:
        return simulate_system(system, run, times, tolerance=tolerance, max_steps=max_steps).values
    except SimulationError:
        return None
