"""A formula for measured values, whose kind of noise is selected together with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from discover.proposal.regression import Regression
from discover.search.assessment import Alternative
from discover.search.candidates import Candidate, compute_effective_sample_size
from discover.settings import MAX_ALTERNATIVE_COUNT
from discover.symbolic.system import TermSystem
from discover.targets.regression import (
    RegressionCandidate,
    RegressionFit,
    RegressionTarget,
    build_weighted_regression,
    compute_residuals,
    project_systems,
)
from discover.targets.term_proposer import TermProposer
from dynamics.observation.diagnostics import detect_lag_one_correlation
from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.selection import (
    compute_comparable_deviance,
    get_fitted_penalty,
    is_count_data,
    select_noise_model,
)
from dynamics.runtime.deadline import Deadline


@dataclass(frozen=True, eq=False)
class SampleFit(RegressionFit):
    noise: NoiseModel
    weights: np.ndarray  # of `regression`


class SampleTarget(RegressionTarget):
    """`inputs` is shaped (rows, variables). If `weights` are given, they fix the noise up to its scale.

    If it `is_approximate`, the likelihood is tempered to the effective sample size of the residuals.
    """

    adapts_noise = True

    def __init__(
        self,
        proposer: TermProposer,
        inputs: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray | None,
        seed: int,
        deadline: Deadline,
        seeds: Sequence[RegressionCandidate] = (),
        is_approximate: bool = False,
    ):
        self.inputs, self._given_weights, self._seeds, self.is_approximate = inputs, weights, seeds, is_approximate
        weights = np.ones(len(values)) if weights is None else weights
        super().__init__(proposer, build_weighted_regression(inputs, values, weights), values, weights, seed, deadline)
        self._additive_noise = NoiseModel("normal", 1.0, scale_factors=weights**-0.5)
        # Integers that a formula matches exactly are no counts, so only sparse ones are taken as such in advance.
        self._has_counts = self._given_weights is None and is_count_data(values) and not values.all()
        self._has_one_sign = bool((values > 0).all() or (values < 0).all())

    def list_initial_candidates(self) -> Sequence[RegressionCandidate]:
        if not self._seeds:
            return list(filter(None, [self._fit_under_noise(self.constant_system, self._additive_noise)]))
        noise = _get_sample_fit(self._seeds[0]).noise
        systems = {system.key: system for system in (self.constant_system, *(seed.structure for seed in self._seeds))}
        return list(filter(None, (self._fit_under_noise(system, noise) for system in systems.values())))

    def fit_structures(
        self, structures: Sequence[TermSystem], warm_start: RegressionCandidate, max_costs: Sequence[float]
    ) -> Iterator[RegressionCandidate | None]:
        start = _get_sample_fit(warm_start)
        for system in project_systems(structures, start.regression):
            yield self._score_system(system, start.noise, start.regression, start.weights) if system else None

    def refine_candidate(self, candidate: RegressionCandidate) -> RegressionCandidate:
        """Under the wrong weights a formula follows the noise, and hides that they are wrong. So both are tried."""
        if self._given_weights is not None or self._is_rounding_error(candidate.fit):
            return candidate
        system, values = candidate.structure, self.values
        floor = 0.0 if self._has_one_sign else 0.01 * np.mean(values**2)
        regressions = [self.regression, build_weighted_regression(self.inputs, values, 1 / (values**2 + floor))]
        starts = [system, *filter(None, (project_systems([system], regression)[0] for regression in regressions))]
        options = []
        for start in starts:
            if np.isfinite(predicted := start.evaluate_equation(0, self.inputs.T)).all():
                noise = select_noise_model(predicted, values)
                options.append((self._compute_cost(noise, predicted), start, noise))
        if not options:
            return candidate
        _, start, noise = min(options, key=lambda option: np.nan_to_num(option[0], nan=np.inf))
        return self._fit_under_noise(start, noise) or candidate

    def _fit_under_noise(self, system: TermSystem, noise: NoiseModel) -> RegressionCandidate | None:
        """Reweight four times, which converges under a scatter of a factor of two."""
        is_additive = noise.kind == self._additive_noise.kind
        for _ in range(1 if is_additive else 4):
            regression, weights = (
                (self.regression, self.weights) if is_additive else self._linearize_noise(system, noise)
            )
            (fitted,) = project_systems([system], regression)
            if fitted is None:
                return None
            system = fitted
        return self._score_system(system, noise, regression, weights)

    def _linearize_noise(self, system: TermSystem, noise: NoiseModel) -> tuple[Regression, np.ndarray]:
        """Under log-normal noise it is a Gauss-Newton step, since weights alone would take the skew for a pattern.

        Counts, and values that reach zero, have no logarithm to fit, so for them the formula is the mean.
        """
        predicted = system.evaluate_equation(0, self.inputs.T)
        if noise.distribution.is_count:
            # Poisson's variance is known. Estimated among many zeros, it would be so small that anything fits the rest.
            weights = noise.compute_sd(np.maximum(np.abs(predicted), 0.1)) ** -2
            return replace(build_weighted_regression(self.inputs, self.values, weights), min_variance=1.0), weights
        if self._has_one_sign and not is_count_data(self.values):
            residuals, derivatives = noise.whiten(predicted, self.values)
            target, weights = predicted - residuals / derivatives, (derivatives / derivatives.min()) ** 2
        else:
            sds = noise.compute_sd(np.abs(predicted))
            target, weights = self.values, (sds / sds.max()) ** -2
        return build_weighted_regression(self.inputs, target, weights), weights

    def _compute_cost(self, noise: NoiseModel, predicted: np.ndarray) -> float:
        deviance = compute_comparable_deviance(noise, predicted, self.values, self._has_counts)
        return (deviance + get_fitted_penalty(noise)) / 2

    def _score_system(
        self, system: TermSystem, noise: NoiseModel, regression: Regression, weights: np.ndarray
    ) -> RegressionCandidate | None:
        predicted, count = system.evaluate_equation(0, self.inputs.T), len(self.values)
        noise = noise.estimate_scale(predicted, self.values, count)
        if noise.kind == self._additive_noise.kind:
            noise = replace(noise, scale=max(noise.scale, regression.min_variance**0.5))
        cost = self._compute_cost(noise, predicted)
        if not np.isfinite(cost):
            return None
        fit = SampleFit(regression, compute_residuals(system, regression), noise, weights)
        autocorrelation = 0.0
        if not self._is_rounding_error(fit):
            autocorrelation = max(detect_lag_one_correlation(fit.residuals[order]) for order in self._row_orders)
        tempering = float(compute_effective_sample_size(count, autocorrelation)) / count if self.is_approximate else 1.0
        return Candidate(system, fit, cost, self.compute_length(system), np.array([autocorrelation > 0]), tempering)

    @cached_property
    def _row_orders(self) -> list[np.ndarray]:
        """A pattern is sought along each input."""
        return [np.argsort(column, kind="stable") for column in self.inputs.T]

    @staticmethod
    def _is_rounding_error(fit: RegressionFit) -> bool:
        return bool(np.mean(fit.residuals**2) <= 1e-16 * np.mean(fit.regression.target**2))

    def _get_pysr_weights(self, base: RegressionCandidate) -> np.ndarray:
        return _get_sample_fit(base).weights

    def list_alternatives(self, ranked: Sequence[RegressionCandidate]) -> list[Alternative]:
        """With few rows the score favours short formulas and lucky ones. Neither rules an alternative out."""
        best, alternatives = ranked[0], []
        for other in ranked[1:]:
            dof = self.sample_count - max(other.structure.parameter_count, best.structure.parameter_count) - 2
            cost_gap = min(other, best, key=lambda candidate: candidate.length).tempering * (other.cost - best.cost)
            length_gap = self.space.compute_length(other.structure) - self.space.compute_length(best.structure)
            if dof > 0:
                alternatives.append(Alternative(other.structure, cost_gap * dof / self.sample_count + length_gap))
        return sorted(alternatives, key=lambda alternative: alternative.gap)

    def build_approximation(self, ranked: Sequence[RegressionCandidate]) -> SampleTarget | None:
        if self.is_approximate:
            return None
        best_by_size = {candidate.structure.parameter_count: candidate for candidate in reversed(ranked)}
        seeds = [*ranked[:MAX_ALTERNATIVE_COUNT], *best_by_size.values()]
        return SampleTarget(
            self.proposer, self.inputs, self.values, self._given_weights, self.seed, self.deadline, seeds, True
        )

    def should_approximate(self, exact: RegressionCandidate, approximate: RegressionCandidate) -> bool:
        return bool(exact.lack_of_fit.any()) or self.is_much_shorter(approximate, exact)


def _get_sample_fit(candidate: RegressionCandidate) -> SampleFit:
    assert isinstance(candidate.fit, SampleFit)
    return candidate.fit
