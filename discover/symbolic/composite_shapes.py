"""The shapes that compose: an outer function of an inner sum of monomials.

They are evaluated directly, since a search meets thousands of them and compiling one takes milliseconds.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from discover.symbolic import priors
from discover.symbolic.shapes import ConstantGrid, Shape, is_angle, is_non_negative, is_signed
from discover.symbolic.terms import evaluate_monomial
from dynamics.expressions import substitute_values

U = sp.Symbol("u")
EXPONENTIAL_RATES = np.array([0.6, 1.2, 2, 3.2, 5, 8, 13, 22])
"""Over the range of the argument: from nearly linear to nearly a step."""

_FREQUENCIES = range(2, 26, 2)
_RAMP_WIDTH = 0.001  # of the largest argument


@dataclass(frozen=True)
class OuterFunction:
    """`rates` are initial coefficients, over the range of their monomials. With none, the inner sum is positive."""

    family: str
    length: float
    template: sp.Expr
    evaluate: Callable[[np.ndarray], np.ndarray]
    differentiate: Callable[[np.ndarray], np.ndarray]
    rates: Sequence[float] = ()
    is_applicable: Callable[[np.ndarray], bool] = lambda _: True


def _evaluate_logistic(u: np.ndarray) -> np.ndarray:
    return np.asarray(1 / (1 + np.exp(u)))


def _differentiate_logistic(u: np.ndarray) -> np.ndarray:
    return np.asarray(-_evaluate_logistic(u) * _evaluate_logistic(-u))


def _compute_ramp_width(u: np.ndarray) -> np.ndarray:
    return np.asarray(_RAMP_WIDTH * np.abs(u).max(axis=-1, keepdims=True) + 1e-300)


def _evaluate_ramp(u: np.ndarray) -> np.ndarray:
    """A jump has no derivative to move it by, so the sign is fitted as a steep ramp."""
    return np.asarray(np.tanh(u / _compute_ramp_width(u)))


def _differentiate_ramp(u: np.ndarray) -> np.ndarray:
    return np.asarray((1 - _evaluate_ramp(u) ** 2) / _compute_ramp_width(u))


OUTER_FUNCTIONS = {
    "exp": OuterFunction("exponential", 2.3, sp.exp(U), np.exp, np.exp, [*-EXPONENTIAL_RATES, *EXPONENTIAL_RATES[:5]]),
    "logistic": OuterFunction(
        "exponential", 2.0, 1 / (1 + sp.exp(U)), _evaluate_logistic, _differentiate_logistic, [-10, -4, 4, 10]
    ),
    "tanh": OuterFunction(
        "exponential", 3.5, sp.tanh(U), np.tanh, lambda u: np.cosh(u) ** -2.0, [*EXPONENTIAL_RATES[1::2]]
    ),
    "log": OuterFunction("logarithm", 2.8, sp.log(U), np.log, np.reciprocal, (), lambda u: u.min() > 0),
    "sin": OuterFunction("trigonometric", 2.2, sp.sin(U), np.sin, np.cos, _FREQUENCIES, is_angle),
    "cos": OuterFunction("trigonometric", 2.5, sp.cos(U), np.cos, lambda u: -np.sin(u), _FREQUENCIES, is_angle),
    "abs": OuterFunction("absolute", 2.8, sp.Abs(U), np.abs, np.sign, [1], is_signed),
    "sign": OuterFunction("absolute", 2.8, sp.sign(U), _evaluate_ramp, _differentiate_ramp, [1], is_signed),
    "signed root": OuterFunction(
        "root",
        3.7,
        sp.sqrt(sp.Abs(U)) * sp.sign(U),
        lambda u: np.sign(u) * np.sqrt(np.abs(u)),
        lambda u: 0.5 / np.sqrt(np.abs(u) + 1e-30),
        [1],
    ),
}
POWER = "power"
"""The outer function that has an exponent, and whose inner sum has no scale of its own."""


class Summand(NamedTuple):
    """A monomial in a shape's arguments, times `sign`, and times a constant if it `is_fitted`."""

    powers: tuple[int, ...]
    sign: int = 1
    is_fitted: bool = False


def get_composite_shape(outer: str, summands: tuple[Summand, ...], exponent: Fraction | None = None) -> CompositeShape:
    """A power's `exponent` is fitted unless it is given."""
    return _create_cached_shape(outer, summands, exponent)


