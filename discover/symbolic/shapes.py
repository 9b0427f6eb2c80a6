"""A shape is a function that may multiply a monomial, with constants inside it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from dynamics.expressions import compile_formulas, differentiate, substitute_values

ConstantGrid = Sequence[tuple[float, ...]]


class Shape(ABC):
    """Each shape exists once, so identity is equality.

    The methods take one array of points for each argument. `evaluate`, `differentiate_by_constants` and `linearize`
    take each constant as a number, or as a column of m values to give m rows.
    """

    constructor_call: tuple[Callable[..., Shape], tuple[Any, ...]]  # the cached call that returns this shape
    name: str
    family: str
    length: float  # in nats, without the choice of variables and the constants' digits
    arity: int
    is_log_scaled: np.ndarray  # whether each constant is positive, and so fitted by its logarithm
    power_range = (0, 9)  # of its variables in the monomial beside it; other powers would repeat another term

    def __reduce__(self) -> tuple[Callable[..., Shape], tuple[Any, ...]]:
        """Unpickle to the receiving process's single instance."""
        return self.constructor_call

    @cached_property
    def constant_count(self) -> int:
        return len(self.is_log_scaled)

    @abstractmethod
    def build_formula(self, arguments: Sequence[sp.Expr], constants: Sequence[sp.Expr]) -> sp.Expr: ...

    @abstractmethod
    def list_initial_constants(self, *columns: np.ndarray) -> ConstantGrid:
        """Return constants that span the shape's range on these data, or none if it does not apply to them."""

    @abstractmethod
    def evaluate(self, columns: Sequence[np.ndarray], constants: Any) -> np.ndarray: ...

    @abstractmethod
    def differentiate_by_arguments(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]: ...

    @abstractmethod
    def differentiate_by_constants(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        """Return the derivative by each constant, or by its logarithm if it is log-scaled."""

    def linearize(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        """Return the values followed by the derivatives by the constants. A subclass may share the work."""
        return [self.evaluate(columns, constants), *self.differentiate_by_constants(columns, constants)]


def apply_step(constants: np.ndarray, step: np.ndarray, is_log_scaled: np.ndarray) -> np.ndarray:
    """Return `constants` plus `step`, which is added to the logarithms of those that are log-scaled."""
    return np.where(is_log_scaled, constants * np.exp(np.minimum(np.maximum(step, -50), 50)), constants + step)


@dataclass(eq=False)
class TemplateShape(Shape):
    """A SymPy `template` in `arguments` and `constant_symbols`."""

    constructor_call: tuple[Callable[..., Shape], tuple[Any, ...]]
    family: str
    template: sp.Expr
    length: float
    build_grid: Callable[..., ConstantGrid]
    arguments: tuple[sp.Symbol, ...]
    constant_symbols: tuple[sp.Symbol, ...] = ()
    positive_symbols: tuple[sp.Symbol, ...] = ()
    power_range: tuple[int, int] = (0, 9)
    is_clipped: bool = False  # defined from zero up, which a noisy state may undershoot

    def __post_init__(self) -> None:
        self.name, self.arity = str(self.template), len(self.arguments)
        self.is_log_scaled = np.array([symbol in self.positive_symbols for symbol in self.constant_symbols], bool)

    def build_formula(self, arguments: Sequence[sp.Expr], constants: Sequence[sp.Expr]) -> sp.Expr:
        return substitute_values(self.template, dict(zip(self._symbols, [*arguments, *constants], strict=True)))

    def list_initial_constants(self, *columns: np.ndarray) -> ConstantGrid:
        return self.build_grid(*columns)

    @property
    def _symbols(self) -> list[sp.Symbol]:
        return [*self.arguments, *self.constant_symbols]

    @cached_property
    def _value_function(self) -> Callable[..., list[Any]]:
        return compile_formulas(self._symbols, [self.template])

    @cached_property
    def _argument_jacobian(self) -> Callable[..., list[Any]]:
        return compile_formulas(self._symbols, [differentiate(self.template, symbol) for symbol in self.arguments])

    @cached_property
    def _constant_jacobian(self) -> Callable[..., list[Any]]:
        derivatives = [
            differentiate(self.template, symbol) * (symbol if symbol in self.positive_symbols else 1)
            for symbol in self.constant_symbols
        ]
        return compile_formulas(self._symbols, derivatives)

    def _clip_columns(self, columns: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.maximum(columns[0], 1e-30), *columns[1:]] if self.is_clipped else columns

    def evaluate(self, columns: Sequence[np.ndarray], constants: Any) -> np.ndarray:
        return np.asarray(self._value_function(*self._clip_columns(columns), *constants)[0])

    def differentiate_by_arguments(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        derivatives = self._argument_jacobian(*self._clip_columns(columns), *constants)
        if self.is_clipped:
            return [np.where(columns[0] > 0, derivative, 0.0) for derivative in derivatives]
        return derivatives

    def differentiate_by_constants(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        return self._constant_jacobian(*self._clip_columns(columns), *constants)


@dataclass(eq=False)
class AnalyticShape(TemplateShape):
    """A shape whose `linearization` takes its arguments and constants, and yields the rows of `linearize`.

    Differentiating and compiling a template takes about 20 ms in every process.
    """

    linearization: Callable[..., Iterator[np.ndarray]] = field(kw_only=True)

    def linearize(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        return list(self.linearization(*self._clip_columns(columns), *constants))

    def evaluate(self, columns: Sequence[np.ndarray], constants: Any) -> np.ndarray:
        return next(self.linearization(*self._clip_columns(columns), *constants))

    def differentiate_by_constants(self, columns: Sequence[np.ndarray], constants: Any) -> list[np.ndarray]:
        return self.linearize(columns, constants)[1:]


def is_non_negative(values: np.ndarray) -> bool:
    """Return whether `values` fall below zero by no more than noise would explain."""
    return bool(values.min() > -0.04 * values.max())


def is_signed(values: np.ndarray) -> bool:
    return not is_non_negative(values) and not is_non_negative(-values)


def is_invertible(values: np.ndarray) -> bool:
    """Return whether `values` stay far enough from zero for their reciprocals to be well conditioned."""
    min_ratio = 1e-4 if values.min() * values.max() > 0 else 2e-2
    return bool(np.abs(values).min() > min_ratio * np.abs(values).max())


def is_angle(values: np.ndarray) -> bool:
    """Over a smaller range a sine is a polynomial, and with more cycles than the points resolve it fits anything."""
    return bool(0.2 < np.ptp(values) < min(400, len(values) / 2))
