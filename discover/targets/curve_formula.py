"""A formula as a model takes it, with named constants: from the search's terms, or from a user's own form."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy as sp

from discover.proposal.regression import solve_linear
from discover.symbolic.system import TermSystem
from dynamics.expressions import TIME, compile_array_function, differentiate, substitute_values
from dynamics.models.bounds import UNBOUNDED, clip_formula
from dynamics.optimize.gauss_newton import solve_least_squares
from dynamics.optimize.scaling import Balance, solve_balances
from pinn.estimation.interfaces import TermRegression

_GUESS_COUNT = 1500  # enough for one to lie in the narrow basin of a frequency
_REFINED_GUESS_COUNT = 8  # the best guess is often in the basin next to the right one


@dataclass(frozen=True, eq=False)
class CurveFormula:
    body: sp.Expr  # in time since `origin`
    values: Mapping[sp.Symbol, float]  # of its constants
    search: str = "user"
    length: float = 0.0  # its description length
    origin: int = 0
    system: TermSystem | None = None  # its terms, unless the user gave it
    bounds: tuple[float, float] = UNBOUNDED  # at which `template` clips `body`

    @staticmethod
    def from_system(
        system: TermSystem, symbols: list[sp.Symbol], search: str, length: float, origin: int = 0
    ) -> CurveFormula:
        # No name of a user's starts with an underscore.
        names = [sp.Symbol(f"_{index:02}") for index in range(system.parameter_count)]
        values = dict(zip(names, system.parameters.tolist(), strict=True))
        body = system.build_templates(symbols, names)[0]
        return CurveFormula(body, values, search, length, origin, system).normalize_sinusoids()

    @property
    def key(self) -> Hashable:
        return self.body, self.origin

    @cached_property
    def _shifted_body(self) -> sp.Expr:
        return self.body.xreplace({TIME: TIME - self.origin})

    @cached_property
    def template(self) -> sp.Expr:
        return clip_formula(self._shifted_body, self.bounds)

    @cached_property
    def formula(self) -> sp.Expr:
        return clip_formula(substitute_values(self._shifted_body, self.values), self.bounds)

    @property
    def variables(self) -> set[sp.Symbol]:
        return set(self.body.free_symbols) - set(self.values)

    def add_bounds(self, bounds: tuple[float, float]) -> CurveFormula:
        """Return the formula, also clipped at each finite one of `bounds`."""
        merged = max(bounds[0], self.bounds[0]), min(bounds[1], self.bounds[1])
        return self if merged == self.bounds else replace(self, bounds=merged)

    def rename_constants(self, names: Mapping[sp.Symbol, str]) -> CurveFormula:
        symbols = {old: sp.Symbol(new) for old, new in names.items()}
        values = {symbols[old]: self.values[old] for old in symbols}
        return replace(self, body=self.body.xreplace(symbols), values=values)

    def normalize_sinusoids(self) -> CurveFormula:
        """Return the same function, with each A sin(w x + p) written with A and w positive and p within ±π."""
        values = dict(self.values)
        for term in sp.Add.make_args(self.body):
            factors = sp.Mul.make_args(term)
            for sine in (factor for factor in factors if isinstance(factor, sp.sin)):
                parts = sp.Add.make_args(sine.args[0])
                inner_factors = [factor for part in parts if part.is_Mul for factor in part.args]
                roles = [[item for item in group if item in values] for group in (factors, parts, inner_factors)]
                if len(parts) != 2 or any(len(role) != 1 or self.body.count(role[0]) > 1 for role in roles):
                    continue
                (amplitude,), (phase,), (frequency,) = roles
                if values[frequency] < 0:
                    values[frequency], values[phase] = -values[frequency], math.pi - values[phase]
                if values[amplitude] < 0:
                    values[amplitude], values[phase] = -values[amplitude], values[phase] + math.pi
                values[phase] = math.remainder(values[phase], 2 * math.pi)
        return replace(self, values=values)


def fit_user_form(template: sp.Expr, curve: TermRegression, rng: np.random.Generator) -> CurveFormula:
    """Return the best fit to `curve` of a user's form, whose constants have no values yet."""
    variables, points = list(curve.points), list(curve.points.values())
    symbols = sorted(template.free_symbols - set(variables), key=str)
    linear: list[sp.Symbol] = []
    for symbol in symbols:
        if (derivative := differentiate(template, symbol)) != 0 and not derivative.has(symbol, *linear):
            linear.append(symbol)
    known = {symbol: float(np.abs(values).max()) for symbol, values in curve.points.items()}
    sizes = solve_balances(symbols, known, [Balance(sp.Float(np.abs(curve.free_values).max()), template)])
    shape = (_GUESS_COUNT, len(symbols))
    # Half are spread widely, as a frequency needs. The others lie evenly near the size, as a time point needs.
    factors = np.where(rng.random(shape) < 0.5, np.exp(rng.uniform(-2.5, 4.5, shape)), rng.uniform(0, 1.5, shape))
    guesses = sizes * factors * np.where(rng.random(shape) < 0.25, -1, 1)
    is_linear = np.array([symbol in linear for symbol in symbols], bool)
    guesses[:, is_linear] = 0.0
    linearize = compile_array_function(
        [*variables, *symbols], [template, *(differentiate(template, symbol) for symbol in symbols)]
    )

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        return np.asarray(curve.whiten(linearize(*points, *values)[0]) - curve.target)

    def compute_jacobian(values: np.ndarray) -> np.ndarray:
        return curve.whiten(np.nan_to_num(linearize(*points, *values)[1:]))

    for guess in guesses:
        guess[is_linear] = solve_linear(compute_jacobian(guess)[:, is_linear], -compute_residuals(guess))
    ranking = np.argsort([np.sum(compute_residuals(guess) ** 2) for guess in guesses])
    optima = (
        solve_least_squares(compute_residuals, compute_jacobian, guess, relative_tolerance=1e-7, max_steps=30)
        for guess in guesses[ranking[:_REFINED_GUESS_COUNT]]
    )
    best = min(optima, key=lambda optimum: optimum.cost)
    return CurveFormula(template, dict(zip(symbols, best.point.tolist(), strict=True))).normalize_sinusoids()
