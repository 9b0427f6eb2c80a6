"""Which curves the data need to vary, and where the data say nothing about them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dynamics.observation.autocorrelation import AutocorrelationEstimate, estimate_autocorrelation
from pinn.estimation.curve_prior import CurvePrior, flatten_priors
from pinn.estimation.interfaces import LinearModel, Posterior, Solution
from pinn.estimation.refits import find_links
from pinn.smoothing.evidence import MarginalLikelihood

MIN_LOG_BAYES_FACTOR = 3.0  # odds of 20 to 1
MAX_AUTOCORRELATION = 0.9  # beyond this, noise could pass for any smooth curve
_MIN_RELATIVE_VARIATION = 1e-4  # less is what rounding or an ODE solver leaves in exact data


@dataclass(frozen=True)
class TimeDependence:
    """What was learnt while every declared curve was free."""

    solution: Solution
    linear: LinearModel
    log_bayes_factors: dict[str, float]  # for varying over constant
    links: dict[str, set[str]]
    interchangeable: set[str]  # something varies, but any one of several curves explains it
    uninformed_spans: dict[str, tuple[tuple[float, float], ...]]

    def compute_drift_errors(self, name: str) -> np.ndarray:
        """Return, in order of time, the standard error of a curve that may drift slowly by half its magnitude."""
        prior = CurvePrior(0.5 * self.solution.parameter_magnitudes[name], self.solution.problem.span, 2)
        return _compute_errors_under_prior(self.solution, self.linear, name, prior)


def classify_time_dependence(solution: Solution) -> tuple[dict[str, CurvePrior], TimeDependence]:
    """Return the priors of the curves that must stay free. The others are removed one by one, the weakest first."""
    linear = solution.linearize(holds_confounded=False)  # a curve is not needed if a constant can do its part
    likelihood = MarginalLikelihood(solution, linear)
    links = find_links(solution)
    magnitudes = solution.parameter_magnitudes
    priors = dict(solution.hyperparameters.curve_priors)
    declared, kept, is_flat = list(priors), list(priors), {}
    log_bayes_factors: dict[str, float] = {}
    for name in declared:
        raw, clip = solution.evaluate_curve(name, solution.curve_times)
        is_flat[name] = np.std(clip.apply(raw)) <= _MIN_RELATIVE_VARIATION * magnitudes[name]

    def remove_curve(name: str, substitutes: list[str]) -> tuple[float, dict[str, CurvePrior]]:
        """Return the log evidence lost with a curve, once `substitutes` have had the chance to take over its part."""
        reduced, relative_amplitude = flatten_priors(priors, [name]), priors[name].amplitude / magnitudes[name]
        if (
            substitutes
            and not is_flat[name]
            and likelihood.compute_deviance(reduced) > deviance + 2 * MIN_LOG_BAYES_FACTOR
        ):
            for substitute in substitutes:
                reduced[substitute] = replace(priors[name], amplitude=relative_amplitude * magnitudes[substitute])
            reduced = likelihood.optimize_priors(reduced, substitutes)[0]
        return (likelihood.compute_deviance(reduced) - deviance) / 2, reduced

    while kept:
        deviance = likelihood.compute_deviance(priors)
        trials = {name: remove_curve(name, [other for other in kept if other in links[name]]) for name in kept}
        log_bayes_factors |= {name: min(loss, 0.0) if is_flat[name] else loss for name, (loss, _) in trials.items()}
        # An open term stays free: the search for its formula tries a constant among the rest.
        removable = [name for name in kept if name not in solution.problem.model.open_terms]
        weakest = min(removable, key=log_bayes_factors.__getitem__, default=None)
        if weakest is None or log_bayes_factors[weakest] > MIN_LOG_BAYES_FACTOR:
            break
        kept.remove(weakest)
        priors = trials[weakest][1]

    interchangeable, selected = set(), {name: priors[name] for name in kept}
    for name in kept:
        for other in (other for other in declared if other in links[name] and other not in kept):
            loss, swapped = remove_curve(name, [other])
            if loss < 2 * MIN_LOG_BAYES_FACTOR:
                interchangeable |= {name, other}
                selected[other] = swapped[other]
    uninformed_spans = {name: _find_uninformed_spans(solution, linear, name) for name in declared}
    if solution.problem.fits_noise_jointly or not all(
        noise.distribution.is_gaussian for noise in solution.hyperparameters.noise
    ):
        linear = solution.linearize(for_errors=True, holds_confounded=False)
    return selected, TimeDependence(solution, linear, log_bayes_factors, links, interchangeable, uninformed_spans)


def _compute_errors_under_prior(solution: Solution, linear: LinearModel, name: str, prior: CurvePrior) -> np.ndarray:
    posterior = linear.build_posterior({**solution.hyperparameters.curve_priors, name: prior})
    return posterior.compute_curve_errors(name, solution.curve_times)


def _find_uninformed_spans(solution: Solution, linear: LinearModel, name: str) -> tuple[tuple[float, float], ...]:
    """Return the spans of time in which the curve could change by half its magnitude without the data showing it."""
    problem, magnitude = solution.problem, solution.parameter_magnitudes[name]
    prior = CurvePrior(magnitude, max(problem.span / 6, solution.spline_basis.cell_width), 2)
    is_uninformed = _compute_errors_under_prior(solution, linear, name, prior) > 0.5 * magnitude
    times = np.r_[problem.start, solution.curve_times[1:]].tolist()
    spans = (
        (times[first], times[end - 1])
        for first, end in np.flatnonzero(np.diff(np.r_[0, is_uninformed, 0])).reshape(-1, 2)
    )
    return tuple((start, end) for start, end in spans if end - start > 0.03 * problem.span)


def estimate_residual_autocorrelations(solution: Solution, posterior: Posterior) -> list[AutocorrelationEstimate]:
    """Return that of each series' residuals, beside all that the constants of `posterior` could have fitted."""
    observations, directions = solution.problem.observations, posterior.compute_fitted_directions()
    residuals = observations.compute_residuals(solution.predicted, solution.hyperparameters.noise)[0]
    return [
        estimate_autocorrelation(
            residuals[mask, index], observations.find_run_starts(mask), directions[mask, index], MAX_AUTOCORRELATION
        )
        for index, mask in enumerate(observations.is_uncensored.T)
    ]