class CompositeShape(Shape):
    """Its constants are those of the fitted summands, and last any fitted exponent."""

    def __init__(self, outer: str, summands: tuple[Summand, ...], exponent: Fraction | None):
        self.constructor_call = get_composite_shape, (outer, summands, exponent)
        self.outer, self.summands, self.exponent = outer, summands, exponent
        self.name = f"{outer} {exponent} {[tuple(summand) for summand in summands]}"
        self.arity = len(summands[0].powers)
        self._fitted_indices = [index for index, summand in enumerate(summands) if summand.is_fitted]
        self._signs = np.array([summand.sign for summand in summands], float)
        self._fixed_exponent = None if exponent is None else float(exponent)
        self.has_free_exponent = outer == POWER and exponent is None
        self.has_positive_inner = outer == POWER or not OUTER_FUNCTIONS[outer].rates
        self.is_log_scaled = np.zeros(len(self._fitted_indices) + self.has_free_exponent, bool)
        self.is_log_scaled[: len(self._fitted_indices)] = self.has_positive_inner
        self.family = self._get_family()
        self.length = self._compute_length()
        if outer == POWER and len(summands) == 1:
            self.power_range = (0, 0) if exponent is None else (-1, 1)
        elif len(summands) == 1 and outer != "exp":
            if self._fitted_indices or outer == "sign":  # u sign(u) is |u|
                self.power_range = (0, 0)
            elif self.family != "trigonometric":
                self.power_range = (0, 1)

    def _get_family(self) -> str:
        if self.outer == POWER:
            return "power" if self.exponent is None else "rational" if self.exponent.denominator == 1 else "root"
        has_reciprocal = any(min(summand.powers) < 0 for summand in self.summands)
        return "arrhenius" if self.outer == "exp" and has_reciprocal else OUTER_FUNCTIONS[self.outer].family

    def _compute_length(self) -> float:
        degrees = [sum(map(abs, summand.powers)) for summand in self.summands]
        is_sum, reciprocal_count = len(degrees) > 1, sum(min(summand.powers) < 0 for summand in self.summands)
        length = priors.DEGREE * sum(max(degree - 1, 0) for degree in degrees)
        if is_sum:
            length += priors.SUM + priors.SUMMAND * (len(degrees) - 2) + priors.RECIPROCAL_SUMMAND * reciprocal_count
        else:
            length += priors.SIGN * reciprocal_count
        if self.outer == POWER:
            if is_sum and self.exponent != -1:
                length += priors.POWER_OF_SUM
            return length + priors.EXPONENTS.get(self.exponent, priors.RARE_EXPONENT)
        if self.family == "trigonometric":
            frequency_count = sum(summand.is_fitted and any(summand.powers) for summand in self.summands)
            length += priors.FREE_FREQUENCY * frequency_count
        return length + OUTER_FUNCTIONS[self.outer].length

    def get_coefficients(self, constants: Any) -> np.ndarray:
        """Return that of each summand."""
        coefficients = self._signs.copy()
        coefficients[self._fitted_indices] *= constants[: len(self._fitted_indices)]
        return coefficients

    def _get_exponent(self, constants: Any) -> Any:
        return constants[-1] if self._fixed_exponent is None else self._fixed_exponent

    def build_formula(self, arguments: Sequence[sp.Expr], constants: Sequence[sp.Expr]) -> sp.Expr:
        numbers = iter(constants)
        inner = sp.Add(
            *(
                sp.Mul(sign, next(numbers) if is_fitted else 1, *map(sp.Pow, arguments, powers))
                for powers, sign, is_fitted in self.summands
            )
        )
        if self.outer != POWER:
            return substitute_values(OUTER_FUNCTIONS[self.outer].template, {U: inner})
        return sp.Pow(inner, constants[-1] if self.exponent is None else sp.Rational(self.exponent))

    def _evaluate_summands(self, columns: Sequence[np.ndarray], constants: Any) -> list[Any]:
        """A fitted offset stays a number or a column, which broadcasts."""
        summands, index = [], 0
        for powers, sign, is_fitted in self.summands:
            if is_fitted:
                coefficient = constants[index] if sign == 1 else -constants[index]
                summands.append(coefficient * evaluate_monomial(powers, columns) if any(powers) else coefficient)
                index += 1
            else:
                summands.append(sign * evaluate_monomial(powers, columns))
        return summands

    def _evaluate_inner(self, columns: Sequence[np.ndarray], constants: Any) -> np.ndarray:
        return np.asarray(reduce(operator.add, self._evaluate_summands(columns, constants)))

    def _evaluate_outer(self, inner: np.ndarray, constants: Any) -> np.ndarray:
        """A root is zero outside its domain, which a noisy state may leave. A pole may not be crossed."""
        if self.outer != POWER:
            return OUTER_FUNCTIONS[self.outer].evaluate(inner)
        exponent = self._get_exponent(constants)
        is_polynomial = self.exponent is not None and self.exponent.denominator == 1 and exponent > 0
        if is_polynomial or inner.min(initial=np.inf) > 0:
            return np.asarray(inner**exponent)
        return np.where(inner > 0, np.abs(inner) ** exponent, np.where(exponent > 0, 0.0, np.nan))

    def _differentiate_outer(self, inner: np.ndarray, constants: Any, value: np.ndarray | None = None) -> np.ndarray:
        if self.outer != POWER:
            return OUTER_FUNCTIONS[self.outer].differentiate(inner)
        value = self._evaluate_outer(inner, constants) if value is None else value
        divisor = inner if inner.all() else np.where(inner == 0, 1.0, inner)
        return np.asarray(self._get_exponent(constants) * value / divisor)

    def evaluate(self, columns: Sequence[np.ndarray], constants: Any) -> np.ndarray:
        return self._evaluate_outer(self._evaluate_inner(columns, constants), constants)

    def differentiate_by_arguments(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        by_inner = self._differentiate_outer(self._evaluate_inner(columns, constants), constants)
        derivatives: list[Any] = [0.0] * self.arity
        for coefficient, (powers, _, _) in zip(self.get_coefficients(constants).tolist(), self.summands, strict=True):
            for index, power in enumerate(powers):
                if power:
                    lowered = evaluate_monomial((*powers[:index], power - 1, *powers[index + 1 :]), columns)
                    derivatives[index] = derivatives[index] + coefficient * power * lowered
        return [by_inner * derivative for derivative in derivatives]

    def differentiate_by_constants(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        return self.linearize(columns, constants)[1:]

    def linearize(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        summands = self._evaluate_summands(columns, constants)
        inner = reduce(operator.add, summands)
        rows = [value := self._evaluate_outer(inner, constants)]
        if self._fitted_indices:
            by_inner = value if self.outer == "exp" else self._differentiate_outer(inner, constants, value)
            for index in self._fitted_indices:
                if self.has_positive_inner:
                    rows.append(by_inner * summands[index])
                else:
                    rows.append(by_inner * evaluate_monomial(self.summands[index].powers, columns))
        if self.has_free_exponent:
            rows.append(value * np.log(np.maximum(inner, 1e-300)))
        return rows

    def list_initial_constants(self, *columns: np.ndarray) -> ConstantGrid:
        summands = np.array([sign * evaluate_monomial(powers, columns) for powers, sign, _ in self.summands])
        fitted = summands[self._fitted_indices]
        fixed_sum = np.delete(summands, self._fitted_indices, axis=0).sum(axis=0)
        if not np.isfinite(summands).all():
            return []
        if not len(fitted):
            is_applicable = is_non_negative if self.outer == POWER else OUTER_FUNCTIONS[self.outer].is_applicable
            grid: ConstantGrid = [()] if is_applicable(fixed_sum) else []
        elif self.has_positive_inner:
            grid = list(itertools.product(*(_list_feasible_coefficients(fixed_sum, summand) for summand in fitted)))
        else:
            grid = self._list_rates(fitted)
        if not self.has_free_exponent:
            return grid
        exponents = (-1.5, -0.6, 0.6, 1.5, 3.5) if len(fitted) else (-1.5, -0.5, 0.25, 0.75, 1.3, 1.7, 2.5)
        can_be_negative = len(fitted) or fixed_sum.min() > 0
        return [(*values, exponent) for values in grid for exponent in exponents if exponent > 0 or can_be_negative]

    def _list_rates(self, fitted: np.ndarray) -> ConstantGrid:
        """`fitted` holds the values of one monomial, perhaps after an offset."""
        values = fitted[-1]
        # A reciprocal's range is set by its few values nearest to a pole.
        extent = np.ptp(np.clip(values, *np.quantile(values, [0.05, 0.95])) if self.family == "arrhenius" else values)
        rates = [rate / extent for rate in OUTER_FUNCTIONS[self.outer].rates] if extent else []
        if len(fitted) == 1:
            return [(rate,) for rate in rates]
        shifts = (0.0, 0.8, 1.6, 2.4) if self.family == "trigonometric" else (-2.0, 0.0, 2.0)
        return [(shift - rate * values.mean(), rate) for rate, shift in itertools.product(rates, shifts)]


_create_cached_shape = cache(CompositeShape)


def _list_feasible_coefficients(fixed_sum: np.ndarray, summand: np.ndarray) -> list[float]:
    """Return values a > 0 that keep `fixed_sum` + a `summand` positive: near each limit, and far from it."""
    limits = -fixed_sum / np.where(summand == 0, np.nan, summand)
    low, high = limits[summand > 0].max(initial=0.0), limits[summand < 0].min(initial=np.inf)
    if not low < high or not summand.any():
        return []
    balanced = np.sqrt(np.mean(fixed_sum**2) / np.mean(summand**2))
    if high < np.inf:
        # A summand that must stay negligible would only repeat the term without it.
        return [low + fraction * (high - low) for fraction in (0.5, 0.93) if high > 0.01 * balanced]
    if low > 0.05 * balanced:
        return [1.07 * low, 2 * low]
    return [low + balanced * ratio for ratio in (0.15, 1.0, 6.0)]
