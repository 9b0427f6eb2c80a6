"""Whether constant parameters explain the data as well as the curves do, given some ordinary fault of measurement.

A free curve absorbs whatever the model lacks. So the constant model is fitted by itself, with its own noise, which may
be autocorrelated, and then with a sensor's offset, drift or lag.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from dynamics.observation.diagnostics import find_lack_of_fit
from dynamics.runtime.deadline import Deadline
from pinn.estimation.curve_prior import flatten_priors
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import MAX_DENSE_PARAMETER_COUNT, Solution
from pinn.estimation.refits import compute_solution_diagnostics, find_links
from pinn.search.hyperparameters import estimate_hyperparameters
from pinn.search.noise_comparison import fit_alternative_noises, fit_from_guess
from pinn.time_varying.classification import MIN_LOG_BAYES_FACTOR, estimate_residual_autocorrelations

_FAULT_SIZE = 0.05  # the sd of a sensor's offset or drift over the data's range, and its longest lag over the span
_LAGS = _FAULT_SIZE * 0.6 ** np.arange(8)
_CORRECTION_COUNT = 3  # the fault is found by linear regression, and each refit squares its error


@dataclass(frozen=True)
class ConstantRival:
    solution: Solution  # the constant model, fitted to the data as they are
    fault: str  # in words; empty if it needs none
    log_bayes_factor: float  # for the curves over it


def find_constant_rival(varying: Solution, deadline: Deadline) -> ConstantRival | None:
    """Return the simplest that does about as well as the curves of `varying`, if there is one."""
    observations = varying.problem.observations
    # No fault of a usual size leaves more than this.
    noise_rmse = np.maximum(_compute_rmse(varying, varying.predicted - observations.data), observations.model_free_sds)
    max_rmse = 3 * noise_rmse + _FAULT_SIZE * _compute_ranges(varying)
    if _is_beyond_constants(varying, max_rmse):
        return None
    guess, fits = varying.solver.build_constant_guess(varying), []
    with suppress(*REFIT_ERRORS):
        first = varying.solver.minimize(varying.problem, guess, deadline=deadline)
        if first and not (_compute_rmse(first, first.predicted - observations.data) > max_rmse).any():
            first = estimate_hyperparameters(first, deadline)
            fits = [first, *fit_alternative_noises(first, guess, deadline)] if np.isfinite(first.cost) else []
    if not fits:
        return None
    deviance, constant = min(((_compute_marginal_deviance(fit), fit) for fit in fits), key=lambda pair: pair[0])
    target = _compute_marginal_deviance(varying)
    if (log_bayes_factor := (deviance - target) / 2) < MIN_LOG_BAYES_FACTOR:
        return ConstantRival(constant, "", log_bayes_factor)
    rivals = [
        ConstantRival(constant, fault, (score - target) / 2) for fault, score in _fit_faults(constant, target, deadline)
    ]
    best = min(rivals, key=lambda rival: rival.log_bayes_factor, default=None)
    return best if best and best.log_bayes_factor < MIN_LOG_BAYES_FACTOR else None


def _compute_ranges(solution: Solution) -> np.ndarray:
    data = solution.problem.observations.data
    return np.asarray(np.nanmax(data, axis=0) - np.nanmin(data, axis=0))


def _compute_rmse(solution: Solution, errors: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt(np.mean(errors**2, axis=0, where=solution.problem.observations.is_uncensored)))


def _is_beyond_constants(varying: Solution, max_rmse: np.ndarray) -> bool:
    """Return whether flat curves would miss by more than `max_rmse`, with no constant able to take over their part."""
    if any(find_links(varying).values()):
        return False
    priors = varying.hyperparameters.curve_priors
    predicted = varying.linearize().build_posterior(flatten_priors(priors, priors)).predict_after_step()
    return bool((_compute_rmse(varying, predicted - varying.predicted) > max_rmse).any())


def _compute_deviance(solution: Solution) -> float:
    return solution.problem.observations.compute_deviance(solution.predicted, solution.hyperparameters.noise)


def _compute_penalized_deviance(solution: Solution) -> float:
    posterior = solution.linearize().build_posterior()
    return _compute_deviance(solution) + posterior.penalty + posterior.compute_constants_log_determinant()


def _compute_marginal_deviance(solution: Solution) -> float:
    """Return twice the negative log evidence, up to what all rivals share, under noise that may be autocorrelated."""
    linear, priors = solution.linearize(holds_confounded=False), solution.hyperparameters.curve_priors
    free = linear.build_posterior()
    flat = linear.build_posterior(flatten_priors(priors, priors)) if priors else free
    diagnostics = compute_solution_diagnostics(solution)
    deviance = _compute_deviance(solution) + free.penalty + flat.compute_constants_log_determinant()
    deviance += free.log_determinant - flat.log_determinant
    value_counts = solution.problem.observations.is_uncensored.sum(axis=0)
    for series, count in zip(diagnostics, value_counts, strict=True):  # the user's sds may be too small
        deviance -= count * (series.sd_ratio**2 - 1 - 2 * math.log(series.sd_ratio))
    if not find_lack_of_fit(diagnostics):
        deviance -= sum(estimate.penalized_gain for estimate in estimate_residual_autocorrelations(solution, free))
    return float(deviance)


def _fit_faults(constant: Solution, target: float, deadline: Deadline) -> Iterator[tuple[str, float]]:
    """Yield each fault that might reach the deviance `target`, in words, with that of the model that allows for it."""
    problem, observations = constant.problem, constant.problem.observations
    if problem.free_parameter_count > MAX_DENSE_PARAMETER_COUNT:
        return
    shortfall = _compute_penalized_deviance(constant) - target
    for kind in ("offset", "drift", "lag"):
        corrected, shifts = constant, np.zeros(observations.data.shape)
        for correction_index in range(_CORRECTION_COUNT):
            shifts, penalty, gain = _estimate_fault(corrected, shifts, kind)
            # Far from the data the regression understates the gain, but it still removes most of the lack of fit.
            if deadline.expired or (
                not correction_index and gain < min(shortfall / 2, 2 * observations.is_measured.sum())
            ):
                break
            shifted = problem.with_data(observations.data - shifts)
            if (refitted := fit_from_guess(constant.solver, shifted, corrected.to_initial_guess(), deadline)) is None:
                break
            corrected = refitted
        else:
            size = np.abs(shifts[observations.is_measured]).max()
            yield f"a sensor's {kind} of up to {size:.2g}", _compute_penalized_deviance(corrected) + penalty


def _estimate_fault(solution: Solution, shifts: np.ndarray, kind: str) -> tuple[np.ndarray, float, float]:
    """Return the fault's best shift of each value, its penalty, and the fall in deviance to expect.

    The data of `solution` already have `shifts` subtracted.
    """
    observations = solution.problem.observations
    mask = observations.is_measured
    (residuals, weights) = observations.compute_residuals(solution.predicted, solution.hyperparameters.noise)
    fitted = np.linalg.qr(solution.linearize().build_posterior().compute_fitted_directions()[mask])[0]
    target = (shifts * weights - residuals)[mask]
    target -= fitted @ (fitted.T @ target)
    candidates = []
    for unit_shifts in _build_unit_shifts(solution, kind):
        columns = (unit_shifts[:, :, None] * weights[:, :, None] * np.eye(unit_shifts.shape[1]))[mask]
        columns -= fitted @ (fitted.T @ columns)
        precision = np.eye(columns.shape[1]) + columns.T @ columns
        sizes = np.linalg.solve(precision, columns.T @ target)
        if kind == "lag":
            sizes = sizes.clip(0, 1.5)
        squares = float(np.sum((target - columns @ sizes) ** 2))
        penalty = float(sizes @ sizes + np.linalg.slogdet(precision)[1])
        gain = len(target) * math.log((target @ target + 1e-300) / (squares + 1e-300))
        candidates.append((squares, unit_shifts * sizes, penalty, gain))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _build_unit_shifts(solution: Solution, kind: str) -> np.ndarray:
    """Return what a fault of a usual size would add to the data, shaped (candidates, rows, series)."""
    observations, predicted = solution.problem.observations, solution.predicted
    elapsed = (observations.times - observations.start_times[observations.run_index]) / solution.problem.span
    if kind != "lag":
        profile = elapsed if kind == "drift" else np.ones(len(elapsed))
        return np.outer(profile, _FAULT_SIZE * _compute_ranges(solution))[None]
    shifts = np.zeros((len(_LAGS), *predicted.shape))
    for row in np.flatnonzero(np.diff(observations.run_index) == 0) + 1:  # exact for a prediction linear between rows
        steps = ((elapsed[row] - elapsed[row - 1]) / _LAGS + 1e-12)[:, None]
        shifts[:, row] = (
            shifts[:, row - 1] * np.exp(-steps) + (predicted[row] - predicted[row - 1]) * np.expm1(-steps) / steps
        )
    return shifts
