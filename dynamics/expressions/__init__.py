"""Formulas: parsing, safe names, substitution, derivatives and compilation. Other packages import them from here."""

from dynamics.expressions.compilation import compile_array_function, compile_formulas
from dynamics.expressions.construction import STEP_FUNCTIONS, TIME, replace_arguments, substitute_values
from dynamics.expressions.derivatives import differentiate
from dynamics.expressions.guards import add_switch_guards, is_piecewise_constant, remove_guards
from dynamics.expressions.names import make_safe_names, make_unused_name
from dynamics.expressions.parsing import (
    MAX_EXPONENT,
    MAX_NESTING,
    MAX_TOKENS,
    find_names,
    format_formula,
    parse_formula,
)

__all__ = [
    "MAX_EXPONENT",
    "MAX_NESTING",
    "MAX_TOKENS",
    "STEP_FUNCTIONS",
    "TIME",
    "add_switch_guards",
    "compile_array_function",
    "compile_formulas",
    "differentiate",
    "find_names",
    "format_formula",
    "is_piecewise_constant",
    "make_safe_names",
    "make_unused_name",
    "parse_formula",
    "remove_guards",
    "replace_arguments",
    "substitute_values",
]
