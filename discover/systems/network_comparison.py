"""Whether a formula does as well as the network, on blocks of the data that neither has seen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from discover.network import LearnedSystem
from discover.search.support import is_network_better
from discover.targets.integrated import IntegratedFit
from discover.trajectories.fitting import fit_system
from discover.trajectories.mesh import move_noise
from dynamics.errors import FitError, InputError
from dynamics.models.problem import Problem
from dynamics.table import Table

_BLOCK_COUNT = 12  # in each segment; every fourth is held out


def find_states_better_predicted(
    fit: IntegratedFit, problem: Problem, train_network: Callable[[Table], LearnedSystem]
) -> np.ndarray:
    """Return which measured states the network predicts clearly better. Both are refitted without the held-out rows."""
    mesh, table, count = fit.trajectory.mesh, problem.table, len(problem.series)
    if not is_network_better(fit.unexplained_fractions, np.zeros(count)).any():
        return np.zeros(count, bool)
    segments = [nodes[mesh.rows[nodes] >= 0] for nodes in mesh.split_by_segment(np.arange(len(mesh.rows)))]
    held_out = np.concatenate([block for nodes in segments for block in np.array_split(nodes, _BLOCK_COUNT)[2::4]])
    values = mesh.values.copy()
    values[held_out] = np.nan
    trajectory = replace(fit.trajectory, mesh=replace(mesh, values=values))
    refit = fit_system(fit.system, trajectory, move_noise(fit.noise, trajectory)) or fit
    # A row that a subsample omits goes with the sampled row before it.
    sampled = mesh.rows[mesh.rows >= 0]
    preceding = sampled[(np.searchsorted(sampled, np.arange(len(table.times)), "right") - 1).clip(0)]
    try:
        network = train_network(table.take(~np.isin(preceding, mesh.rows[held_out])))
        predicted = _integrate_network(network, table, [mesh.rows[nodes] for nodes in segments])
    except (InputError, FitError):  # too few rows are left to train on, or it cannot be integrated
        return np.zeros(count, bool)
    variations = fit.rmses / fit.unexplained_fractions
    formula_errors, network_errors = (
        np.sqrt(np.nanmean((prediction - mesh.values[held_out, :count]) ** 2, axis=0)) / variations
        for prediction in (refit.trajectory.nodes[held_out, :count], predicted[mesh.rows[held_out]])
    )
    return is_network_better(formula_errors, network_errors)


def _integrate_network(network: LearnedSystem, table: Table, segments: list[np.ndarray]) -> np.ndarray:
    """Return the network integrated over each segment of rows, from its estimate of the first."""
    runs = {trajectory.run: trajectory for trajectory in network.trajectories}
    predicted = np.full((len(table.times), len(network.names)), np.nan)
    for rows in segments:
        if run := runs.get(table.run_names[table.run_index[rows[0]]]):
            initial_state = [np.interp(table.times[rows[0]], run.times, column) for column in run.states.T]
            predicted[rows] = network.simulate(initial_state, table.times[rows])
    return predicted
