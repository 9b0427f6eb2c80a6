"""Translation of MathML and PEtab operations into model-file formulas. A boolean is the number 1 or 0.

Formulas remain text here, so that all of them pass through the model file's parser and its limits.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from dynamics.errors import InputError
from dynamics.models.file import MAX_EXPANDED_LENGTH

# By (operation, argument count). {a} and {b} are the arguments; {A} and {B} are parenthesised where necessary.
_TEMPLATES = {
    **{(name, 1): f"{name}({{a}})" for name in ("exp", "sqrt", "abs", "sign", "log10", "sinh", "cosh", "tanh")},
    **{(name, 1): f"{name}({{a}})" for name in ("sin", "cos", "tan", "cot", "ln")},
    **{(f"arc{name}", 1): f"a{name}({{a}})" for name in ("sin", "cos", "tan")},
    **{(f"arc{name}", 1): f"a{inverse}(1/{{A}})" for name, inverse in (("sec", "cos"), ("csc", "sin"), ("cot", "tan"))},
    **{(name, 1): f"1/{inverse}({{a}})" for name, inverse in (("sec", "cos"), ("csc", "sin"), ("coth", "tanh"))},
    **{(name, 1): f"1/{inverse}({{a}})" for name, inverse in (("sech", "cosh"), ("csch", "sinh"))},
    ("arcsinh", 1): "ln({a} + sqrt({A}^2 + 1))",
    ("arccosh", 1): "ln({a} + sqrt({A}^2 - 1))",
    ("arctanh", 1): "ln((1 + {A})/(1 - {A}))/2",
    ("log", 1): "ln({a})",
    ("log", 2): "ln({a})/ln({b})",
    ("log2", 1): "ln({a})/ln(2)",
    ("minus", 1): "-{A}",
    ("minus", 2): "{a} - {B}",
    ("divide", 2): "{A}/{B}",
    ("power", 2): "{A}^{B}",
    ("pow", 2): "{A}^{B}",
    ("root", 2): "{B}^(1/{A})",
    ("not", 1): "1 - {A}",
    ("xor", 2): "abs({a} - {B})",
    ("implies", 2): "max(1 - {A}, {b})",
}
_COMPARISONS = {
    "gt": "max(sign({a} - {B}), 0)",
    "lt": "max(sign({b} - {A}), 0)",
    "geq": "min(sign({a} - {B}) + 1, 1)",
    "leq": "min(sign({b} - {A}) + 1, 1)",
    "eq": "1 - abs(sign({a} - {B}))",
    "neq": "abs(sign({a} - {B}))",
}
_LOGICAL_OPERATIONS = ("and", "or", "not", "xor", "implies")
_LESS_THAN_PATTERN = re.compile(r"max\(sign\((\S+) - (.+)\), 0\)")


class BooleanFormula(str):
    """A formula whose value is known to be 1 or 0."""


def parse_number(text: str) -> float | None:
    """Return the value of `text` if it is a decimal literal, and otherwise None."""
    with suppress(ValueError):
        return float(text) if re.fullmatch(r"[-+\d.eE]+", text) else None
    return None


def format_number(value: float) -> str:
    if not math.isfinite(value):
        raise InputError(f"the value {value} is not supported in a formula. Write a finite number.")
    return str(int(value)) if value == int(value) and abs(value) < 1e15 else repr(value)


def add_parentheses(text: str, operators: str = "+-*/^") -> str:
    """Return `text`, in parentheses if it has one of `operators` at its top level."""
    depth = 0
    for character in re.sub(r"(?<![\w.])[\d.]+e[-+]\d+", "0", text):
        depth += (character == "(") - (character == ")")
        if character in operators and not depth:
            return f"({text})"
    return text


def format_product(*factors: str) -> str:
    return "*".join(add_parentheses(factor, "+-") for factor in factors if factor != "1") or "1"


def format_sum(*terms: str) -> str:
    return " + ".join(term for term in terms if term != "0").replace("+ -", "- ") or "0"


def format_operation(operation: str, arguments: Sequence[str]) -> str:
    """Return the formula for `operation`, a MathML or PEtab name, applied to the formulas `arguments`."""
    if sum(map(len, arguments)) > MAX_EXPANDED_LENGTH:
        raise InputError(f"a formula is past the limit of {MAX_EXPANDED_LENGTH:,} characters.")
    if operation in _LOGICAL_OPERATIONS:
        return BooleanFormula(_format_numeric_operation(operation, list(map(_convert_to_boolean, arguments))))
    if operation in _COMPARISONS:
        comparisons = [_fill_template(_COMPARISONS[operation], pair) for pair in pairwise(arguments)]
        return BooleanFormula(format_product(*comparisons))
    return _format_numeric_operation(operation, arguments)


def _format_numeric_operation(operation: str, arguments: Sequence[str]) -> str:
    if operation in ("plus", "times", "and"):
        return format_sum(*arguments) if operation == "plus" else format_product(*arguments)
    if operation in ("min", "max", "or") and arguments:
        return f"{'min' if operation == 'min' else 'max'}({', '.join(arguments)})"
    if operation == "piecewise" and arguments:
        return _format_piecewise(arguments)
    if (operation, len(arguments)) not in _TEMPLATES:
        is_known = any(name == operation for name, _ in _TEMPLATES)
        arity_text = f" with {len(arguments)} arguments" if is_known else ""
        raise InputError(f"the function '{operation}'{arity_text} is not supported. Write the formula without it.")
    return _fill_template(_TEMPLATES[operation, len(arguments)], arguments)


def _fill_template(template: str, arguments: Sequence[str]) -> str:
    fields = dict(zip("ab", arguments, strict=False))
    return template.format(**fields, **{name.upper(): add_parentheses(text) for name, text in fields.items()})


def _convert_to_boolean(text: str) -> str:
    return text if isinstance(text, BooleanFormula) else f"abs(sign({text}))"


def _format_piecewise(arguments: Sequence[str]) -> str:
    """Return the sum of each value times the indicator that its condition is the first true one.

    `arguments` is (value, condition, ..., optional default). Without a default, the result is 0 if none is true.
    """
    values, conditions = arguments[::2], list(map(_convert_to_boolean, arguments[1::2]))
    is_lookup_table = _has_ascending_bounds(conditions)
    terms = []
    for index, value in enumerate(values):
        # In a lookup table, if the previous condition is false, so are all earlier ones.
        first_index = max(index - 1, 0) if is_lookup_table else 0
        if value != "0":
            negations = [f"1 - {add_parentheses(condition)}" for condition in conditions[first_index:index]]
            terms.append(format_product(value, *conditions[index : index + 1], *negations))
        if sum(map(len, terms)) > MAX_EXPANDED_LENGTH:
            raise InputError(f"a piecewise formula is past the limit of {MAX_EXPANDED_LENGTH:,} characters.")
    return format_sum(*terms)


def _has_ascending_bounds(conditions: Sequence[str]) -> bool:
    """Return whether `conditions` are x < b1, x < b2, ... for one quantity x and numbers b1 <= b2 <= ..."""
    matches = map(_LESS_THAN_PATTERN.fullmatch, conditions)
    bounds = [(parse_number(match[1].strip("()")), match[2]) if match else (None, "") for match in matches]
    return all(
        bound is not None and next_bound is not None and bound <= next_bound and quantity == next_quantity
        for (bound, quantity), (next_bound, next_quantity) in pairwise(bounds)
    )
