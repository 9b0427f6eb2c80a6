"""A system of equations as a sum of fluxes, each of which adds one term to one or more equations."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy as sp

from discover.symbolic.shapes import apply_step
from discover.symbolic.terms import (
    Constants,
    Equation,
    Factor,
    Term,
    TermEvaluator,
    build_term_formula,
    list_fitted_factors,
)

Stoichiometry = tuple[tuple[int, int], ...]
"""Pairs of an equation's index and a non-zero ratio, in ascending order."""


class Flux(NamedTuple):
    """A term with one coefficient, which enters each equation of `stoichiometry` times its ratio there."""

    term: Term
    stoichiometry: Stoichiometry

    @staticmethod
    def from_slot(term: Term, index: int) -> Flux:
        return Flux(term, ((index, 1),))

    @property
    def is_shared(self) -> bool:
        return len(self.stoichiometry) > 1


FluxValues = Iterable[tuple[Flux, float]]


def normalize_flux(flux: Flux, coefficient: float) -> tuple[Flux, float]:
    """Return the same flux with coprime ratios. A shared one gets a positive coefficient, and another a ratio of 1."""
    divisor = math.gcd(*(ratio for _, ratio in flux.stoichiometry))
    if (coefficient if flux.is_shared else flux.stoichiometry[0][1]) < 0:
        divisor = -divisor
    stoichiometry = tuple((index, ratio // divisor) for index, ratio in flux.stoichiometry)
    return Flux(flux.term, stoichiometry), coefficient * divisor


@dataclass(frozen=True, eq=False)
class TermSystem:
    """Equations with numbers. Its parameters are the coefficients of `fluxes`, and then `constants`."""

    fluxes: Mapping[Flux, float]
    constants: Constants
    equation_count: int

    @staticmethod
    def from_fluxes(fluxes: FluxValues, constants: Constants, equation_count: int) -> TermSystem:
        """Return the system in canonical order, with equal fluxes added up and unused constants left out."""
        ordered = sorted(fluxes, key=lambda item: (item[0].stoichiometry[0][0], item[0].term.form, item[0][1]))
        retagged: dict[Factor, Factor] = {}
        counts = Counter[object]()
        for factor in list_fitted_factors(flux.term for flux, _ in ordered):
            retagged[factor] = Factor(factor.shape, factor.variables, counts[factor[:2]])
            counts[factor[:2]] += 1
        coefficients: dict[Flux, float] = {}
        for flux, coefficient in ordered:
            if flux.term.factors:
                flux = Flux(flux.term.replace_factors(retagged), flux.stoichiometry)
            coefficients[flux] = coefficients.get(flux, 0.0) + coefficient
        return TermSystem(coefficients, {new: constants[old] for old, new in retagged.items()}, equation_count)

    @staticmethod
    def from_equations(equations: Sequence[Equation], constants: Constants) -> TermSystem:
        """Return the system in which every term of every equation has a coefficient of its own."""
        fluxes = [
            (Flux.from_slot(term, index), coefficient)
            for index, equation in enumerate(equations)
            for term, coefficient in equation.items()
        ]
        return TermSystem.from_fluxes(fluxes, constants, len(equations))

    def with_fluxes(self, fluxes: FluxValues, constants: Constants | None = None) -> TermSystem:
        return TermSystem.from_fluxes(fluxes, {**self.constants, **(constants or {})}, self.equation_count)

    @cached_property
    def equations(self) -> tuple[Equation, ...]:
        equations: list[dict[Term, float]] = [{} for _ in range(self.equation_count)]
        for (term, stoichiometry), coefficient in self.fluxes.items():
            for index, ratio in stoichiometry:
                equations[index][term] = equations[index].get(term, 0.0) + ratio * coefficient
        return tuple(equations)

    @cached_property
    def key(self) -> tuple[Flux, ...]:
        """Equal for systems that differ only in their parameters' values."""
        return tuple(self.fluxes)

    @cached_property
    def coefficients(self) -> np.ndarray:
        return np.array(list(self.fluxes.values()), float)

    @cached_property
    def ratios(self) -> np.ndarray:
        """The stoichiometric matrix, shaped (equations, fluxes)."""
        matrix = np.zeros((self.equation_count, len(self.fluxes)))
        for position, flux in enumerate(self.fluxes):
            for index, ratio in flux.stoichiometry:
                matrix[index, position] = ratio
        return matrix

    @property
    def terms(self) -> list[Term]:
        """The term of each flux."""
        return [flux.term for flux in self.fluxes]

    @property
    def parameters(self) -> np.ndarray:
        return np.concatenate([self.coefficients, *self.constants.values()])

    @cached_property
    def parameter_count(self) -> int:
        return len(self.fluxes) + sum(map(len, self.constants.values()))

    def uses(self, variable: int) -> bool:
        return any(flux.term.uses(variable) for flux in self.fluxes)

    def replace_equation(
        self, index: int, equation: Equation, constants: Constants, keeps_ties: bool = False
    ) -> TermSystem:
        """Return the system with another equation. A factor that other equations use keeps its present constants.

        If `keeps_ties`, a shared term that stays in the equation with a similar coefficient stays shared.
        """
        old = self.equations[index]
        tied_terms = {
            flux.term
            for flux in self.fluxes
            if keeps_ties
            and flux.is_shared
            and flux.term in old
            and math.isclose(equation.get(flux.term, 0.0), old[flux.term], rel_tol=0.3)
            and index in dict(flux.stoichiometry)
        }
        fluxes = []
        for flux, coefficient in self.fluxes.items():
            others = tuple(entry for entry in flux.stoichiometry if entry[0] != index)
            if flux.term in tied_terms or others == flux.stoichiometry:
                fluxes.append((flux, coefficient))
            elif others:
                fluxes.append(normalize_flux(Flux(flux.term, others), coefficient))
        kept = {factor: self.constants[factor] for factor in list_fitted_factors(flux.term for flux, _ in fluxes)}
        fluxes += [(Flux.from_slot(term, index), value) for term, value in equation.items() if term not in tied_terms]
        return self.with_fluxes(fluxes, {**constants, **kept})

    def apply_step(self, step: np.ndarray) -> TermSystem:
        """Return the system with `step` added to its parameters, or to the logarithms of the log-scaled ones."""
        offset, constants = len(self.fluxes), {}
        coefficients = dict(zip(self.fluxes, (self.coefficients + step[:offset]).tolist(), strict=True))
        for factor, values in self.constants.items():
            constants[factor] = apply_step(values, step[offset : offset + len(values)], factor.shape.is_log_scaled)
            offset += len(values)
        return TermSystem(coefficients, constants, self.equation_count)

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """Return every equation at every point, shaped (equations, points)."""
        return np.array([self.evaluate_equation(index, points) for index in range(self.equation_count)])

    def evaluate_equation(self, index: int, points: np.ndarray) -> np.ndarray:
        equation = self.equations[index]
        return np.asarray(np.array(list(equation.values())) @ TermEvaluator(points, self.constants).evaluate(equation))

    def differentiate_equation(self, index: int, evaluator: TermEvaluator) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the parameters in one equation, and its derivatives (indices, points) by them."""
        positions, terms = np.flatnonzero(self.ratios[index]), self.terms
        by_coefficients = self.ratios[index, positions, None] * evaluator.evaluate([terms[i] for i in positions])
        factors = list_fitted_factors(self.equations[index])
        if not factors:
            return positions, by_coefficients
        ends = np.cumsum([len(self.fluxes), *map(len, self.constants.values())])
        spans = dict(zip(self.constants, map(range, ends, ends[1:]), strict=True))
        indices = np.array([*positions, *(position for factor in factors for position in spans[factor])])
        return indices, np.vstack([by_coefficients, evaluator.differentiate_by_constants(self.equations[index])])

    def match_coefficients(self, points: np.ndarray, values: np.ndarray) -> TermSystem:
        """Return the system with coefficients that restore `values` (equations, points) after its factors changed."""
        has_factors = self.ratios[:, [bool(term.factors) for term in self.terms]].any(axis=1)
        if not has_factors.any():
            return self
        is_free = self.ratios[has_factors].any(axis=0)
        term_values, coefficients = TermEvaluator(points, self.constants).evaluate(self.terms), self.coefficients.copy()
        free_values, free_ratios = term_values[is_free], self.ratios[:, is_free]
        weighted_ratios = free_ratios / (np.vecdot(values, values)[:, None] + 1e-100)
        gram = (free_values @ free_values.T) * (free_ratios.T @ weighted_ratios)
        norms = np.sqrt(gram.diagonal()) + 1e-150
        if not np.isfinite(gram.sum()):
            return self
        inverse = np.linalg.inv(gram / np.outer(norms, norms) + 1e-13 * np.eye(len(gram))) / np.outer(norms, norms)
        for _ in range(2):  # one refinement regains the digits that the normal equations lose
            residuals = values - (self.ratios * coefficients) @ term_values
            coefficients[is_free] += inverse @ np.vecdot(weighted_ratios.T @ residuals, free_values)
        return replace(self, fluxes=dict(zip(self.fluxes, coefficients.tolist(), strict=True)))

    def build_rates(self, symbols: Sequence[sp.Symbol], parameters: Iterable[sp.Expr]) -> list[sp.Expr]:
        """Return each flux's coefficient times its term, with `parameters` in place of the system's."""
        remaining = iter(parameters)
        coefficients = [next(remaining) for _ in self.fluxes]
        constants = {factor: [next(remaining) for _ in values] for factor, values in self.constants.items()}
        pairs = zip(coefficients, self.terms, strict=True)
        return [coefficient * build_term_formula(term, symbols, constants) for coefficient, term in pairs]

    def build_templates(self, symbols: Sequence[sp.Symbol], parameters: Iterable[sp.Expr]) -> list[sp.Expr]:
        """Return the equations with `parameters` in place of the system's."""
        rates = self.build_rates(symbols, parameters)
        rows = self.ratios.astype(int).tolist()
        return [sp.Add(*(ratio * rate for ratio, rate in zip(row, rates, strict=True) if ratio)) for row in rows]

    def build_formula(self, index: int, symbols: Sequence[sp.Symbol]) -> sp.Expr:
        numbers = {factor: [sp.Float(value) for value in values] for factor, values in self.constants.items()}
        terms = self.equations[index].items()
        return sp.Add(*(sp.Float(value) * build_term_formula(term, symbols, numbers) for term, value in terms))
