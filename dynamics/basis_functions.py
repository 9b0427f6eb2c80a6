"""Smooth functions that stand for curves in generated formulas. Users cannot write them.

Their definitions are piecewise, but they have no narrow feature. So they are opaque to the search for events, and only
the code generators expand them.
"""

from __future__ import annotations

import math

import sympy as sp


class OpaqueFunction(sp.Function):
    @staticmethod
    def define(argument: sp.Expr) -> sp.Expr:
        """Return the function in terms of elementary ones."""
        raise NotImplementedError

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        argument = sp.Dummy(real=True)
        return self.define(argument).diff(argument).xreplace({argument: self.args[0]})


class QuinticBSpline(OpaqueFunction):
    """The cardinal B-spline of degree 5, centred on 0, with support (-3, 3)."""

    @staticmethod
    def define(argument: sp.Expr) -> sp.Expr:
        distance = sp.Abs(argument, evaluate=False)
        terms = ((-1) ** k * math.comb(6, k) * sp.Max(0, 3 - k - distance, evaluate=False) ** 5 for k in range(3))
        return sp.Add(*terms) / 120


class Gaussian(OpaqueFunction):
    """exp(-x / 2), where x is a squared distance."""

    @staticmethod
    def define(argument: sp.Expr) -> sp.Expr:
        return sp.exp(-argument / 2)


class Softplus(OpaqueFunction):
    """log(1 + exp(x)), without overflow."""

    @staticmethod
    def define(argument: sp.Expr) -> sp.Expr:
        magnitude = sp.Abs(argument, evaluate=False)
        return (argument + magnitude) / 2 + sp.log(1 + sp.exp(-magnitude))


class UnitClip(OpaqueFunction):
    """x, clipped to [0, 1]."""

    @staticmethod
    def define(argument: sp.Expr) -> sp.Expr:
        return sp.Max(0, sp.Min(1, argument, evaluate=False), evaluate=False)


def expand_opaque_functions(formula: sp.Expr) -> sp.Expr:
    """Return `formula` with the definition of each opaque function in its place."""
    if not formula.has(OpaqueFunction):
        return formula
    return formula.replace(lambda part: isinstance(part, OpaqueFunction), lambda part: part.define(*part.args))
