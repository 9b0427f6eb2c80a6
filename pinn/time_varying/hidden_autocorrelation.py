"""The autocorrelation of the noise beside free curves, by the marginal likelihood.

A free curve follows autocorrelated noise and leaves residuals that look independent, so the residuals cannot show it.
The curves' priors and the autocorrelation have to be estimated together.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dynamics.observation.autocorrelation import whiten_ar1
from dynamics.observation.diagnostics import find_lack_of_fit
from pinn.estimation.curve_prior import CurvePrior, CurvePriors, flatten_priors
from pinn.estimation.interfaces import LinearModel, Solution
from pinn.estimation.refits import compute_solution_diagnostics
from pinn.smoothing.evidence import MarginalLikelihood
from pinn.time_varying.classification import MAX_AUTOCORRELATION, MIN_LOG_BAYES_FACTOR

_GRID = 1 - np.geomspace(1, 1 - MAX_AUTOCORRELATION, 9)  # even in the logarithm of the correlation time
_INITIAL_AUTOCORRELATION = 0.6
_PENALTY = 2.0  # in deviance, as in the AIC: a missed autocorrelation harms a band more than a spurious one does
_MIN_MEAN_LEVERAGE = 0.05  # a smoother fit cannot remove the autocorrelation of neighbouring residuals


def estimate_hidden_autocorrelations(solution: Solution) -> np.ndarray:
    """Return each series' autocorrelation, which is 0 where independent noise explains the data as well."""
    independent, priors = solution.linearize(), solution.hyperparameters.curve_priors
    mean_leverages = independent.build_posterior().compute_leverages() / solution.problem.observations.is_measured.sum(
        axis=0
    )
    series_indices = [
        index
        for index, (item, leverage) in enumerate(
            zip(compute_solution_diagnostics(solution), mean_leverages, strict=True)
        )
        if not item.is_negligible and (item.autocorrelation or leverage > _MIN_MEAN_LEVERAGE)
    ]
    estimates = np.zeros(len(mean_leverages))
    if not series_indices:
        return estimates
    likelihood = _Ar1MarginalLikelihood(solution, independent, series_indices)
    threshold = likelihood.compute_deviance(estimates, priors)

    deviance, autocorrelations = likelihood.optimize_with_priors()
    if deviance < threshold:
        estimates = autocorrelations
    # A curve must beat a constant with AR(1) noise by the same odds as any other constant rival. That noise replaces
    # a whole curve, so it has twice the penalty.
    for names in dict.fromkeys([tuple(priors), *((name,) for name in priors)]):
        flat_priors = flatten_priors(priors, names)
        predicted = independent.build_posterior(flat_priors).predict_after_step()
        if not find_lack_of_fit(compute_solution_diagnostics(solution, predicted)):
            deviance, autocorrelations, _ = likelihood.scan_autocorrelations(likelihood.initial, flat_priors)
            if deviance + _PENALTY * np.count_nonzero(autocorrelations) < threshold + 2 * MIN_LOG_BAYES_FACTOR:
                estimates = np.maximum(estimates, autocorrelations)
    return estimates


