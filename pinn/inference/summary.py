"""From a solution to the result that users see."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from dynamics.models.reporting import list_reporting_notes
from dynamics.observation.diagnostics import MAX_ACCEPTABLE_ERROR, classify_adequacy
from dynamics.observation.periodicity import find_hidden_frequency
from dynamics.results.record import Status, is_usable_fit
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.estimates import Band, build_estimate
from dynamics.statistics.metrics import compute_censored_errors
from pinn.estimation.interfaces import OutputGrid, Solution
from pinn.estimation.refits import compute_solution_diagnostics
from pinn.estimation.simulation import verify_solution
from pinn.inference.curves import summarize_curves
from pinn.inference.networks import build_state_networks
from pinn.inference.notes import UNCONVERGED_NOTE, classify_status, generate_notes
from pinn.inference.population import summarize_population
from pinn.inference.profiles import add_profiles
from pinn.inference.score import compute_score, to_source_noise
from pinn.inference.uncertainty import Uncertainty
from pinn.result import Fit, FittedSeries, Trajectory
from pinn.time_varying.curve_fitting import Conclusion

_MAX_DENSE_POINT_COUNT = 20_000


def summarize_fit(
    conclusion: Conclusion,
    deadline: Deadline,
    profiles: Literal["none", "loose", "all"] = "none",
    *,
    seed: int = 0,
    is_fitted: bool = True,
) -> Fit:
    """`profiles` says which constants get one. A solution that is not `is_fitted` was only evaluated."""
    solution, is_cut_short = conclusion.solution, deadline.expired
    problem, plot_grid = solution.problem, solution.build_plot_grid()
    verified = (
        None
        if solution.is_integrated
        else verify_solution(solution, may_restart=solution.converged, plot_grid=plot_grid)
    )
    simulated, failure = (verified.predicted, verified.failure) if verified else (solution.predicted, "")
    diagnostics, frequency = compute_solution_diagnostics(solution, None if failure else simulated), None
    # A profile's rows are no time series, and a filter's innovations are expected to exceed the noise.
    has_plain_residuals = not (problem.model.space_column or problem.is_filtered)
    if classify_adequacy(diagnostics)[0] == "within-noise" and has_plain_residuals:
        frequency = find_hidden_frequency(problem.observations, solution.predicted, diagnostics)
    if frequency:
        diagnostics = [
            replace(series, is_periodic=series.relative_rmse > MAX_ACCEPTABLE_ERROR) for series in diagnostics
        ]
    adequacy, uncertainty = classify_adequacy(diagnostics)[0], Uncertainty(solution, diagnostics, is_fitted)
    status: Status
    if not is_fitted:
        status, message = "evaluated", ""
    elif failure and not is_cut_short:
        status, message = "failed", f"{failure} Check the signs in its equations, its known parameters and its start."
    else:
        status, message = classify_status(solution, diagnostics, is_cut_short)
    is_answer = is_fitted and is_usable_fit(status, adequacy)

    estimates, better_point = uncertainty.compute_intervals(), None
    if profiles != "none" and is_answer:
        estimates, better_point = add_profiles(uncertainty, estimates, profiles == "all", deadline)
    constants = {problem.parameters.names[index]: estimate for index, estimate in estimates.items()}
    dense_times = np.linspace(
        problem.start, problem.end, min(max(400, 4 * solution.spline_basis.cell_count), _MAX_DENSE_POINT_COUNT) + 1
    )
    curves = summarize_curves(conclusion, uncertainty, constants, adequacy, dense_times)
    population, population_notes = summarize_population(uncertainty, seed) if problem.has_random_effects else (None, [])
    runs = _summarize_runs(uncertainty, plot_grid, verified.plot_states if verified else None)
    states = uncertainty.compute_state_bands(solution.build_row_grid())[0]
    joints = uncertainty.compute_run_covariances()
    score, autocorrelations = compute_score(solution, uncertainty.fitted_dof, is_answer, deadline)

    notes = list_reporting_notes(problem.model, problem.source.table, problem.source.series)
    if is_answer:
        notes += [
            *generate_notes(uncertainty, diagnostics, constants, curves, conclusion.sensor_fault),
            *population_notes,
        ]
        if verified and verified.restart_count:
            notes.append("The solution is too sensitive to integrate in one go, so it was checked segment by segment.")
        if not solution.converged and not is_cut_short:
            notes.append(UNCONVERGED_NOTE)
        if better_point:
            notes.append(
                "A profile found a better fit, so this is not the best optimum. Give bounds, or more --starts."
            )
    if frequency and is_fitted:
        notes.append(
            f"The residuals oscillate with a period of {2 * math.pi / frequency:.3g}. Try a guess, or more --starts."
        )
    return Fit(
        status=status,
        adequacy=adequacy if is_fitted else None,
        message=message,
        notes=(*notes, *solution.notes),
        model=problem.model,
        table=problem.source.table,
        constants=constants,
        correlations=uncertainty.correlations[np.ix_(list(estimates), list(estimates))],
        curves=curves,
        dense_times=dense_times,
        states=states,
        measurements=_summarize_series(solution, simulated, autocorrelations),
        runs=runs,
        joints=tuple(joints),
        steps=solution.step_count,
        seconds=deadline.elapsed,
        solution=solution,
        score=score,
        population=population,
        better_point=better_point,
    )


def _summarize_series(
    solution: Solution, simulated: np.ndarray, autocorrelations: Sequence[float]
) -> dict[str, FittedSeries]:
    problem, result = solution.problem, {}
    fitted, simulated = map(problem.interpolate_to_source_rows, (solution.predicted, simulated))
    noises = zip(solution.measurement_noise, to_source_noise(problem, solution.measurement_noise), strict=True)
    for index, (series, (fitted_noise, noise)) in enumerate(zip(problem.source.series, noises, strict=True)):
        parts = {"floor": noise.floor, "correlation": autocorrelations[index], "below_limit": series.is_censored.sum()}
        for run_index, scale in problem.observations.find_run_scales(index, fitted_noise).items():
            parts[f"level[{problem.source.table.run_names[run_index]}]"] = scale * problem.group_size**0.5
        result[series.name] = FittedSeries(
            label=series.label,
            data=series.values,
            fitted=fitted[:, index],
            simulated=simulated[:, index],
            errors=compute_censored_errors(simulated[:, index], series.values, series.is_censored),
            noise_kind=noise.kind,
            noise_level=noise.scale,
            noise_parts={name: float(value) for name, value in parts.items() if value},
        )
    return result


def _summarize_runs(uncertainty: Uncertainty, grid: OutputGrid, simulated: np.ndarray | None) -> tuple[Trajectory, ...]:
    """`simulated` holds the states of an independent integration, unless the solution's own are one."""
    solution, source = uncertainty.solution, uncertainty.solution.problem.source
    (bands, errors), networks = uncertainty.compute_state_bands(grid), build_state_networks(solution)
    observed, runs = solution.evaluate_observables(grid, simulated), []
    states = solution.evaluate_states(grid) if simulated is None else simulated
    for index, (run, rows) in enumerate(zip(source.runs, grid.run_slices, strict=True)):
        pairs = zip(bands.items(), errors[rows.start], strict=True)
        runs.append(
            Trajectory(
                name=run.name,
                times=grid.times[rows],
                states={name: Band(band.value[rows], band.low[rows], band.high[rows]) for name, band in bands.items()},
                simulated=dict(zip(bands, states[rows].T, strict=True)),
                observed={series.name: values for series, values in zip(source.series, observed[rows].T, strict=True)},
                start={
                    name: build_estimate(band.value[rows.start], error, uncertainty.residual_dof)
                    for (name, band), error in pairs
                },
                weights=networks[index] if networks else None,
                positions=None if grid.positions is None else grid.positions[rows],
            )
        )
    return tuple(runs)
