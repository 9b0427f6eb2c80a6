"""Conversion of formulas between text and SymPy. Text is parsed against an allow-list and never executed."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping

import sympy as sp
from sympy.printing.str import StrPrinter

from dynamics.errors import InputError, suggest_name
from dynamics.expressions.construction import TIME, build_abs, build_exp

MAX_TOKENS = 1500
MAX_NESTING = 40
MAX_EXPONENT = 1000

UNARY_FUNCTIONS: dict[str, Callable[..., sp.Expr]] = {
    **{name: getattr(sp, name) for name in ("log", "sqrt", "sign", "sinh", "cosh", "tanh")},
    **{name: getattr(sp, name) for name in ("sin", "cos", "tan", "cot", "asin", "acos", "atan")},
    "exp": build_exp,
    "ln": sp.log,
    "log10": lambda x: sp.log(x) / math.log(10),
    "abs": build_abs,
    "step": sp.Heaviside,
    "heaviside": sp.Heaviside,
}
VARIADIC_FUNCTIONS: dict[str, Callable[..., sp.Expr]] = {"min": sp.Min, "max": sp.Max}
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_OPERATOR_ALIASES = {"^": "**", "−": "-", "–": "-", "×": "*", "·": "*", "²": "**2", "³": "**3"}
_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<name>[^\W\d²³][^\W²³]*'*)
    |`(?P<quoted>[^`]+)`
    |(?P<operator>\*\*|[-+*/(),^−–×·²³])
    |(?P<other>\S))""",
    re.VERBOSE,
)


def find_names(text: str) -> list[str]:
    """Return the names that the formula `text` uses as values, in order of first appearance."""
    return list(
        dict.fromkeys(
            match["name"] or match["quoted"]
            for match in _TOKEN.finditer(text)
            if match["quoted"] or (match["name"] and not text[match.end() :].lstrip().startswith("("))
        )
    )


def parse_formula(
    text: str,
    names: Mapping[str, sp.Expr] | Iterable[str],
    *,
    functions: Mapping[str, Callable[..., sp.Expr]] | None = None,
    max_tokens: int = MAX_TOKENS,
) -> sp.Expr:
    """Parse arithmetic on `names`, `t` and `pi`, with `^` as a power and backticks around non-identifier names.

    `names` lists the allowed names, or maps each to its expression. `functions` adds to the built-in functions.
    """
    values = dict(names) if isinstance(names, Mapping) else {name: sp.Symbol(name) for name in names}
    source, tokens = _tokenize(text, max_tokens)
    try:
        tree = ast.parse(source, mode="eval").body
        variadic_functions = {**VARIADIC_FUNCTIONS, **(functions or {})}
        return _ExpressionBuilder(tokens, {"t": TIME, "pi": sp.pi, **values}, variadic_functions).build(tree)
    except SyntaxError:
        raise InputError(
            f"'{_truncate_text(text)}' is not a formula. "
            "Check its brackets, and write every product with *, as in 2*k*x."
        ) from None
    except RecursionError:
        raise InputError(f"'{_truncate_text(text)}' is nested too deeply.") from None
    except (OverflowError, ZeroDivisionError):
        raise InputError(
            f"'{_truncate_text(text)}' holds a number that is too large or not real, or divides by 0."
        ) from None


def _truncate_text(text: str) -> str:
    return text if len(text) <= 80 else text[:77] + "..."


def _tokenize(text: str, max_tokens: int) -> tuple[str, list[str]]:
    """Return Python source with a placeholder for each name and number, and the tokens that they replace.

    `n3` stands for a number in tokens[3], and `w3` for a name. Python's parser would reject `lambda`, `x'` and `007`.
    """
    source_tokens: list[str] = []
    tokens: list[str] = []
    depth = 0
    for match in _TOKEN.finditer(text.strip()):
        if match["other"]:
            raise InputError(f"'{_truncate_text(text)}' holds {match['other']!r}, which a formula cannot use.")
        if operator_text := match["operator"]:
            depth += (operator_text == "(") - (operator_text == ")")
            source_tokens.append(_OPERATOR_ALIASES.get(operator_text, operator_text))
        else:
            source_tokens.append(f"{'n' if match['number'] else 'w'}{len(tokens)}")
            tokens.append(match["number"] or match["name"] or match["quoted"])
        if len(source_tokens) > max_tokens or depth > MAX_NESTING:
            raise InputError(
                f"'{_truncate_text(text)}' is past the limit of {max_tokens} symbols and {MAX_NESTING} nested brackets."
            )
    return " ".join(source_tokens), tokens


