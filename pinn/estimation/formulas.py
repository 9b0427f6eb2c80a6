"""A model's formulas as NumPy functions, with their derivatives by the states and the parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import sympy as sp

from dynamics.expressions import TIME, compile_array_function, compile_formulas, differentiate
from dynamics.models.definition import Model
from dynamics.models.events import Events, find_events
from dynamics.runtime.pickling import get_uncached_attributes


def list_arguments(model: Model) -> list[sp.Symbol]:
    return [TIME, *map(sp.Symbol, (*model.states, *model.parameters, *model.inputs))]


@dataclass(frozen=True)
class _CompiledFormula:
    """Both functions take the formula's `symbols`. `gradient` gives a derivative for each of them but time."""

    symbols: list[sp.Symbol]
    value: Callable[..., list[Any]]
    gradient: Callable[..., list[Any]]


@lru_cache(maxsize=1024)
def _compile_formula(formula: sp.Expr) -> _CompiledFormula:
    """Cached, since trying a formula for one curve leaves most equations as they were."""
    if formula.is_Symbol:
        return _CompiledFormula([formula], lambda value: [value], lambda _: [1.0])
    if formula.is_Number:
        number = [float(formula)]
        return _CompiledFormula([], lambda: number, list)
    symbols = sorted(formula.free_symbols, key=lambda symbol: (symbol == TIME, symbol.name))
    derivatives = [differentiate(formula, symbol) for symbol in symbols if symbol != TIME]
    return _CompiledFormula(symbols, compile_formulas(symbols, [formula]), compile_formulas(symbols, derivatives))


class Formulas:
    """The methods take the values of `list_arguments(model)`, each an array over the same points."""

    def __init__(self, model: Model, formulas: Sequence[sp.Expr]):
        self.arguments = list_arguments(model)
        self.formulas = [model.substitute_known(formula) for formula in formulas]
        self.shape = (len(formulas), len(model.states) + len(model.parameters))
        linear_inputs = [name for name, signal in model.inputs.items() if signal.between == "linear"]
        self._continuous_variables = [*model.states, *linear_inputs]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties. Compiled formulas are slow to pickle, so a worker compiles its own."""
        return get_uncached_attributes(self)

    @cached_property
    def _compiled(self) -> list[_CompiledFormula]:
        return [_compile_formula(formula) for formula in self.formulas]

    @cached_property
    def _indices(self) -> list[list[int]]:
        """The index in `arguments` of each formula's symbols."""
        argument_index = {symbol: index for index, symbol in enumerate(self.arguments)}
        return [[argument_index[symbol] for symbol in compiled.symbols] for compiled in self._compiled]

    @cached_property
    def raw(self) -> Callable[..., list[Any]]:
        return compile_formulas(self.arguments, self.formulas)

    @cached_property
    def events(self) -> Events:
        return find_events(self.formulas, map(sp.Symbol, self._continuous_variables))

    @cached_property
    def evaluate_events(self) -> Callable[..., np.ndarray]:
        """Its result is shaped (events, *points)."""
        return compile_array_function(self.arguments, self.events.formulas)

    def evaluate(self, arguments: Sequence[np.ndarray]) -> np.ndarray:
        """Return the values, shaped (*points, formulas)."""
        result = np.empty((*arguments[0].shape, self.shape[0]))
        for row, (compiled, indices) in enumerate(zip(self._compiled, self._indices, strict=True)):
            result[..., row] = compiled.value(*[arguments[index] for index in indices])[0]
        return result

    def evaluate_jacobian(self, arguments: Sequence[np.ndarray]) -> np.ndarray:
        """Return the derivatives, shaped (*points, formulas, states + parameters).

        One that is undefined, as that of √x at 0, counts as 0.
        """
        result = np.zeros((*arguments[0].shape, *self.shape))
        for row, (compiled, indices) in enumerate(zip(self._compiled, self._indices, strict=True)):
            gradient = compiled.gradient(*[arguments[index] for index in indices])
            for index, derivative in zip(indices, gradient, strict=False):
                if 0 < index <= self.shape[1]:
                    result[..., row, index - 1] = derivative
        result[~np.isfinite(result)] = 0.0
        return result
