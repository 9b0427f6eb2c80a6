"""The verdict and the band of each parameter that a model declares as varying."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from dynamics.results.record import Adequacy, Verdict
from dynamics.statistics.estimates import Band, Estimate
from pinn.estimation.interfaces import Inflation, Posterior, Solution
from pinn.inference.networks import build_curve_networks
from pinn.inference.uncertainty import Uncertainty
from pinn.result import Curve
from pinn.time_varying.curve_fitting import Conclusion

_MAX_UNSEEN_CHANGE = 0.5  # of its magnitude: data that would miss a larger change cannot call a parameter constant
_MIN_EXPLAINED_RATIO = 3.0  # to the variance that is left, for a curve to count in a model that misses the data


def summarize_curves(
    conclusion: Conclusion,
    uncertainty: Uncertainty,
    constants: Mapping[str, Estimate],
    adequacy: Adequacy,
    dense_times: np.ndarray,
) -> dict[str, Curve]:
    solution, dependence, curves = conclusion.solution, conclusion.time_dependence, {}
    if dependence is None:
        return {}
    problem, free_names = solution.problem, set(solution.hyperparameters.curve_priors)
    networks = build_curve_networks(solution)
    # The bands must also hold if the curves that were found constant vary as much as the data allow.
    all_free = dependence.linear.build_posterior() if len(dependence.log_bayes_factors) > len(free_names) else None
    for name in (name for name in problem.model.parameters if name in dependence.log_bayes_factors):
        drift_errors = np.zeros(1) if name in problem.model.open_terms else dependence.compute_drift_errors(name)
        drift_errors *= uncertainty.inflation.factor
        ruled_out, partners = uncertainty.quantile * float(np.median(drift_errors)), dependence.links[name]
        verdict: Verdict
        if name in free_names:
            is_confounded = uncertainty.links[name] & free_names or name in dependence.interchangeable
            is_unreliable = conclusion.sensor_fault or _can_absorb_lack_of_fit(conclusion, name, adequacy)
            verdict = "undetermined" if is_confounded or is_unreliable else "varying"
        else:
            magnitude = max(abs(constants[name].value), 0.1 * problem.magnitudes[name])
            is_unidentified = np.isinf(constants[name].std_error) and not uncertainty.links[name]
            is_loose = uncertainty.laplace_errors[problem.parameters.get_index(name)] > 0.5 * magnitude
            verdict = (
                "undetermined"
                if is_unidentified or is_loose or ruled_out > _MAX_UNSEEN_CHANGE * magnitude
                else "constant"
            )
        if verdict == "constant":
            partners = partners & set(dependence.log_bayes_factors)
        row_count, times = len(problem.row_times), np.r_[problem.row_times, dense_times]
        parts = _compute_band(uncertainty, name, times, (dependence.solution, all_free) if all_free else None)
        curves[name] = Curve(
            verdict=verdict,
            band=Band(*parts[:, :row_count]),
            dense=Band(*parts[:, row_count:]),
            weights=networks[name],
            evidence=dependence.log_bayes_factors[name],
            confounded_with=tuple(other for other in problem.model.parameters if other in partners),
            uninformed=dependence.uninformed_spans[name],
            drift=float(drift_errors[-1]),
            ruled_out=ruled_out,
        )
    return curves


def _can_absorb_lack_of_fit(conclusion: Conclusion, name: str, adequacy: Adequacy) -> bool:
    """Beyond ordinary equations no constant rival is fitted, so a curve in an inexact model must explain much."""
    solution, dependence = conclusion.solution, conclusion.time_dependence
    if not solution.problem.equation_class or adequacy == "within-noise" or dependence is None:
        return False
    deviance = 2 * dependence.log_bayes_factors[name] * solution.hyperparameters.max_tempering**2
    return bool(deviance < _MIN_EXPLAINED_RATIO * solution.problem.observations.is_measured.sum())


def _compute_band(
    uncertainty: Uncertainty, name: str, times: np.ndarray, all_free: tuple[Solution, Posterior] | None
) -> np.ndarray:
    """Return the values and the lower and upper limits, shaped (3, times)."""
    solution, space = uncertainty.solution, uncertainty.solution.problem.parameters
    index = space.get_index(name)
    if name in solution.hyperparameters.curve_priors:
        raw, clip = solution.evaluate_curve(name, times)
        values = clip.apply(raw)
        limits = _compute_limits(
            solution, uncertainty.posterior, name, times, uncertainty.inflation, uncertainty.quantile
        )
    else:
        values = np.full(len(times), solution.parameters[index])
        half_width = uncertainty.quantile * uncertainty.laplace_errors[index] * uncertainty.inflation.factor
        limits = [values - half_width, values + half_width]
    if all_free:
        limits += _compute_limits(*all_free, name, times, Inflation(uncertainty.inflation.factor), uncertainty.quantile)
    return np.vstack([values, np.clip([np.min(limits, axis=0), np.max(limits, axis=0)], *space.bounds[:, index])])


def _compute_limits(
    solution: Solution, posterior: Posterior, name: str, times: np.ndarray, inflation: Inflation, quantile: float
) -> list[np.ndarray]:
    # A spline rounds a jump off over about a cell.
    is_abrupt = solution.hyperparameters.curve_priors[name].roughness is not None
    shifts = solution.spline_basis.cell_width * np.array([-0.5, 0, 0.5] if is_abrupt else [0])
    raw_values, clips = zip(*(solution.evaluate_curve(name, times + shift) for shift in shifts), strict=True)
    half_widths = quantile * posterior.compute_curve_errors(name, times, inflation)
    return [
        clips[0].apply(np.min(raw_values, axis=0) - half_widths),
        clips[0].apply(np.max(raw_values, axis=0) + half_widths),
    ]