class _ExpressionBuilder:
    """Converts the syntax tree of the source from `_tokenize` to a SymPy expression."""

    def __init__(
        self, tokens: list[str], values: Mapping[str, sp.Expr], variadic_functions: Mapping[str, Callable[..., sp.Expr]]
    ):
        self.tokens, self.values, self.variadic_functions = tokens, values, variadic_functions

    def build(self, node: ast.expr) -> sp.Expr:
        match node:
            case ast.Name(id=placeholder):
                result = self._resolve_placeholder(placeholder)
            case ast.Constant(value=int(exponent)):
                result = sp.Integer(exponent)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as operator_node, operand=operand):
                result = self.build(operand) * (-1 if isinstance(operator_node, ast.USub) else 1)
            case ast.BinOp(left=left, op=ast.Pow(), right=right):
                base, power = self.build(left), self.build(right)
                if power.is_number and abs(power) > MAX_EXPONENT:
                    raise OverflowError
                result = base**power
            case ast.BinOp(left=left, op=operator_node, right=right) if type(operator_node) in _OPERATORS:
                result = _OPERATORS[type(operator_node)](self.build(left), self.build(right))
            case ast.Call(func=ast.Name(id=placeholder), args=arguments, keywords=[]) if placeholder[0] == "w":
                result = self._build_call(
                    self.tokens[int(placeholder[1:])], [self.build(argument) for argument in arguments]
                )
            case _:
                raise SyntaxError
        _check_numbers(result)
        return result

    def _resolve_placeholder(self, placeholder: str) -> sp.Expr:
        token = self.tokens[int(placeholder[1:])]
        if placeholder[0] == "n":
            return sp.Integer(int(token)) if token.isdigit() and len(token) < 16 else sp.Float(float(token))
        if token not in self.values:
            raise InputError(f"'{_truncate_text(token)}' is not defined.{suggest_name(token, self.values)}")
        return self.values[token]

    def _build_call(self, name: str, arguments: list[sp.Expr]) -> sp.Expr:
        if name.lower() in self.variadic_functions and arguments and not (name in self.values and arguments == [TIME]):
            return self.variadic_functions[name.lower()](*arguments)
        if name.lower() in UNARY_FUNCTIONS and len(arguments) == 1:
            return UNARY_FUNCTIONS[name.lower()](arguments[0])
        if name in self.values and arguments == [TIME]:
            return self.values[name]  # k(t) is the usual notation for a time-varying k
        function_names = [*UNARY_FUNCTIONS, *self.variadic_functions]
        if name.lower() in function_names:
            raise InputError(f"{name}() cannot take {len(arguments)} arguments.")
        hint = f" For a product, write {name}*(...)." if name in self.values else suggest_name(name, function_names)
        raise InputError(f"'{_truncate_text(name)}' is not a function.{hint}")


def _check_numbers(formula: sp.Expr) -> None:
    """Raise OverflowError for a non-real or huge number, before SymPy's exact arithmetic on it becomes too slow."""
    for part in (formula, *formula.args) if formula.is_Mul else (formula,):
        if part.is_number:
            exact_size = max(abs(part.p), part.q) if part.is_Rational else 1
            if not (part.is_real and math.isfinite(float(part)) and exact_size < 1e308):
                raise OverflowError


class _FullPrecisionPrinter(StrPrinter):
    def _print_Float(self, number: sp.Float) -> str:
        return repr(float(number))

    def _print_Exp1(self, _: sp.Expr) -> str:
        return "exp(1)"  # E may be one of the user's names


def format_formula(formula: sp.Expr) -> str:
    """Return text that `parse_formula` and SymPy parse back without loss of precision."""
    return str(_FullPrecisionPrinter().doprint(formula))
