"""Which kind of prior suits a curve in time: smooth, rough, periodic, or constant between abrupt changes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pinn.estimation.curve_prior import CurvePrior, CurvePriors
from pinn.estimation.splines import SplineCurve
from pinn.smoothing.evidence import MarginalLikelihood

_SMOOTHING_KERNEL = np.array([1, 2, 3, 2, 1]) / 3
# In deviance. Smoothness is a strong claim that narrows the bands, so it needs evidence.
_SMOOTHNESS_PENALTY = 3.0
_PERIODICITY_PENALTY = 6.0  # a frequency selected from among about twenty
_ABRUPTNESS_PENALTY = 20.0  # noise can pass for a jump at any of many times
_PENALTY_PER_DOF = 3.0  # local roughness is fitted to the same variation that it then explains


def select_prior_kind(likelihood: MarginalLikelihood, priors: CurvePriors, name: str) -> CurvePriors:
    """Return `priors` with that of one curve replaced, if another kind explains the data better."""
    solution, smooth = likelihood.solution, priors[name]
    if (spline := solution.get_spline(name)) is None:
        return priors
    errors = likelihood.linear.build_posterior(priors).compute_curve_errors(name, solution.curve_times)
    if errors.max() < 1e-4 * solution.parameter_magnitudes[name]:
        return priors  # the data leave the prior nothing to decide
    baseline = likelihood.compute_deviance(priors)
    rough = likelihood.optimize_priors({**priors, name: replace(smooth, order=2, length=2 * smooth.length)}, [name])[0]
    candidates = [(baseline + _SMOOTHNESS_PENALTY, priors), (likelihood.compute_deviance(rough), rough)]
    if periodic := _fit_periodic_prior(likelihood, priors, name, spline):
        candidates.append((likelihood.compute_deviance(periodic) + _PERIODICITY_PENALTY, periodic))
    if (
        baseline - likelihood.compute_deviance(update_roughness(likelihood, priors, name, 1)[0])
        > _ABRUPTNESS_PENALTY / 3
    ):
        random_walk = {**priors, name: CurvePrior(rough[name].amplitude, solution.problem.span, 1)}
        abrupt, dof = update_roughness(likelihood, random_walk, name, 7)
        candidates.append((likelihood.compute_deviance(abrupt) + _ABRUPTNESS_PENALTY + _PENALTY_PER_DOF * dof, abrupt))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _fit_periodic_prior(
    likelihood: MarginalLikelihood, priors: CurvePriors, name: str, spline: SplineCurve
) -> CurvePriors | None:
    """Return the priors with one at the curve's main frequency, if the curve shows a whole cycle."""
    span, coefficients = likelihood.solution.problem.span, spline.coefficients[2:-2]
    spectrum = np.abs(np.fft.rfft(coefficients - coefficients.mean(), 16 * len(coefficients)))
    frequency = 2 * np.pi * np.argmax(spectrum) / (16 * len(coefficients) * spline.basis.cell_width)
    if frequency * span < 2.4 * np.pi:
        return None
    candidates = (
        {**priors, name: CurvePrior(float(coefficients.std()), relative_length * span, 4, frequency + shift / span)}
        for shift in (-1, -0.5, 0, 0.5, 1)
        for relative_length in (0.3, 2)
    )
    return likelihood.optimize_priors(min(candidates, key=likelihood.compute_deviance), [name])[0]


def update_roughness(
    likelihood: MarginalLikelihood, priors: CurvePriors, name: str, update_count: int
) -> tuple[CurvePriors, float]:
    """Return the priors after Fellner-Schall updates of one curve's local roughness, and its degrees of freedom."""
    for _ in range(update_count):
        prior, posterior = priors[name], likelihood.linear.build_posterior(priors)
        innovations, dofs = posterior.compute_innovations(name)
        squares = (innovations / likelihood.estimate_common_factor(posterior.chi_square)) ** 2
        observed, expected = (np.convolve(values, _SMOOTHING_KERNEL, "same") + 1e-3 for values in (squares, dofs))
        # Growth needs more evidence than decline, or one outlier at an end would get a jump of its own.
        ratios = np.minimum(observed / expected, np.maximum(observed / (expected + 1.0), 1.0))
        roughness = np.sqrt(ratios) * (1.0 if prior.roughness is None else prior.roughness)
        peak = roughness.max()
        priors = {
            **priors,
            name: replace(prior, amplitude=prior.amplitude * peak, roughness=np.maximum(roughness / peak, 1e-3)),
        }
    return priors, float(dofs.sum())
