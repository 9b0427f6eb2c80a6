"""The log-likelihood of a fit, in a form that other fits and other tools can be compared with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dynamics.observation.likelihood import (
    AutocorrelationGain,
    SeriesLikelihood,
    compute_autocorrelation_gain,
    compute_log_likelihood,
)
from dynamics.observation.model import Noise
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.estimates import Score
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import Solution
from pinn.estimation.problem import EstimationProblem
from pinn.estimation.refits import refit, replace_hyperparameters


def to_source_noise(problem: EstimationProblem, noise: Noise) -> Noise:
    """Return the noise of the user's rows, which is larger than that of the fitted means of groups."""
    if problem.group_size == 1:
        return noise
    observations, result = problem.observations, []
    for model, mask, series in zip(noise, observations.is_measured.T, problem.source.series, strict=True):
        run_factors = np.ones(len(problem.source.runs))
        run_factors[observations.run_index[mask]] = model.scale_factors
        factors = run_factors[problem.source.table.run_index[~np.isnan(series.values)]] if np.ptp(run_factors) else 1.0
        result.append(replace(model, scale=model.scale * problem.group_size**0.5, scale_factors=factors))
    return tuple(result)


def compute_score(
    solution: Solution, fitted_dof: float, allows_autocorrelation: bool, deadline: Deadline
) -> tuple[Score, tuple[float, ...]]:
    """Return the maximised log-likelihood, and each series' autocorrelation in it.

    A fit that is not usable must be scored with independent noise, since AR(1) noise would replace its model.
    """
    problem, noise, priors = solution.problem, solution.hyperparameters.noise, solution.hyperparameters.curve_priors
    parameter_count = fitted_dof if priors else float(problem.free_parameter_count)
    if problem.fits_noise_jointly:
        parameter_count += solution.auxiliary_parameter_count
    else:
        # The reported scales are corrected for the degrees of freedom, which would handicap the larger of two models.
        noise = problem.observations.maximize_scales(solution.predicted, noise)
        parameter_count += problem.observations.count_noise_parameters(noise)
    data, predicted = problem.source.data, problem.interpolate_to_source_rows(solution.predicted)
    masks, gain = ~np.isnan(data.T), AutocorrelationGain.create_zero(len(noise))
    if (log_likelihood := solution.marginal_log_likelihood) is None:
        triples = zip(data.T, masks, to_source_noise(problem, noise), strict=True)
        series = [SeriesLikelihood(column[mask], mask[mask], model, False) for column, mask, model in triples]
        log_likelihood = compute_log_likelihood(
            series, [column[mask] for column, mask in zip(predicted.T, masks, strict=True)]
        )
        # A population and a filter model the dependence between rows themselves, and rows in space have no one order.
        if allows_autocorrelation and not problem.model.space_column:
            gain = _compute_gain(solution, noise, deadline)
    return gain.add_to(Score(log_likelihood, parameter_count, int(masks.sum()))), gain.autocorrelations


def _compute_gain(solution: Solution, noise: Noise, deadline: Deadline) -> AutocorrelationGain:
    """Where rows were averaged, the autocorrelation is that of the groups' means."""
    observations = solution.problem.observations

    def refit_series(series: Sequence[SeriesLikelihood]) -> list[np.ndarray] | None:
        nonlocal solution
        if deadline.expired:
            return None
        autocorrelations = np.array([item.autocorrelation for item in series])
        try:
            solution = replace_hyperparameters(
                solution, noise=tuple(item.noise for item in series), autocorrelations=autocorrelations, tempering=1.0
            )
            if solution.is_integrated:
                solution = refit(solution, deadline, tolerance=5e-3, max_step_count=6)
            else:
                solution = solution.solver.finalize(solution, deadline)
            # Large residuals converge slowly, but any point that solves the equations has a valid likelihood.
            return None if solution.infeasibility else observations.split_by_series(solution.predicted)
        except REFIT_ERRORS:
            return None

    # A refit would change the degrees of freedom of a free curve.
    refit_function = None if solution.hyperparameters.curve_priors else refit_series
    predicted = observations.split_by_series(solution.predicted)
    return compute_autocorrelation_gain(observations.build_series_likelihoods(noise), predicted, refit_function)
