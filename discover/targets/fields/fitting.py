"""Sets of field terms as problems for the estimator."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import sympy as sp

from discover.symbolic import priors
from discover.targets.fields.terms import Coefficients, FieldTerm, build_equation
from dynamics.errors import FitError
from dynamics.expressions import make_safe_names
from dynamics.models.definition import Unknown
from dynamics.models.forms import count_spatial_derivatives
from dynamics.models.problem import Problem
from dynamics.observation.diagnostics import compute_autocorrelation_inflation
from dynamics.runtime.deadline import Deadline
from pinn.candidates import finalize_candidate, fit_candidate
from pinn.estimation.discretization import get_equation_class
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import compute_solution_diagnostics, get_values
from pinn.time_varying.curve_fitting import Conclusion


class FieldFitter:
    """`names` gives each of `terms` its coefficient. A `frame` supplies the boundaries and the grid."""

    def __init__(self, terms: Sequence[FieldTerm], taken_names: Sequence[str], deadline: Deadline):
        requested = [f"c {n}" if f"c{n}" in taken_names else f"c{n}" for n in range(1, len(terms) + 1)]
        safe_names = make_safe_names([*taken_names, *requested])
        self.names = {term: safe_names[name] for term, name in zip(terms, requested, strict=True)}
        self.deadline = deadline

    def get_coefficients(self, solution: Solution) -> dict[FieldTerm, float]:
        values = get_values(solution)
        return {term: values[name] for term, name in self.names.items() if name in values}

    def build_problem(self, frame: Problem, system: Coefficients) -> tuple[Problem, dict[str, float]]:
        """Return the problem with the terms of `system`, and the values of their coefficients by name."""
        model, values = frame.model, {self.names[term]: value for term, value in system.items()}
        symbols = {term: sp.Symbol(self.names[term]) for term in system}
        kept = {name: parameter for name, parameter in model.parameters.items() if name not in self.names.values()}
        model = replace(
            model,
            equations={state: build_equation(symbols, state) for state in model.states},
            parameters=dict.fromkeys(values, Unknown()) | kept,
        )
        return replace(frame, model=model), values

    def fit(
        self,
        frame: Problem,
        system: Coefficients,
        warm_start: Solution | None = None,
        boundary_values: Mapping[str, float] | None = None,
    ) -> Solution | None:
        problem, values = self.build_problem(frame, system)
        return fit_candidate(problem, {**(boundary_values or {}), **values}, self.deadline, warm_start)

    def finalize(self, frame: Problem, system: Coefficients, warm_start: Solution) -> Conclusion | None:
        """Return `system` as `fit` would fit it, with the boundaries' curves from `warm_start`."""
        with suppress(FitError, *REFIT_ERRORS):
            if solution := self.fit(frame, system, warm_start):
                return finalize_candidate(solution, self.deadline)
        return None

    def compute_length(self, solution: Solution) -> float:
        """Return the description length of the terms and of all that is fitted with them."""
        space = get_equation_class(solution.problem.source).space
        initial_value_count = int(solution.problem.parameters.has_role("initial_state").sum())  # one nat each
        count: float = len(solution.problem.parameters) - initial_value_count + len(solution.hyperparameters.noise)
        if curves := solution.hyperparameters.curve_priors:
            posterior = solution.linearize().build_posterior()
            count += sum(float(posterior.compute_innovations(name)[1].sum()) for name in curves)
        length = sum(term.length for term in self.get_coefficients(solution)) + initial_value_count
        if space and space.is_periodic:
            length += priors.PERIODIC_BOUNDARY
        return length + count * math.log(count_values(solution)) / 2


def allows_terms(frame: Problem, terms: Iterable[FieldTerm]) -> bool:
    """Derivatives beyond the second need more boundary conditions than two ends have."""
    space = get_equation_class(frame).space
    return bool(space and space.is_periodic) or all(count_spatial_derivatives(term.formula) <= 2 for term in terms)


def count_values(solution: Solution) -> int:
    return int(solution.problem.observations.is_measured.sum())


def compute_tempering(solution: Solution) -> float:
    """Return the effective sample size of the residuals, over their number."""
    diagnostics = compute_solution_diagnostics(solution)
    return compute_autocorrelation_inflation(solution.problem.observations, diagnostics) ** -2
