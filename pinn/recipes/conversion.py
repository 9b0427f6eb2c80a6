"""Conversion of a recipe's global networks to a `Fit`.

The networks are resampled on a fine collocation mesh, so they are integrated, summarised and saved like any other fit.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dynamics.observation.diagnostics import MAX_ACCEPTABLE_ERROR, describe_errors
from dynamics.results.record import Status
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.estimates import Band, Estimate
from dynamics.statistics.metrics import compute_errors
from pinn.estimation.refits import compute_solution_diagnostics
from pinn.estimation.splines import SplineBasis
from pinn.inference.networks import build_curve_networks
from pinn.inference.summary import summarize_fit
from pinn.recipes.gradient_matching import solve_for_parameters
from pinn.recipes.networks import RecipeNetworks
from pinn.result import Curve, Fit, Trajectory
from pinn.solvers.collocation.iterate import Iterate
from pinn.solvers.collocation.layout import Layout
from pinn.solvers.collocation.mesh import Mesh
from pinn.solvers.collocation.solution import CollocationSolution
from pinn.solvers.collocation.solver import CollocationSolver
from pinn.time_varying.curve_fitting import Conclusion

_CELL_COUNT = 200  # several for each unit of the widest published layer, so that resampling loses no accuracy
_NOTE = "Training by a recipe gives no standard errors or bands, and does not judge whether a parameter varies."


@np.errstate(all="ignore")
def convert_to_fit(networks: RecipeNetworks, step_count: int, deadline_exceeded: bool, deadline: Deadline) -> Fit:
    iterate = _resample_networks(networks)
    solution = CollocationSolution(CollocationSolver(), iterate.problem.estimation, iterate, step_count=step_count)
    fit = summarize_fit(Conclusion(solution), deadline)
    curves = {}
    for name, weights in build_curve_networks(solution).items():
        band, dense = (_build_empty_band(weights.at(times)[:, 0]) for times in (fit.table.times, fit.dense_times))
        curves[name] = Curve("undetermined", band, dense, weights, np.nan, (), ())
    measurements = {
        name: replace(
            series, noise_kind="normal", noise_parts={}, noise_level=compute_errors(series.fitted, series.data).rmse
        )
        for name, series in fit.measurements.items()
    }
    status, message = _classify_status(fit, deadline_exceeded)
    return replace(
        fit,
        status=status,
        message=message,
        notes=(_NOTE,),
        constants=_remove_errors(fit.constants),
        correlations=fit.correlations * np.nan,
        curves=curves,
        states=_remove_errors(fit.states),
        measurements=measurements,
        runs=tuple(map(_remove_errors, fit.runs)),
        joints=(),
        score=None,
    )


def solve_curves_from_network(fit: Fit, times: np.ndarray) -> dict[str, np.ndarray]:
    """Return the varying parameters at `times` of the first run by gradient matching; NaN where not identified."""
    assert isinstance(fit.solution, CollocationSolution)
    iterate, time_tensor = fit.solution.iterate, torch.tensor(times)
    problem, mesh = iterate.problem, iterate.layout.mesh
    points = mesh.build_points(times, mesh.locate(0, times))
    tensors = torch.autograd.functional.jvp(fit.runs[0].network, time_tensor, torch.ones_like(time_tensor))
    states, derivatives = (tensor.numpy() for tensor in tensors)
    curves = [problem.names.index(name) for name in problem.model.varying]
    values = iterate.layout.evaluate_parameters(iterate.vector, points)
    values, is_identified = solve_for_parameters(
        problem, points, np.zeros(len(times), int), states, derivatives, values, curves=curves, constants=False
    )
    return dict(zip(problem.model.varying, np.where(is_identified, values, np.nan).T[curves], strict=True))


@torch.no_grad()
def _resample_networks(networks: RecipeNetworks) -> Iterate:
    problem, coarse = networks.collocation.problem, networks.collocation.mesh
    cells = SplineBasis(problem.start, problem.end, _CELL_COUNT)
    # Integration needs an edge wherever an input jumps.
    edges = [np.union1d(run_edges, run.breaks) for run_edges, run in zip(coarse.edges, problem.runs, strict=True)]
    mesh = Mesh(problem, edges, cells)
    mesh = mesh.split_windows(np.ones(mesh.window_count, int), cells)
    states, derivatives = _evaluate_at_nodes(networks, mesh)
    nodes = np.empty((mesh.node_count, states.shape[2]))
    nodes[mesh.nodes] = states

    points, clips = mesh.collocation_points, {index: networks.bounds[index] for index in networks.varying}
    run_indices = mesh.run_index[points.window_index]
    unbounded = networks.evaluate_unbounded_parameters(
        networks.to_tensor(problem.index_by_run[run_indices]), networks.compute_curve_positions(points.times)
    )
    raw, values = unbounded.cpu().numpy(), networks.apply_bounds(unbounded).cpu().numpy()
    if not networks.learns_parameters:  # the second stage of the data-only baseline
        states, derivatives = np.concatenate(states[:, 1:]), np.concatenate(derivatives[:, 1:])
        values = solve_for_parameters(
            problem, points, run_indices, states, derivatives, values, curves=list(clips), constants=True
        )[0]
        for index, clip in clips.items():
            raw[:, index] = clip.invert(values[:, index])
    values[:, networks.varying] = np.median(raw[:, networks.varying], axis=0)
    parameters = np.empty(len(problem.parameters))
    parameters[problem.index_by_run[run_indices]] = values
    deviations = (raw - values)[:, networks.varying]
    coefficients = np.linalg.lstsq(cells.build_design(points.times), deviations)[0] if clips else deviations
    vector = np.r_[nodes.ravel(), coefficients.ravel(), parameters]
    return replace(networks.initial_guess, layout=Layout(mesh, clips), vector=vector)


def _evaluate_at_nodes(networks: RecipeNetworks, mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the states and their time derivatives, each shaped (windows of `mesh`, nodes, states)."""
    coarse = networks.collocation.mesh
    parents = coarse.locate_windows(mesh)
    # The networks are evaluated as one batch, so each is padded to the largest number of fine windows.
    index_in_parent = np.arange(mesh.window_count) - np.searchsorted(parents, parents)
    positions = np.zeros((coarse.window_count, index_in_parent.max() + 1, mesh.nodes.shape[1]))
    positions[parents, index_in_parent] = (
        2 * (mesh.node_times - coarse.left[parents, None]) / coarse.width[parents, None] - 1
    )
    tensors = networks.evaluate_states_and_derivatives(
        networks.to_tensor(positions.reshape(coarse.window_count, -1, 1))
    )
    states, derivatives = (tensor.detach().cpu().numpy().reshape(*positions.shape, -1) for tensor in tensors)
    return states[parents, index_in_parent], derivatives[parents, index_in_parent]


