"""A model's formulas as torch operations, so that autograd can differentiate them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import sympy as sp
import torch

TorchFunction = Callable[[Sequence[torch.Tensor]], torch.Tensor]

_BINARY_OPERATORS: dict[Any, Callable[..., torch.Tensor]] = {
    sp.Add: operator.add,
    sp.Mul: operator.mul,
    sp.Pow: operator.pow,
    sp.Min: torch.minimum,
    sp.Max: torch.maximum,
}
# The other functions of a formula have the same names in torch.
_SPECIAL_FUNCTIONS: dict[Any, Callable[..., torch.Tensor]] = {
    sp.Heaviside: lambda x, _: (x.sign() + 1) / 2,  # torch.heaviside has no derivative
    sp.cot: lambda x: 1 / x.tan(),
    sp.UnevaluatedExpr: lambda x: x,
}


def convert_to_torch(formula: sp.Expr, symbols: list[sp.Symbol], device: str) -> TorchFunction:
    """Return `formula` as a function of a sequence with one tensor for each of `symbols`.

    `lambdify` is not used, since it would pass Python numbers to torch functions, which reject them.
    """
    if formula.is_Symbol:
        return operator.itemgetter(symbols.index(formula))
    if formula.is_number:
        number = torch.tensor(float(formula), dtype=torch.float64, device=device)
        return lambda _: number
    operands = [convert_to_torch(argument, symbols, device) for argument in formula.args]
    if formula.func in _BINARY_OPERATORS:
        combine = partial(reduce, _BINARY_OPERATORS[formula.func])
        return lambda columns: combine(operand(columns) for operand in operands)
    function = _SPECIAL_FUNCTIONS.get(formula.func) or getattr(torch, formula.func.__name__.lower())
    return lambda columns: function(*(operand(columns) for operand in operands))
