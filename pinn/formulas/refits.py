"""Formulas in place of free curves, refitted inside the equations."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy as sp

from dynamics.expressions import compile_array_function
from dynamics.models.bounds import UNBOUNDED, find_reachable_bounds
from dynamics.models.definition import Unknown
from dynamics.runtime.deadline import Deadline
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.formulas import list_arguments
from pinn.estimation.interfaces import Solution, TermRegression
from pinn.estimation.lowering import lower_problem
from pinn.estimation.refits import compute_residual_inflation, get_values, refit, replace_hyperparameters
from pinn.inference.summary import summarize_fit
from pinn.result import Fit
from pinn.search.hyperparameters import estimate_hyperparameters
from pinn.time_varying.curve_fitting import finalize_fit

# Formulas are compared as if the data had at least this much noise, over each series' magnitude. Otherwise the
# rounding and solver error in exact data, which a free curve absorbs, would rule out the true formula.
_MIN_COMPARISON_NOISE = 1e-5
_ZERO_TOLERANCE = 1e-6  # of a state's maximum: solver error can take a state that starts at zero this far below it


@dataclass(frozen=True)
class FormulaTrial:
    """The best fit with some formulas in place of curves."""

    solution: Solution
    delta_chi_square: float  # with the priors of the curves that remain, over the same with every curve free

    @property
    def values(self) -> dict[str, float]:
        return get_values(self.solution)


class FormulaRefitter:
    """Tries formulas under the noise and on the mesh of one fit, so that their likelihoods compare."""

    def __init__(self, fit: Fit):
        solution, observations = fit.solution, fit.solution.problem.observations
        self.problem, self.inflation = solution.problem, compute_residual_inflation(solution)
        self.effective_sample_size = (
            float(observations.is_measured.sum()) / (self.inflation * solution.hyperparameters.max_tempering) ** 2
        )
        noise = observations.with_min_relative_noise(solution.hyperparameters.noise, _MIN_COMPARISON_NOISE)
        self.solution, self._free_objective = replace_hyperparameters(solution, noise=noise), solution.objective
        with suppress(*REFIT_ERRORS):
            self._free_objective = refit(self.solution, tolerance=0.01, max_step_count=20).objective
        self.is_costly = solution.is_refit_costly
        self._posterior = self.solution.linearize(holds_confounded=False).build_posterior()

    def count_curve_dof(self, name: str) -> float:
        """Return how many numbers the data determine about a free curve."""
        return 1 + float(self._posterior.compute_innovations(name)[1].sum())

    def linearize_term(self, name: str) -> TermRegression:
        regression = self.solution.linearize_term(name)
        return replace(
            regression, weights=regression.weights / self.inflation, target=regression.target / self.inflation
        )

    @cached_property
    def _arguments(self) -> list[np.ndarray]:
        return self.solution.sample_arguments()

    def find_crossed_bounds(self, name: str, formula: sp.Expr, trial: FormulaTrial | None) -> tuple[float, float]:
        """Return the bounds of parameter `name` that `formula` crosses within the data, and infinity for the others.

        The states are those of `trial` or, if it is None, of the free fit.
        """
        parameter = self.problem.model.parameters[name]
        if (parameter.minimum, parameter.maximum) == UNBOUNDED:
            return UNBOUNDED
        model, arguments = (
            (trial.solution.problem.model, trial.solution.sample_arguments())
            if trial
            else (self.problem.model, self._arguments)
        )
        values = compile_array_function(list_arguments(model), [formula])(*arguments)
        return (
            parameter.minimum if (values < parameter.minimum).any() else -math.inf,
            parameter.maximum if (values > parameter.maximum).any() else math.inf,
        )

    def find_reachable_bounds(self, name: str, formula: sp.Expr) -> tuple[float, float]:
        """Return the bounds of parameter `name` that `formula` can cross, within the data or after them."""
        problem, parameter = self.problem, self.problem.model.parameters[name]
        pairs = zip(list_arguments(problem.model), self._arguments, strict=True)
        positive = [symbol for symbol, values in pairs if values.min() >= -_ZERO_TOLERANCE * values.max()]
        return find_reachable_bounds(
            formula, (parameter.minimum, parameter.maximum), problem.start, problem.span, positive
        )

    def try_formulas(self, formulas: Mapping[str, sp.Expr], constants: Mapping[str, float]) -> FormulaTrial | None:
        """Fit with `formulas` in place of those curves, from these values of their `constants`. None if that fails."""
        problem, priors = self.problem, self.solution.hyperparameters.curve_priors
        if problem.free_parameter_count - len(formulas) + len(constants) >= problem.observations.is_measured.sum():
            return None
        parameters = {
            name: item if name in priors else replace(item, varying=False)
            for name, item in problem.model.parameters.items()
        }
        model = replace(problem.model, parameters=parameters).with_formulas(
            formulas, dict.fromkeys(constants, Unknown())
        )
        closed = lower_problem(model, problem.source.table, group_size=problem.group_size, adds_weekly_factors=False)
        remaining = {name: prior for name, prior in priors.items() if name not in formulas}
        try:
            solution = refit(
                self.solution,
                problem=closed,
                values=constants,
                tolerance=0.01,
                max_step_count=20,
                curve_priors=remaining,
            )
        except REFIT_ERRORS:
            return None
        return FormulaTrial(solution, 2 * (solution.objective - self._free_objective) / self.inflation**2)


def finalize_trial(trial: FormulaTrial) -> Fit | None:
    """Return a trial as a whole fit, with its own noise, errors and check by integration. None if that fails."""
    deadline = Deadline()
    with np.errstate(all="ignore"), suppress(*REFIT_ERRORS):
        return summarize_fit(finalize_fit(estimate_hyperparameters(trial.solution, deadline), deadline), deadline)
    return None
