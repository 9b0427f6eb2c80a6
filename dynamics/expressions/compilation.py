"""Formulas as NumPy functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp
from sympy.printing.numpy import NumPyPrinter

from dynamics.basis_functions import expand_opaque_functions
from dynamics.expressions.guards import add_switch_guards


def compile_formulas(arguments: Sequence[sp.Symbol], formulas: Sequence[sp.Expr]) -> Callable[..., list[Any]]:
    """Return a NumPy function of `arguments` with one result per formula. Its code contains no user-supplied name."""
    return _compile_cached(tuple(arguments), tuple(map(sp.S, formulas)))


@lru_cache(maxsize=64)  # each run of a table requests the same formulas
def _compile_cached(arguments: tuple[sp.Symbol, ...], formulas: tuple[sp.Expr, ...]) -> Callable[..., list[Any]]:
    expanded = [expand_opaque_functions(add_switch_guards(formula)) for formula in formulas]
    large_integers = {
        integer: sp.Float(integer) for integer in sp.Tuple(*expanded).atoms(sp.Integer) if abs(integer.p) >= 2**63
    }
    expanded = [formula.xreplace(large_integers) for formula in expanded]  # NumPy rejects integers beyond int64
    printer = _PlaceholderPrinter(arguments)
    placeholders = list(printer.placeholders.values())
    return sp.lambdify(placeholders, expanded, "numpy", printer, use_imps=False, docstring_limit=0)


class _PlaceholderPrinter(NumPyPrinter):
    """Prints `arguments` as a0, a1, ... Substituting those into a formula would make SymPy evaluate it again."""

    def __init__(self, arguments: Sequence[sp.Symbol]):
        super().__init__({"fully_qualified_modules": False, "inline": True, "allow_unknown_functions": True})
        self.placeholders = {symbol: sp.Symbol(f"a{index}") for index, symbol in enumerate(arguments)}

    def _print_Symbol(self, symbol: sp.Symbol) -> str:
        return str(self.placeholders[symbol].name)

    _print_Dummy = _print_Symbol


def compile_array_function(arguments: Sequence[sp.Symbol], formulas: Sequence[sp.Expr]) -> Callable[..., np.ndarray]:
    """Like `compile_formulas`, but the result is one array of shape (formulas, *broadcast shape), NaN if undefined."""
    compiled = compile_formulas(arguments, formulas)

    def evaluate(*values: Any) -> np.ndarray:
        arrays = [np.asarray(value, float) for value in values]
        result = np.empty((len(formulas), *np.broadcast_shapes(*{array.shape for array in arrays})))
        with np.errstate(all="ignore"):
            for index, row in enumerate(compiled(*arrays)):
                result[index] = row
        return result

    return evaluate
