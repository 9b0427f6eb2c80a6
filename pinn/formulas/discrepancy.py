"""Forecast errors of a formula that may be misspecified, by model averaging.

The errors are those of a mixture of three kinds of hypothesis, each weighted by its posterior probability:

- The formula is exact, and only its constants are uncertain.
- An alternative formula is exact.
- The parameter is a free curve: the formula plus a discrepancy with the free curve's Gaussian-process prior.

All are linearised about the fit with the formula. The errors of the states and of the parameter are therefore
consistent in a simulation, and continuous at the end of the data.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import sympy as sp
from scipy.linalg.lapack import dtbtrs

from dynamics.expressions import TIME, compile_array_function
from dynamics.models.definition import Unknown
from dynamics.results.record import Parameter
from dynamics.results.system import Tabulated
from dynamics.statistics.estimates import RunCovariance, compute_covering_variance
from pinn.estimation.curve_prior import CurvePrior
from pinn.estimation.formulas import Formulas
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import compute_solution_diagnostics, replace_hyperparameters
from pinn.estimation.splines import SUPPORT, SplineBasis
from pinn.inference.record import ForecastErrors
from pinn.inference.uncertainty import Uncertainty
from pinn.result import Fit

_MIN_TOTAL_WEIGHT = 1e-6  # of all alternatives to a formula; below it, the formula is treated as exact
_HORIZON_SPAN_COUNT = 10  # in time spans of the data; the error growth is constant beyond the horizon
_GROWTH_POINT_COUNT = 40  # the maximum number of lags at which the error growth is tabulated


@dataclass(frozen=True)
class Alternatives:
    """The probabilities that a parameter is a free curve, or another formula in time, instead of its formula."""

    free_probability: float
    rival_probabilities: Mapping[sp.Expr, float] = field(default_factory=dict)

    @property
    def free_weight(self) -> float:
        """The fraction of the free curve's variance whose 95% interval contains 95% of the mixture.

        It is zero if `free_probability` is below 5%.
        """
        probabilities = np.array([1 - self.free_probability, self.free_probability])
        return float(compute_covering_variance(probabilities, np.array([[1e-12], [1.0]]))[0])


@np.errstate(all="ignore")
def compute_forecast_errors(
    fit: Fit, refit: Fit, laws: Mapping[str, Parameter], alternatives: Mapping[str, Alternatives]
) -> ForecastErrors:
    """Return the forecast errors of `refit`, averaged over the `alternatives` to its formulas.

    `fit` has free curves. In `refit`, the formula in `laws` replaces each curve that is a key of `alternatives`.
    """
    alternatives = {
        name: hypotheses if _has_determined_constants(refit, name, laws[name]) else Alternatives(1.0)
        for name, hypotheses in alternatives.items()
    }
    names = [
        name
        for name, hypotheses in alternatives.items()
        if hypotheses.free_weight + sum(hypotheses.rival_probabilities.values()) > _MIN_TOTAL_WEIGHT
    ]
    if not names:
        return ForecastErrors(refit.joints, {})
    # Mixture component i adds a discrepancy to the first i names. Nested components need one factorisation per name.
    names.sort(key=lambda name: -alternatives[name].free_weight)
    weights = -np.diff([1.0, *(alternatives[name].free_weight for name in names), 0.0])
    solutions = [_add_discrepancies(fit, refit, laws, names[: count + 1]) for count in range(len(names))]
    uncertainties = [Uncertainty(solution, compute_solution_diagnostics(solution)) for solution in solutions]
    knots = np.array(refit.joints[0].knots) if refit.joints[0].curves else uncertainties[-1].select_knots()
    components = [refit.joints, *(uncertainty.compute_run_covariances(knots) for uncertainty in uncertainties)]
    return ForecastErrors(
        [_average_covariances(run_components, weights) for run_components in zip(*components, strict=True)],
        {
            name: _compute_error_growth(fit, uncertainties[-1], name, laws[name].formula, alternatives[name])
            for name in names
        },
    )


def _has_determined_constants(refit: Fit, name: str, law: Parameter) -> bool:
    """Return whether one standard error of each constant changes the formula by less than its largest magnitude.

    Otherwise the linearisation is invalid, and the constants' errors cancel only at the points of the fit.
    """
    formula, arguments = Formulas(refit.model, [sp.Symbol(name)]), refit.solution.sample_arguments()
    sensitivities = np.abs(formula.evaluate_jacobian(arguments)[:, 0, len(refit.model.states) :]).max(axis=0)
    sensitivity_by_name = dict(zip(refit.model.parameters, sensitivities, strict=True))
    changes = [sensitivity_by_name[constant] * refit.constants[constant].std_error for constant in law.constants]
    return bool(np.all(np.array(changes) < np.abs(formula.evaluate(arguments)).max()))


def _get_discrepancy_name(name: str) -> str:
    return f"_discrepancy_{name}"  # no user-supplied name starts with an underscore


def _add_discrepancies(fit: Fit, refit: Fit, laws: Mapping[str, Parameter], names: Sequence[str]) -> Solution:
    """Return the solution of `refit` with a zero discrepancy added to each formula of `names`, at fixed constants."""
    solution = refit.solution
    discrepancy_names = {name: _get_discrepancy_name(name) for name in names}
    formulas = {name: laws[name].formula + sp.Symbol(symbol) for name, symbol in discrepancy_names.items()}
    fixed_constants = {constant for name in names for constant in laws[name].constants}
    parameters = {name: unknown for name, unknown in refit.model.parameters.items() if name not in fixed_constants}
    model = replace(refit.model, parameters=parameters)
    magnitudes, free_priors = fit.solution.parameter_magnitudes, fit.solution.hyperparameters.curve_priors
    model = model.with_formulas(
        formulas, {symbol: Unknown(varying=True, guess=magnitudes[name]) for name, symbol in discrepancy_names.items()}
    )
    priors = {symbol: free_priors[name] for name, symbol in discrepancy_names.items()}
    return replace_hyperparameters(
        solution,
        problem=solution.problem.with_model(model),
        values=dict.fromkeys(priors, 0.0),
        curve_priors={**solution.hyperparameters.curve_priors, **priors},
    )


def _average_covariances(components: Sequence[RunCovariance], weights: np.ndarray) -> RunCovariance:
    """Return the first of `components` with the weighted sum of all their covariances.

    The first has every constant, and the last every curve. A component has no error in an entry that it lacks.
    """
    first, last = components[0], components[-1]
    size = len(first.values) + len(last.curves) * len(last.knots)
    covariance = np.zeros((size, size))
    for component, weight in zip(components, weights, strict=True):
        constant_indices = np.array([first.names.index(name) for name in component.names], int)
        curve_indices = len(first.names) + np.arange(len(component.covariance) - len(constant_indices))
        indices = np.r_[constant_indices, curve_indices]
        covariance[np.ix_(indices, indices)] += weight * component.covariance
    return replace(first, covariance=covariance, knots=last.knots)


def _compute_error_growth(
    fit: Fit, uncertainty: Uncertainty, name: str, formula: sp.Expr, alternatives: Alternatives
) -> Tabulated:
    """Return the additional RMS error of `formula` under its `alternatives`, by time since the end of the data.

    Each alternative contributes its squared difference from `formula`. The free curve also contributes the increase
    in its forecast variance.
    """
    solution, free_solution = uncertainty.solution, fit.solution
    discrepancy_name, basis = _get_discrepancy_name(name), solution.spline_basis
    covariance_root = uncertainty.posterior.compute_last_cell_root(discrepancy_name, uncertainty.inflation)
    prior = solution.hyperparameters.curve_priors[discrepancy_name].with_uncertain_shape(solution.problem.span)
    errors, innovation_variance = _extrapolate_curve(basis, prior, covariance_root.T)
    variance = np.sum(errors**2, axis=1) + innovation_variance
    lags = basis.cell_width * np.arange(len(variance))
    squared_errors = np.zeros((1 + len(alternatives.rival_probabilities), len(lags)))
    magnitude = np.full(len(lags), np.abs(fit.curves[name].dense.value).max())
    # A formula that depends on states cannot be evaluated without a simulation.
    if formula.free_symbols <= {TIME} and (spline := free_solution.get_spline(name)):
        parameter, free_prior = fit.model.parameters[name], free_solution.hyperparameters.curve_priors[name]
        last_cell = np.r_[spline.coefficients[-SUPPORT:], spline.offset][:, None]
        unclipped_mean, _ = _extrapolate_curve(spline.basis, free_prior, last_cell)
        mean = spline.clip.apply(unclipped_mean[:, 0])
        mean = np.interp(lags, np.linspace(0, lags[-1], len(mean)), mean)  # the refit may have more cells
        evaluate_formulas = compile_array_function([TIME], [formula, *alternatives.rival_probabilities])
        values, *alternative_values = evaluate_formulas(basis.end + lags)
        squared_errors = (np.clip([mean, *alternative_values], parameter.minimum, parameter.maximum) - values) ** 2
        magnitude = np.fmax(magnitude, np.where(np.isfinite(values), np.abs(values), 0.0))
    squared_errors[0] += np.maximum(variance - variance[0], 0.0)
    # Without this cap, an improbable alternative that diverges or is undefined would dominate the weighted sum.
    squared_errors = np.fmin(squared_errors, magnitude**2)
    weights = np.array([alternatives.free_weight, *alternatives.rival_probabilities.values()])
    growth = np.maximum.accumulate(np.sqrt(weights @ squared_errors))
    indices = np.unique(np.geomspace(1, len(lags) - 1, _GROWTH_POINT_COUNT).astype(int))
    return Tabulated(np.r_[0.0, lags[indices]], np.r_[0.0, growth[indices]], "linear")


def _extrapolate_curve(basis: SplineBasis, prior: CurvePrior, last_cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Extrapolate curves by the autoregression of `prior`, to each cell edge from the end of the data to the horizon.

    Each column of `last_cell` is one curve: the SUPPORT coefficients of its last cell, then its offset.
    Returns the expected values, shaped (edges, curves), and the variance of the future innovations, shaped (edges,).
    """
    if prior.roughness is not None:  # a jump may recur, so use the RMS roughness instead of the last segment's
        prior = replace(prior, amplitude=prior.amplitude * math.sqrt(np.mean(prior.roughness**2)), roughness=None)
    recurrence = prior.build_rows(basis)[0][-1, ::-1]
    innovation_sd, recurrence = 1 / recurrence[0], recurrence / recurrence[0]
    step_count = _HORIZON_SPAN_COUNT * basis.cell_count
    coefficients, offsets = last_cell[:-1], last_cell[-1]
    extended = _solve_recurrence(recurrence, coefficients, np.zeros((step_count, len(offsets))))
    basis_at_edge = basis.build_design(np.array([basis.end]))[0, -SUPPORT:]
    windows = np.lib.stride_tricks.sliding_window_view(extended, SUPPORT, axis=0)
    forcing = np.r_[innovation_sd * basis_at_edge[::-1], np.zeros(step_count)][:step_count, None]
    impulse_response = _solve_recurrence(recurrence, np.zeros((0, 1)), forcing)
    return offsets + windows @ basis_at_edge, np.r_[0.0, np.cumsum(impulse_response**2)]


def _solve_recurrence(recurrence: np.ndarray, history: np.ndarray, forcing: np.ndarray) -> np.ndarray:
    """Return the rows of `history`, followed by the rows x[i] that solve Σ recurrence[k] x[i - k] = forcing[i].

    recurrence[0] must be 1. This is `scipy.signal.lfilter` as a banded triangular solve, since importing
    `scipy.signal` takes as long as a small fit.
    """
    right_hand_side = np.vstack([history, forcing])
    row_indices = np.add.outer(np.arange(len(recurrence)), np.arange(len(right_hand_side)))
    bands = np.where(row_indices < len(history), 0.0, recurrence[:, None])
    return np.asarray(dtbtrs(bands, right_hand_side, uplo="L", diag="U")[0])
