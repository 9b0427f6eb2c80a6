"""Select each curve's amplitude and length, and a common factor on the noise, by the marginal likelihood.

The problem is linearised once, so one value of the likelihood costs one factorisation.
"""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from dynamics.observation.model import MIN_RELATIVE_NOISE
from pinn.estimation.curve_prior import CurvePrior, CurvePriors
from pinn.estimation.interfaces import LinearModel, Solution

_DEVIANCE_TOLERANCE = 0.1  # far less than any selection depends on
_DIFFERENCE_STEP = 1e-3  # in the logarithm of an amplitude or a length
# Weak hyperpriors, as the mean and sd of a logarithm, which decide what the data leave open.
_AMPLITUDE_HYPERPRIOR = (math.log(0.3), 2.5)  # over the parameter's magnitude
_LENGTH_HYPERPRIOR = (math.log(0.4), 1.2)  # over the span


class MarginalLikelihood:
    """As a function of the curves' priors.

    Where nothing else sets a scale, all noise scales and amplitudes are multiplied by their best common factor.
    """

    def __init__(self, solution: Solution, linear: LinearModel):
        self.solution, self.linear = solution, linear
        problem, hyperparameters = solution.problem, solution.hyperparameters
        observations = problem.observations
        self._residual_dof = max(int(observations.is_uncensored.sum()) - problem.free_parameter_count, 1)
        self._min_factor = MIN_RELATIVE_NOISE / float(observations.compute_relative_noise(hyperparameters.noise).max())
        self._has_common_factor = (
            observations.has_free_scales
            and not problem.fits_noise_jointly
            and not problem.parameters.prior_indices
            and hyperparameters.max_tempering == 1
            and not any(noise.distribution.is_count for noise in hyperparameters.noise)
        )

    def compute_deviance(self, priors: CurvePriors) -> float:
        """Return twice the negative logarithm, up to a constant."""
        return self._evaluate(priors)[0]

    def _evaluate(self, priors: CurvePriors) -> tuple[float, float]:
        chi_square, log_determinant = self.linear.compute_evidence(priors)
        factor = self.estimate_common_factor(chi_square)
        return chi_square / factor**2 + 2 * self._residual_dof * math.log(factor) + log_determinant, factor

    def estimate_common_factor(self, chi_square: float) -> float:
        if not self._has_common_factor:
            return 1.0
        return max(math.sqrt(max(chi_square, 0.0) / self._residual_dof), self._min_factor)

    def optimize_priors(self, priors: CurvePriors, names: Collection[str]) -> tuple[dict[str, CurvePrior], float]:
        """Return `priors` with those in `names` optimised, and the common factor that is still to be applied."""
        if not names:
            return dict(priors), self._evaluate(priors)[1] if priors else 1.0
        span, cell_width = self.solution.problem.span, self.solution.spline_basis.cell_width
        magnitudes = [self.solution.parameter_magnitudes[name] for name in names]

        def build_priors(logs: list[float]) -> dict[str, CurvePrior]:
            result = dict(priors)
            for name, magnitude, log_amplitude, log_length in zip(
                names, magnitudes, logs[::2], logs[1::2], strict=True
            ):
                result[name] = priors[name].with_scales(
                    magnitude * math.exp(log_amplitude), span * math.exp(log_length)
                )
            return result

        def compute_objective(logs: list[float]) -> float:
            deviance, factor = self._evaluate(build_priors(logs))
            for log_amplitude, log_length in zip(logs[::2], logs[1::2], strict=True):
                deviance += (
                    (log_amplitude + math.log(factor) - _AMPLITUDE_HYPERPRIOR[0]) / _AMPLITUDE_HYPERPRIOR[1]
                ) ** 2
                deviance += ((log_length - _LENGTH_HYPERPRIOR[0]) / _LENGTH_HYPERPRIOR[1]) ** 2
            return deviance

        def compute_objective_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            """By forward differences, since SciPy's own cost more than the objective does."""
            logs, gradient = point.tolist(), np.empty(len(point))
            objective = compute_objective(logs)
            for index, value in enumerate(logs):
                shifted = [*logs[:index], value + _DIFFERENCE_STEP, *logs[index + 1 :]]
                gradient[index] = (compute_objective(shifted) - objective) / _DIFFERENCE_STEP
            return objective, gradient

        history = [math.inf]

        def stop_when_flat(intermediate_result: OptimizeResult) -> None:
            history.append(intermediate_result.fun)
            if history[-2] - history[-1] < _DEVIANCE_TOLERANCE:
                raise StopIteration

        pairs = zip(names, magnitudes, strict=True)
        initial = np.log(
            [(priors[name].amplitude / magnitude, priors[name].length / span) for name, magnitude in pairs]
        )
        result = minimize(
            compute_objective_and_gradient,
            initial.ravel(),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-25.0, 25.0), (math.log(cell_width / span), 3.0)] * len(names),
            options={"gtol": 1.0, "ftol": 1e-12, "maxiter": 20, "maxls": 6},
            callback=stop_when_flat,
        )
        optimized = build_priors(result.x.tolist())
        return optimized, self._evaluate(optimized)[1]
