"""Initial iterates: parameters at their orders of magnitude, and states interpolated from the data or simulated."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dynamics.observation.model import Noise
from pinn.estimation.confounding import find_confounded_parameters, find_held_constants
from pinn.estimation.curve_prior import build_initial_prior
from pinn.estimation.simulation import simulate_runs
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.mesh import Mesh, build_initial_mesh
from pinn.solvers.collocation.problem import CollocationProblem

_MIN_LOG_SD = 1.5  # the estimated magnitudes are seldom wrong by more than a factor of twenty
_MAX_MAGNITUDE_RATIO = 1e4  # either side of a parameter's magnitude; wider bounds carry no information
_MAX_SIMULATED_SEGMENT_COUNT = 300  # each is a call of the integrator


def choose_initial_parameters(
    problem: CollocationProblem, rng: np.random.Generator | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each symbol's value and magnitude: the best guess, or with `rng` a random draw on a log scale."""
    if rng is None:
        values, magnitudes = problem.parameter_magnitudes.copy(), problem.parameter_magnitudes
    else:
        values, magnitudes = _draw_parameters(problem, rng)
    for index, parameter in enumerate(problem.model.parameters.values()):
        low, high = parameter.minimum, parameter.maximum
        if parameter.guess is not None and rng is None:
            values[index] = parameter.guess
        elif parameter.prior and rng is None:
            values[index] = parameter.prior.centre
        elif not low < values[index] < high:
            margin = min(magnitudes[index], (high - low) / 2)
            values[index] = high - margin if values[index] >= high else low + margin
    return values, magnitudes


def _draw_parameters(problem: CollocationProblem, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw the magnitudes log-uniformly between the bounds, or log-normally about their estimates."""
    estimates, count = problem.parameter_magnitudes, len(problem.names)
    low = np.maximum(problem.minimum, estimates / _MAX_MAGNITUDE_RATIO)
    high = np.minimum(problem.maximum, estimates * _MAX_MAGNITUDE_RATIO)
    # Rows at many time scales suggest rates at all of them.
    log_sd = max(_MIN_LOG_SD, np.log(problem.span / np.diff(np.unique(problem.table.times)).min()) / 4)
    uses_bounds = (problem.minimum > 0) & np.isfinite(problem.maximum) & (low < high) & (rng.random() < 0.5)
    log_uniform = low * np.abs(high / low) ** rng.random(count)
    magnitudes = np.where(uses_bounds, log_uniform, estimates * np.exp(rng.normal(0, log_sd, count)))
    is_negative = (rng.random(count) < 0.15) & (problem.minimum < 0)
    return np.where(is_negative, -magnitudes, magnitudes), magnitudes


def build_initial_iterate(
    problem: CollocationProblem,
    values: np.ndarray,
    magnitudes: np.ndarray,
    noise: Noise | None = None,
    *,
    is_fast: bool = False,
    has_curves: bool = True,
) -> Iterate:
    """Return an iterate whose measured states interpolate the data, and whose other states are constant.

    `is_fast` allows for curves that change as fast as the states do. Without `has_curves`, every parameter is constant.
    """
    mesh = build_initial_mesh(problem, is_fast=is_fast)
    vector = np.r_[_interpolate_data(problem, mesh).ravel(), values[problem.symbol_index]]
    noise = noise or problem.observations.build_initial_noise()
    iterate = Iterate(Layout(mesh, {}), vector, noise, {}, problem.state_magnitudes, magnitudes)
    if not has_curves:
        return iterate
    indices = [problem.names.index(name) for name in problem.model.varying]
    priors = {index: build_initial_prior(magnitudes[index], mesh.cells, is_fast=is_fast) for index in indices}
    return with_held_constants(iterate.with_curves(priors))


def with_held_constants(iterate: Iterate) -> Iterate:
    """Return `iterate` with those constants held fixed that are confounded with its curves."""
    problem = iterate.problem
    if not iterate.priors:
        return iterate
    curves = [problem.names[index] for index in iterate.priors]
    arguments = iterate.evaluate_arguments(iterate.layout.mesh.collocation_points)
    links = find_confounded_parameters(problem.estimation, lambda: arguments, iterate.parameter_magnitudes, curves)
    held = find_held_constants(problem.estimation, links, curves)
    get_index = problem.names.index
    return replace(iterate, held_constants={get_index(name): set(map(get_index, held[name])) for name in held})


def with_simulated_states(iterate: Iterate) -> Iterate | None:
    """Return `iterate` with its states integrated from each run's initial states, or None if that fails."""
    problem, layout, mesh = iterate.problem, iterate.layout, iterate.layout.mesh
    if problem.time_offsets.any() or sum(len(run.breaks) for run in problem.runs) > _MAX_SIMULATED_SEGMENT_COUNT:
        return None
    vector = iterate.vector.copy()
    nodes, _, parameters = layout.split(vector)
    values = parameters[problem.index_by_run]
    values[:, layout.curve_indices] = iterate.sample_parameters()[0, layout.curve_indices]
    windows_by_run = list(map(slice, mesh.run_starts[:-1], mesh.run_starts[1:]))
    initial_states = nodes[mesh.nodes[mesh.run_starts[:-1], 0]]
    times = [mesh.node_times[windows].ravel() for windows in windows_by_run]
    trajectories = simulate_runs(problem.estimation, values, initial_states, iterate.state_magnitudes, times)
    if trajectories is None:
        return None
    for windows, trajectory in zip(windows_by_run, trajectories, strict=True):
        nodes[mesh.nodes[windows].ravel()] = trajectory
    return replace(iterate, vector=vector).with_fitted_magnitudes()


def _interpolate_data(problem: CollocationProblem, mesh: Mesh) -> np.ndarray:
    """Return node values shaped (nodes, states)."""
    nodes = np.tile(problem.state_magnitudes, (mesh.node_count, 1))  # zero would hide a state from the first step
    for run_index, run in enumerate(problem.runs):
        windows = slice(*mesh.run_starts[run_index : run_index + 2])
        for state_index, series_index in problem.series_by_state.items():
            is_measured = problem.is_measured[run.rows, series_index]
            if is_measured.any():
                samples = problem.table.times[run.rows][is_measured], problem.data[run.rows, series_index][is_measured]
                nodes[mesh.nodes[windows], state_index] = np.interp(mesh.node_times[windows], *samples)
    return nodes
