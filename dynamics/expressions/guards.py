"""Keep a product finite where a step switches it off, even if another factor is undefined there."""

from __future__ import annotations

from collections.abc import Callable, Collection

import sympy as sp

from dynamics.expressions.construction import STEP_FUNCTIONS, replace_arguments


def is_piecewise_constant(formula: sp.Expr) -> bool:
    """Whether every symbol of `formula` is inside a step or a sign."""
    return isinstance(formula, STEP_FUNCTIONS) or (
        not formula.is_Symbol and all(map(is_piecewise_constant, formula.args))
    )


def add_switch_guards(
    formula: sp.Expr,
    replace_step: Callable[[sp.Expr, sp.Expr], sp.Expr | None] | None = None,
    positive: Collection[sp.Symbol] = (),
) -> sp.Expr:
    """Return `formula` with each product equal to zero where a step switches it off, even if a factor is undefined.

    `replace_step(step, guarded_argument)` may return a substitute for a step. Symbols in `positive` need no guard.
    """

    def add_guards(part: sp.Expr, is_on: sp.Expr, is_condition: bool) -> sp.Expr:
        if not part.free_symbols or (is_on == 1 and not part.has(*STEP_FUNCTIONS)):
            return part
        if part.is_Mul:
            switches = [factor for factor in part.args if factor.free_symbols and is_piecewise_constant(factor)]
            factors = {}
            # A condition may itself be undefined where a simpler one is false.
            for switch in sorted(switches, key=lambda factor: len(factor.atoms(sp.log, sp.Pow))):
                factors[switch] = add_guards(switch, is_on, is_condition)
                is_on = is_on * sp.sign(add_guards(switch, is_on, True), evaluate=False) ** 2
            factors |= {
                factor: add_guards(factor, is_on, is_condition) for factor in part.args if factor not in factors
            }
            return replace_arguments(part, [factors[factor] for factor in part.args])
        arguments = [add_guards(argument, is_on, is_condition) for argument in part.args]
        if isinstance(part, STEP_FUNCTIONS) and replace_step and not is_condition:
            substitute = replace_step(part, arguments[0])
            if substitute is not None:
                return substitute
        if is_on != 1 and arguments and not (part.args[0] in positive or _find_guards(part.args[0])):
            arguments[0] = _move_into_domain(part, arguments[0], 1 - is_on)
        return replace_arguments(part, arguments)

    return add_guards(formula, sp.S.One, False)


def remove_guards(formula: sp.Expr) -> sp.Expr:
    """Undo `add_switch_guards`, but keep any substitutes for steps."""
    guards = _find_guards(formula)
    return formula.xreplace(dict.fromkeys(guards, sp.S.One)) if guards else formula


def _find_guards(formula: sp.Expr) -> list[sp.Expr]:
    """Return the indicators sign(switch)^2, which are 1 where a switch is on."""
    squares = (power for power in formula.atoms(sp.Pow) if isinstance(power.base, sp.sign) and power.exp.is_even)
    return [power for power in squares if is_piecewise_constant(power.base.args[0])]


def _move_into_domain(function: sp.Expr, argument: sp.Expr, is_off: sp.Expr) -> sp.Expr:
    """Return an `argument` at which `function` is finite if `is_off` is 1. It is unchanged where that already holds."""
    if not argument.free_symbols:
        return argument
    offset = 1e-30 * is_off**2  # the square keeps SymPy from expanding this into two terms that cancel
    if isinstance(function, sp.log) or (function.is_Pow and not function.exp.is_Integer):
        return argument * (1 - is_off * (1 - sp.sign(argument, evaluate=False))) + offset
    if function.is_Pow and function.exp.is_negative:
        return argument + offset
    if isinstance(function, sp.exp):
        return argument * (1 - is_off * (1 + sp.sign(argument - 300, evaluate=False)) / 2)
    if isinstance(function, sp.sinh | sp.cosh | sp.asin | sp.acos):
        limit = 1 if isinstance(function, sp.asin | sp.acos) else 300
        return argument * (1 - is_off * (1 + sp.sign(argument**2 - limit**2, evaluate=False)) / 2)
    return argument
