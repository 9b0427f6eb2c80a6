"""The networks of a fit. They interpolate its curves, and its states if the solver has trained none."""

from __future__ import annotations

from dataclasses import astuple

import numpy as np

from pinn.estimation.interfaces import OutputGrid, Solution
from pinn.solvers.collocation.nodes import NODES
from pinn.solvers.collocation.outputs import Weights

_WINDOW_COUNT = 32  # of a run, beside its breakpoints
_MAX_STATE_WEIGHT_COUNT = 20_000  # beyond it, only a model with varying parameters has them saved


def build_curve_networks(solution: Solution) -> dict[str, Weights]:
    """Return the network of each parameter that is declared as varying, even if it was fitted as a constant."""
    problem, networks = solution.problem, {}
    for name in problem.model.varying:
        if name in solution.hyperparameters.curve_priors:
            edges = solution.spline_basis.edges
            raw_values, clip = solution.evaluate_curve(name, _list_node_times(edges).ravel())
            networks[name] = Weights(edges, raw_values.reshape(-1, len(NODES), 1), astuple(clip))
        else:
            value = solution.parameters[problem.parameters.get_index(name)]
            networks[name] = Weights(np.array([problem.start, problem.end]), np.full((1, len(NODES), 1), value))
    return networks


def build_state_networks(solution: Solution) -> list[Weights]:
    """Return one for each run, or none for a population, a steady state, a model beyond ODEs or a large model."""
    problem, model = solution.problem, solution.problem.model
    if trained := solution.export_state_networks():
        return list(trained)
    runs = problem.fitted.runs
    if model.form or model.steady or problem.has_random_effects or any(run.start == run.end for run in runs):
        return []
    edges_by_run = [
        np.union1d(np.linspace(run.start, run.end, _WINDOW_COUNT + 1), run.breaks) + offset
        for run, offset in zip(runs, problem.time_offsets, strict=True)
    ]
    times_by_run = [_list_node_times(edges).ravel() for edges in edges_by_run]
    grid = OutputGrid(np.concatenate(times_by_run), np.cumsum([0, *map(len, times_by_run)]))
    if not model.varying and len(grid.times) * len(model.states) > _MAX_STATE_WEIGHT_COUNT:
        return []
    states = solution.evaluate_states(grid)
    if not np.isfinite(states).all():
        return []
    return [
        Weights(edges, states[rows].reshape(len(edges) - 1, len(NODES), -1))
        for edges, rows in zip(edges_by_run, grid.run_slices, strict=True)
    ]


def _list_node_times(edges: np.ndarray) -> np.ndarray:
    """Return them shaped (windows, nodes). A window's first node lies just after its edge, and so after any dose."""
    fractions = np.maximum((NODES + 1) / 2, 1e-9)
    return np.asarray(np.minimum(edges[:-1, None] + np.diff(edges)[:, None] * fractions, edges[1:, None]))
