"""From an optimum to the answer: free the declared curves, keep those that must vary, and converge."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dynamics.observation.diagnostics import classify_adequacy, compute_autocorrelation_inflation, find_lack_of_fit
from dynamics.runtime.deadline import Deadline
from pinn.estimation.curve_prior import build_initial_prior, flatten_priors
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import (
    compute_solution_diagnostics,
    refit,
    replace_hyperparameters,
)
from pinn.search.hyperparameters import estimate_hyperparameters
from pinn.smoothing.evidence import MarginalLikelihood
from pinn.smoothing.prior_selection import select_prior_kind
from pinn.time_varying.classification import (
    MIN_LOG_BAYES_FACTOR,
    TimeDependence,
    classify_time_dependence,
    estimate_residual_autocorrelations,
)
from pinn.time_varying.constant_rival import find_constant_rival
from pinn.time_varying.hidden_autocorrelation import estimate_hidden_autocorrelations

_MAX_TEMPERING_COUNT = 3


@dataclass(frozen=True)
class Conclusion:
    solution: Solution
    time_dependence: TimeDependence | None = None  # None if the model declares no curve
    sensor_fault: str = ""  # one that would explain the data as well as the curves do


def _add_flat_curves(solution: Solution) -> Solution:
    priors, magnitudes = solution.hyperparameters.curve_priors, solution.parameter_magnitudes
    return replace_hyperparameters(
        solution,
        curve_priors={
            name: priors.get(name) or build_initial_prior(magnitudes[name], solution.spline_basis)
            for name in solution.problem.model.varying
        },
    )


def release_curves(solution: Solution, deadline: Deadline) -> Solution:
    """Return the fit with every declared curve free, from one that may hold some of them constant."""
    old_priors = solution.hyperparameters.curve_priors
    if len(old_priors) == len(solution.problem.model.varying):
        return estimate_hyperparameters(solution, deadline) if old_priors else solution
    released = _add_flat_curves(solution)
    if solution.problem.equation_class and not old_priors:  # a descent is costly, so a score test comes first
        likelihood, priors = MarginalLikelihood(released, released.linearize()), released.hyperparameters.curve_priors
        priors = likelihood.optimize_priors(priors, list(priors))[0]
        gain = likelihood.compute_deviance(flatten_priors(priors, priors)) - likelihood.compute_deviance(priors)
        released = replace_hyperparameters(released, curve_priors=priors)
        if gain < 2 * MIN_LOG_BAYES_FACTOR:
            return released
    return estimate_hyperparameters(refit(released, deadline), deadline)


def select_curves(solution: Solution, deadline: Deadline) -> Conclusion:
    """Collapse the free curves that need not vary, and give the others the kind of prior that suits them."""
    if not solution.hyperparameters.curve_priors:
        return Conclusion(solution)
    priors, time_dependence = classify_time_dependence(solution)
    if priors.keys() != solution.hyperparameters.curve_priors.keys():
        solution = estimate_hyperparameters(refit(solution, deadline, curve_priors=priors), deadline)
    if (current := solution.hyperparameters.curve_priors) and not deadline.expired:
        likelihood, selected = MarginalLikelihood(solution, solution.linearize()), current
        for name in current:
            selected = select_prior_kind(likelihood, selected, name)
        if selected != current:
            solution = estimate_hyperparameters(refit(solution, deadline, curve_priors=selected), deadline)
    return Conclusion(solution, time_dependence)


def finalize_fit(solution: Solution, deadline: Deadline) -> Conclusion:
    """Select the curves and their priors, again if the noise proves to be autocorrelated, and converge."""
    conclusion = select_curves(solution, deadline)
    if solution.hyperparameters.curve_priors and solution.marginal_log_likelihood is None:
        conclusion = _apply_tempering(solution, conclusion, deadline)
    return replace(conclusion, solution=solution.solver.finalize(conclusion.solution, deadline))


def _apply_tempering(free: Solution, untempered: Conclusion, deadline: Deadline) -> Conclusion:
    """Return the selection under a likelihood that is tempered for autocorrelated noise. In `free`, all curves are."""
    observations = free.problem.observations
    conclusion = untempered
    hyperparameters = untempered.solution.hyperparameters
    hidden = np.zeros(len(hyperparameters.noise))
    if hyperparameters.curve_priors and hyperparameters.max_tempering == 1 and not free.problem.fits_noise_jointly:
        hidden = estimate_hidden_autocorrelations(conclusion.solution)
    # A free curve follows autocorrelated noise and hides part of it, so each estimate is too low until the last.
    for _ in range(_MAX_TEMPERING_COUNT):
        diagnostics = compute_solution_diagnostics(conclusion.solution)
        tempering = np.array([compute_autocorrelation_inflation(observations, diagnostics, rho) for rho in hidden])
        if (
            (tempering < 1.15 * free.hyperparameters.tempering).all()
            or find_lack_of_fit(diagnostics)
            or deadline.expired
        ):
            break
        free = estimate_hyperparameters(refit(free, deadline, tempering=tempering), deadline, min_round_count=2)
        conclusion = select_curves(free, deadline)
    selected = conclusion.solution
    if hidden.any() and not selected.hyperparameters.curve_priors:
        if classify_adequacy(compute_solution_diagnostics(selected))[0] == "poor":
            # The curves are needed after all. They keep their priors, and the errors allow for the autocorrelation.
            tempered = refit(untempered.solution, deadline, tempering=selected.hyperparameters.tempering)
            return replace(untempered, solution=tempered)
        estimates = estimate_residual_autocorrelations(selected, selected.linearize().build_posterior())
        if not any(estimate.penalized_gain for estimate in estimates):
            # The estimate held only beside the curves. The constant rival is then tried under independent noise.
            return untempered
    return conclusion


def compare_with_constants(conclusion: Conclusion, deadline: Deadline) -> Conclusion:
    """Return the constant model if it does as well as the curves, or note a sensor's fault that would let it."""
    solution, problem = conclusion.solution, conclusion.solution.problem
    # The rivals are scored by a sum over residuals, which the likelihood of a population or a filter is not.
    if (
        not solution.hyperparameters.curve_priors
        or problem.model.open_terms
        or problem.has_random_effects
        or problem.equation_class
        or deadline.expired
    ):
        return conclusion
    if (rival := find_constant_rival(solution, deadline)) is None:
        return conclusion
    if rival.fault:
        return replace(conclusion, sensor_fault=rival.fault)
    constant = solution.solver.finalize(rival.solution, deadline)
    time_dependence = classify_time_dependence(_add_flat_curves(constant))[1]  # what the data would allow of a curve
    log_bayes_factors = dict.fromkeys(time_dependence.log_bayes_factors, rival.log_bayes_factor)
    return Conclusion(constant, replace(time_dependence, log_bayes_factors=log_bayes_factors))