def _classify_status(fit: Fit, deadline_exceeded: bool) -> tuple[Status, str]:
    advice = "Train for more epochs, or leave out the recipe."
    if deadline_exceeded:
        return "out-of-budget", "The time budget ran out before the last epoch."
    simulated = np.column_stack([series.simulated for series in fit.measurements.values()])
    if not np.isfinite(simulated).all():
        return "failed", f"When integrated, the fitted model blows up or is undefined. {advice}"
    # Stricter than the test of a default fit, since Adam stops after its epochs whether or not it has converged.
    failed_series = [
        series
        for series in compute_solution_diagnostics(fit.solution, simulated)
        if series.is_systematic and series.relative_rmse > MAX_ACCEPTABLE_ERROR
    ]
    if failed_series:
        errors = describe_errors(failed_series)
        return "failed", f"When integrated, the fitted model misses {errors} of the spread of the data. {advice}"
    return "converged", ""


def _remove_errors(item: Any) -> Any:
    """Return `item` with NaN errors. They are valid at the maximum of the likelihood, which a recipe does not seek."""
    if isinstance(item, Band):
        return _build_empty_band(item.value)
    if isinstance(item, Estimate):
        return Estimate(item.value, np.nan, (np.nan, np.nan))
    if isinstance(item, dict):
        return {name: _remove_errors(value) for name, value in item.items()}
    return Trajectory(**_remove_errors(vars(item))) if isinstance(item, Trajectory) else item


def _build_empty_band(values: np.ndarray) -> Band:
    """Return a band whose limits are NaN."""
    return Band(values, np.full_like(values, np.nan), np.full_like(values, np.nan))
