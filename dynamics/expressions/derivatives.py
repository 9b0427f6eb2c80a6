"""Symbolic derivatives by real symbols."""

from __future__ import annotations

import sympy as sp

from dynamics.expressions.construction import substitute_values


def differentiate(formula: sp.Expr, symbol: sp.Symbol) -> sp.Expr:
    """Return the derivative with respect to a real `symbol`, defined as zero at a discontinuity."""
    if not formula.has(symbol):
        return sp.S.Zero
    # SymPy cannot differentiate inside an UnevaluatedExpr, so unwrap each with a dummy symbol for its offset.
    if unevaluated := formula.atoms(sp.UnevaluatedExpr):
        unwrapped, offsets = {}, {}
        for wrapper in unevaluated:
            dummy = sp.Dummy()
            offsets[dummy], remainder = wrapper.args[0].as_coeff_Add()
            unwrapped[wrapper] = dummy + remainder
        return substitute_values(differentiate(formula.xreplace(unwrapped), symbol), offsets)
    if not formula.has(sp.Abs, sp.sign, sp.Heaviside, sp.Min, sp.Max):
        return _apply_chain_rule(formula, symbol)
    real_dummies = {original: sp.Dummy(real=True) for original in formula.free_symbols}
    derivative = formula.xreplace(real_dummies).diff(real_dummies[symbol])
    derivative = derivative.replace(_is_step_derivative, lambda _: sp.S.Zero)
    return derivative.xreplace({dummy: original for original, dummy in real_dummies.items()})


def _apply_chain_rule(formula: sp.Expr, symbol: sp.Symbol) -> sp.Expr:
    """Return `formula.diff(symbol)`, which is several times as slow, since it queries assumptions at every node."""
    if not formula.has(symbol):
        return sp.S.Zero
    if formula == symbol:
        return sp.S.One
    parts = formula.args
    if formula.is_Add:
        return sp.Add(*(_apply_chain_rule(part, symbol) for part in parts))
    if formula.is_Mul:
        indices = [index for index, part in enumerate(parts) if part.has(symbol)]
        return sp.Add(*(sp.Mul(*parts[:i], _apply_chain_rule(parts[i], symbol), *parts[i + 1 :]) for i in indices))
    if formula.is_Function and len(parts) == 1:
        return formula.fdiff() * _apply_chain_rule(parts[0], symbol)
    return formula.diff(symbol)


def _is_step_derivative(part: sp.Expr) -> bool:
    """SymPy leaves the derivative of sign(x/K) unevaluated, since it cannot prove that a quotient is real."""
    return isinstance(part, sp.DiracDelta) or (isinstance(part, sp.Derivative) and isinstance(part.expr, sp.sign))