class _Ar1MarginalLikelihood:
    """Only the series at `series_indices` may have an autocorrelation."""

    def __init__(self, solution: Solution, independent: LinearModel, series_indices: list[int]):
        self.solution, self.series_indices = solution, series_indices
        observations, noise = solution.problem.observations, solution.hyperparameters.noise
        self.initial = np.zeros(len(noise))
        self.initial[series_indices] = _INITIAL_AUTOCORRELATION
        # A given scale is the sd of the noise. One fitted beside a free curve is nearer the sd of the innovations.
        self.has_given_scale = np.array(solution.has_given_sd) | [model.distribution.is_count for model in noise]
        self.value_counts = observations.is_measured.sum(axis=0)
        self.run_counts = np.array([observations.find_run_starts(mask).sum() for mask in observations.is_measured.T])
        self.linear = independent.with_autocorrelation(self.initial, np.ones(len(noise)))

    def _get_innovation_sds(self, autocorrelations: np.ndarray) -> np.ndarray:
        return np.where(self.has_given_scale, np.sqrt(1 - autocorrelations**2), 1.0)

    def _build_likelihood(self, autocorrelations: np.ndarray) -> MarginalLikelihood:
        linear = self.linear.with_autocorrelation(autocorrelations, self._get_innovation_sds(autocorrelations))
        return MarginalLikelihood(self.solution, linear)

    def compute_deviance(self, autocorrelations: np.ndarray, priors: CurvePriors) -> float:
        """With a penalty for each autocorrelation that is not zero."""
        log_determinant = 2 * self.value_counts @ np.log(self._get_innovation_sds(autocorrelations))
        log_determinant -= self.run_counts @ np.log1p(-(autocorrelations**2))
        penalty = _PENALTY * np.count_nonzero(autocorrelations)
        return float(self._build_likelihood(autocorrelations).compute_deviance(priors) + log_determinant + penalty)

    def scan_autocorrelations(self, initial: np.ndarray, priors: CurvePriors) -> tuple[float, np.ndarray, np.ndarray]:
        """Minimise over each autocorrelation in turn. Return the deviance, the optimum and the posterior means."""
        optimum, means, min_deviance = initial.copy(), np.zeros(len(initial)), np.inf
        for index in self.series_indices:
            trials = np.tile(optimum, (len(_GRID), 1))
            trials[:, index] = _GRID
            deviances = np.array([self.compute_deviance(trial, priors) for trial in trials])
            optimum, min_deviance = trials[deviances.argmin()], float(deviances.min())
            if optimum[index]:
                weights = np.exp((min_deviance - deviances) / 2)
                means[index] = 1 - 1 / np.average(1 / (1 - _GRID), weights=weights)
        return min_deviance, optimum, means

    def optimize_with_priors(self) -> tuple[float, np.ndarray]:
        """Return the minimum deviance over the priors too, and the posterior means of the autocorrelations."""
        current, span = self.solution.hyperparameters.curve_priors, self.solution.problem.span
        # A prior that was tuned to follow the noise is too short, and may be of the wrong kind.
        initial_priors = [
            current,
            *(
                {name: replace(prior, length=factor * prior.length) for name, prior in current.items()}
                for factor in (2, 4)
            ),
            {name: CurvePrior(prior.amplitude, span / 4) for name, prior in current.items()},
        ]
        priors = min(initial_priors, key=lambda priors: self.compute_deviance(self.initial, priors))
        autocorrelations = self.initial
        for _ in range(2):
            priors = self._build_likelihood(autocorrelations).optimize_priors(priors, list(priors))[0]
            deviance, autocorrelations, means = self.scan_autocorrelations(autocorrelations, priors)
            if not autocorrelations.any():
                return deviance, means
        if not self._is_linearization_valid(autocorrelations, priors):
            deviance, _, means = self.scan_autocorrelations(self.initial, current)
        return deviance, means

    def _is_linearization_valid(self, autocorrelations: np.ndarray, priors: CurvePriors) -> bool:
        """Return whether the curves under `priors` fit the data about as well as the linear model predicts.

        Near a bound or under logarithmic noise, the linear model can let a flat curve fit values that it misses by far.
        """
        observations, innovation_sds = self.solution.problem.observations, self._get_innovation_sds(autocorrelations)
        posterior = self.linear.with_autocorrelation(autocorrelations, innovation_sds).build_posterior(priors)
        residuals = observations.compute_residuals(posterior.predict_after_step(), self.solution.hyperparameters.noise)[
            0
        ]
        chi_square = 0.0
        for column, mask, rho, sd in zip(
            residuals.T, observations.is_measured.T, autocorrelations, innovation_sds, strict=True
        ):
            whitened = whiten_ar1(column[mask, None], observations.find_run_starts(mask), rho)
            chi_square += float(np.sum(whitened**2)) * (1 - rho**2) / sd**2
        return chi_square < posterior.chi_square + self.value_counts.sum()
