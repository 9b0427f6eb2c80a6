"""Integrate equations: `simulate_system` for a `System` with its errors, and `integrate` for a plain function."""

from dynamics.simulation.changes import Changes
from dynamics.simulation.driver import Trajectory, simulate_system
from dynamics.simulation.solver import SimulationError, integrate

__all__ = ["Changes", "SimulationError", "Trajectory", "integrate", "simulate_system"]
