"""Alternate between the optimum and the noise, the curves' priors and the discretisation that it shows."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dynamics.runtime.deadline import Deadline
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import refit, replace_hyperparameters
from pinn.smoothing.evidence import MarginalLikelihood
from pinn.smoothing.prior_selection import update_roughness

_MAX_ROUND_COUNT = 14
_MAX_DIVERGED_ROUND_COUNT = 3  # in a row
_LOG_NOISE_TOLERANCE = 0.25
_FLOOR_TOLERANCE = 0.03  # relative
_DEVIANCE_TOLERANCE = 10.0


def estimate_hyperparameters(solution: Solution, deadline: Deadline, min_round_count: int = 0) -> Solution:
    """Update the noise, the priors and the discretisation, and refit, until none of them changes."""
    problem, diverged_count = solution.problem, 0
    if problem.fits_noise_jointly and not solution.hyperparameters.curve_priors:
        return solution
    relative_noise = problem.observations.compute_relative_noise(solution.hyperparameters.noise)
    for round_index in range(_MAX_ROUND_COUNT):
        if deadline.expired or diverged_count == _MAX_DIVERGED_ROUND_COUNT:
            break
        updated, resolutions, deviance_gain = _update_hyperparameters(solution)
        previous_noise = relative_noise
        relative_noise = problem.observations.compute_relative_noise(updated.hyperparameters.noise)
        is_stable = (
            np.abs(np.log(relative_noise / previous_noise)).max() < _LOG_NOISE_TOLERANCE
            and deviance_gain < _DEVIANCE_TOLERANCE
            # Constants follow the weights that a floor gives, whereas a curve follows the data under any.
            and (bool(updated.hyperparameters.curve_priors) or _has_stable_floors(solution, updated))
            and solution.converged
            and round_index >= min_round_count
        )
        refined = updated.refine_discretization(halve_cells=_requires_more_cells(updated, resolutions))
        if is_stable and refined is updated:
            return updated
        solution = refit(refined, deadline, max_step_count=6)
        is_diverged = not solution.converged and not solution.objective < 500 * problem.observations.data.size
        diverged_count = diverged_count + 1 if is_diverged else 0
    return solution


def _has_stable_floors(previous: Solution, updated: Solution) -> bool:
    pairs = zip(previous.hyperparameters.noise, updated.hyperparameters.noise, strict=True)
    return all(math.isclose(old.floor, new.floor, rel_tol=_FLOOR_TOLERANCE) for old, new in pairs)


def _update_hyperparameters(solution: Solution) -> tuple[Solution, dict[str, float], float]:
    """Return the point under new noise and priors, each curve's relative error, and the fall in deviance to expect."""
    observations, hyperparameters = solution.problem.observations, solution.hyperparameters
    likelihood = MarginalLikelihood(solution, solution.linearize())
    priors = hyperparameters.curve_priors
    noise = hyperparameters.noise
    abrupt_names = [name for name, prior in priors.items() if prior.roughness is not None]
    for name in abrupt_names:
        priors = update_roughness(likelihood, priors, name, 1)[0]
    priors, factor = likelihood.optimize_priors(priors, [name for name in priors if name not in abrupt_names])
    posterior = likelihood.linear.build_posterior(priors)
    expected = posterior.predict_after_step()
    max_deviance = observations.compute_deviance(solution.predicted, noise) + len(observations.data)
    if not observations.compute_deviance(expected, noise) < max_deviance:  # the step is beyond the linear model
        expected = solution.predicted
    if not solution.problem.fits_noise_jointly:
        leverages = posterior.compute_leverages()
        # Without the limit, the noise of a short series would grow without bound.
        tempered = np.minimum(leverages * hyperparameters.tempering, observations.is_measured.sum(axis=0) / 2)
        noise = observations.estimate_noise(expected, noise, np.maximum(leverages, tempered))
    resolutions = {
        name: factor
        * float(np.median(posterior.compute_curve_errors(name, solution.curve_times)))
        / solution.parameter_magnitudes[name]
        for name in priors
    }
    gain = observations.compute_deviance(solution.predicted, noise) - observations.compute_deviance(expected, noise)
    priors = {name: replace(prior, amplitude=prior.amplitude * factor) for name, prior in priors.items()}
    return replace_hyperparameters(solution, noise=noise, curve_priors=priors), resolutions, gain


def _requires_more_cells(solution: Solution, resolutions: dict[str, float]) -> bool:
    """Return whether the data determine more of some spline than its cells can follow."""
    if not resolutions or solution.spline_basis.cell_count > 0.6 * len(np.unique(solution.problem.row_times)):
        return False
    for name, resolution in resolutions.items():
        if spline := solution.get_spline(name):
            # The sixth difference is the jump in the fifth derivative, which bounds what quintic pieces miss.
            error = 1e-3 * np.abs(np.diff(spline.coefficients, 6)).max() / solution.parameter_magnitudes[name]
            if error > max(2e-5, 0.2 * resolution):
                return True
    return False
