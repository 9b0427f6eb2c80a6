"""Any SymPy formula, from PySR or from the user, as terms that the search can refit and recombine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations

import numpy as np
import sympy as sp

from discover.symbolic import priors
from discover.symbolic.composite_shapes import POWER, U
from discover.symbolic.composites import Composite
from discover.symbolic.shapes import Shape, TemplateShape
from discover.symbolic.standard_shapes import SHAPES
from discover.symbolic.terms import CandidateTerm, Factor, Powers, Term
from dynamics.expressions import differentiate

# These two bound the work on any one formula.
_MAX_EXPANDED_TERM_COUNT = 60
_MAX_NODE_COUNT = 100

_SHAPES_BY_TEMPLATE = {
    shape.template: shape for shape in SHAPES if isinstance(shape, TemplateShape) and not shape.constant_count
}
_OUTER_NAMES = {
    sp.exp: "exp",
    sp.log: "log",
    sp.sin: "sin",
    sp.cos: "cos",
    sp.tanh: "tanh",
    sp.Abs: "abs",
    sp.sign: "sign",
}


def split_into_terms(formulas: Iterable[sp.Expr], symbols: Sequence[sp.Symbol]) -> list[CandidateTerm]:
    """Return the summands of `formulas`, multiplied out. Their decimals become the initial values of constants."""
    candidates: dict[object, CandidateTerm] = {}
    for formula in formulas:
        for summand in _expand_products(formula):
            if candidate := _convert_summand(summand, symbols):
                digits = tuple(f"{value:.2g}" for values in candidate.constants.values() for value in values)
                candidates[candidate.term, digits] = candidate
    return list(candidates.values())


def extract_front_terms(front: Sequence[sp.Expr], symbols: Sequence[sp.Symbol]) -> list[CandidateTerm]:
    """Return the terms of PySR's formulas, of their parts, and of the simpler formulas that they may imitate."""
    parts = dict.fromkeys(part for formula in front for part in sp.preorder_traversal(formula) if part.free_symbols)
    derivatives = [derivative for formula in front for derivative in list_imitated_derivatives(formula)]
    return split_into_terms([*parts, *map(_round_inner_constants, front), *derivatives], symbols)


def list_imitated_derivatives(formula: sp.Expr) -> list[sp.Expr]:
    """Differentiate summands that nearly cancel: 96 log(x + 0.79) - 96 log(x + 0.81) stands for 1/(x + 0.8)."""
    summands = [summand.as_coeff_Mul() for summand in _expand_products(formula)]
    derivatives = []
    for (a, first), (b, second) in combinations([pair for pair in summands if pair[1].atoms(sp.Float)], 2):
        if first.func is second.func and abs(a + b) < 0.02 * abs(a):
            derivatives += [differentiate(first, symbol) for symbol in sorted(first.free_symbols, key=str)]
    return derivatives


def count_nodes(formula: sp.Expr) -> int:
    """Return the number of binary operators, functions, names and numbers."""
    return max(len(formula.args) - 1, 1) + sum(map(count_nodes, formula.args))


def _compute_formula_length(formula: sp.Expr) -> float:
    """Return the description length in nats, without the choice of variables and the digits of fitted constants."""
    if formula.is_Rational:
        return math.log(abs(formula.p) * formula.q or 1)
    if not formula.args:
        return 0.0
    length = priors.FUNCTION if formula.is_Function else priors.OPERATION * (len(formula.args) - 1)
    return length + sum(map(_compute_formula_length, formula.args))


def _round_inner_constants(formula: sp.Expr) -> sp.Expr:
    """Round each decimal inside a function or an exponent that is near a small integer."""

    def round_decimals(part: sp.Expr) -> sp.Expr:
        numbers = [number for number in part.atoms(sp.Float) if abs(number) < 4.5]
        return part.xreplace({n: sp.Integer(round(n)) for n in numbers if abs(n - round(n)) < 0.25})

    formula = formula.replace(lambda part: part.is_Function, round_decimals)
    return formula.replace(lambda part: part.is_Pow, lambda part: part.base ** round_decimals(part.exp))


def _expand_products(formula: sp.Expr) -> list[sp.Expr]:
    """Return the summands. Denominators and the arguments of functions are not expanded."""
    if formula.is_Add:
        return [summand for part in formula.args for summand in _expand_products(part)]
    is_power_of_sum = formula.is_Pow and formula.base.is_Add and formula.exp.is_Integer and 1 < formula.exp <= 4
    if not (formula.is_Mul or is_power_of_sum):
        return [formula]
    products = [sp.S.One]
    for part in [formula.base] * int(formula.exp) if is_power_of_sum else formula.args:
        products = [product * summand for product in products for summand in _expand_products(part)]
        if len(products) > _MAX_EXPANDED_TERM_COUNT:
            return [formula]
    return products


