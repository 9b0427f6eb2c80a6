"""Build and rebuild formulas without the rewrites by SymPy that overflow or assume complex symbols."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy as sp

TIME = sp.Symbol("t")
STEP_FUNCTIONS = (sp.Heaviside, sp.sign)


def build_exp(argument: sp.Expr) -> sp.Expr:
    """Return exp(argument) unsplit. SymPy rewrites exp(0.5*t - 950.0) as 1e-413*exp(0.5*t), which underflows."""
    offset = argument.as_coeff_Add()[0]
    if not (offset.is_Float and argument.free_symbols):
        return sp.exp(argument)
    return sp.exp(sp.UnevaluatedExpr(argument) if abs(offset) > 300 else argument, evaluate=False)


def build_abs(argument: sp.Expr) -> sp.Expr:
    """Return abs(argument) for real symbols. SymPy assumes complex ones, and rewrites abs(exp(x)) as exp(re(x))."""
    return sp.Abs(argument).replace(sp.re, lambda part: part).replace(sp.im, lambda _: sp.S.Zero)


def substitute_values(template: sp.Expr, values: Mapping[sp.Symbol, Any]) -> sp.Expr:
    """Return `template` with `values` substituted for its symbols. Unlike `xreplace`, this does not split `exp`."""
    if not template.args:
        value = values.get(template, template)
        return value if isinstance(value, sp.Basic) else sp.Float(value)
    parts = [substitute_values(part, values) for part in template.args]
    return replace_arguments(template, parts)


def replace_arguments(template: sp.Expr, arguments: Sequence[sp.Expr]) -> sp.Expr:
    """Return the outermost function of `template` applied to `arguments`."""
    if all(map(operator.is_, arguments, template.args)):
        return template
    return {sp.exp: build_exp, sp.Abs: build_abs}.get(template.func, template.func)(*arguments)