def _convert_summand(summand: sp.Expr, symbols: Sequence[sp.Symbol]) -> CandidateTerm | None:
    if summand.has(sp.zoo, sp.nan, sp.oo, sp.I) or count_nodes(summand) > _MAX_NODE_COUNT:
        return None
    powers, parts = _split_monomial(summand, symbols)
    factors, constants = list[Factor](), dict[Factor, np.ndarray]()
    for part in (_remove_scale(part) for part in parts if part.free_symbols):
        composite = _convert_to_composite(part, symbols)
        candidate = composite.to_candidate(powers, len(factors)) if composite else None
        candidate = candidate or _convert_to_template(part, symbols, powers)
        powers = candidate.term.powers
        factors += candidate.term.factors
        constants.update(candidate.constants)
    return CandidateTerm(Term(powers, tuple(factors)), constants)


def _split_monomial(product: sp.Expr, symbols: Sequence[sp.Symbol]) -> tuple[Powers, list[sp.Expr]]:
    """Return the monomial of `product`, and its other factors."""
    powers, others = [0] * len(symbols), []
    for part in sp.Mul.make_args(product):
        base, exponent = part.as_base_exp()
        if base in symbols and exponent.is_Integer and abs(exponent) <= 20:
            powers[symbols.index(base)] += int(exponent)
        else:
            others.append(part)
    return tuple(powers), others


def _convert_to_composite(part: sp.Expr, symbols: Sequence[sp.Symbol]) -> Composite | None:
    """Return `part` as one of the grammar's functions of a sum of monomials, which can be grown and pruned."""
    is_power = part.is_Pow and part.exp.is_Number
    if not is_power and part.func not in _OUTER_NAMES:
        return None
    inner, fixed = dict[Powers, float](), set()
    for summand in _expand_products(part.args[0]):
        powers, others = _split_monomial(summand, symbols)
        coefficient = sp.Mul(*others)
        if not (coefficient.is_Float or coefficient in (1, -1)) or powers in inner:
            return None
        inner[powers] = float(coefficient)
        if not coefficient.is_Float:
            fixed.add(powers)
    if is_power:
        exponent = float(part.exp) if part.exp.is_Float else Fraction(part.exp.p, part.exp.q)
        return Composite(POWER, inner, exponent, frozenset(fixed))
    if isinstance(part, sp.sin | sp.cos) and not fixed:  # with a phase, a sine and a cosine are one shape
        unit_powers, shift = (0,) * len(symbols), np.pi / 2 if isinstance(part, sp.cos) else 0.0
        return Composite("sin", {**inner, unit_powers: inner.get(unit_powers, 0.0) + shift})
    return Composite(_OUTER_NAMES[part.func], inner, fixed=frozenset(fixed))


def _remove_scale(part: sp.Expr) -> sp.Expr:
    """Remove the one constant that is redundant with the term's coefficient."""
    part = part.replace(
        lambda node: node.is_Pow and node.base.is_Float and node.base > 0,
        lambda power: sp.exp(sp.log(power.base) * power.exp),
    )
    if isinstance(part, sp.exp):
        return sp.exp(sp.Add(*(summand for summand in _expand_products(part.args[0]) if summand.free_symbols)))
    if part.is_Pow and part.exp.is_Integer and part.base.is_Add:
        summands = [summand.as_coeff_Mul() for summand in sp.Add.make_args(sp.Add(*_expand_products(part.base)))]
        scale, largest = max(summands, key=lambda pair: (bool(pair[1].free_symbols), count_nodes(pair[1])))
        return sp.Add(largest, *(value * rest / scale for value, rest in summands if rest != largest)) ** part.exp
    return part


def _convert_to_template(part: sp.Expr, symbols: Sequence[sp.Symbol], powers: Powers) -> CandidateTerm:
    variables = tuple(index for index, symbol in enumerate(symbols) if part.has(symbol))
    arguments = (U, *sp.symbols(f"w:{len(variables)}"))[: len(variables)]
    part = part.xreplace({symbols[index]: argument for index, argument in zip(variables, arguments, strict=True)})
    values: list[float] = []

    def replace_decimals(node: sp.Expr) -> sp.Expr:
        if node.is_Float:
            values.append(float(node))
            return sp.Symbol(f"p{len(values) - 1}")
        return node.func(*map(replace_decimals, node.args)) if node.args else node

    template = replace_decimals(part)
    shape = _SHAPES_BY_TEMPLATE.get(template) or _get_external_shape(template, arguments, len(values))
    return CandidateTerm.from_factor(powers, Factor(shape, variables), values)


@cache
def _get_external_shape(template: sp.Expr, arguments: tuple[sp.Symbol, ...], constant_count: int) -> Shape:
    length, constant_symbols = priors.FACTOR + _compute_formula_length(template), sp.symbols(f"p:{constant_count}")
    constructor_call = _get_external_shape, (template, arguments, constant_count)
    return TemplateShape(constructor_call, "external", template, length, lambda *_: [], arguments, constant_symbols)
