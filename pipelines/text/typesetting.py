"""Formatting of rounded numbers and formulas, as plain text and as LaTeX."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import sympy as sp
from sympy.printing.latex import LatexPrinter, greek_letters_set
from sympy.printing.printer import Printer
from sympy.printing.str import StrPrinter

from dynamics.expressions import TIME, substitute_values
from dynamics.models.forms import DELAY, DX, EquationClass

SIGNIFICANT_DIGITS = 5
_GREEK_CAPITALS = {"Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi", "Sigma", "Phi", "Psi", "Omega"}
_GREEK_COMMANDS = (greek_letters_set - {"omicron"}) | _GREEK_CAPITALS
_SEPARATOR_PATTERN = r"[^0-9A-Za-z\xa0-\U0010ffff]"  # includes every character that is markup in LaTeX or HTML


def format_number(value: float | None, digits: int = SIGNIFICANT_DIGITS) -> str:
    """Format `value` with `digits` significant digits and no trailing zeros. None gives "n/a"."""
    if value is None:
        return "n/a"
    rounded = float(f"{value:.{digits}g}")
    return _trim_exponent(f"{rounded:.{max(digits, 6)}g}")


def format_estimate(value: float | None, std_error: float | None) -> str:
    """Format `value` down to the second significant digit of `std_error`, with trailing zeros."""
    if not value or not std_error:
        return format_number(value)
    exponent_difference = math.floor(math.log10(abs(value))) - math.floor(math.log10(abs(std_error)))
    digits = min(max(exponent_difference + 2, 2), 10)
    if 10**digits <= abs(value):
        return format_number(value, digits)
    return _trim_exponent(f"{value:#.{digits}g}".rstrip("."))


def format_with_error(value: float | None, std_error: float | None) -> str:
    """Return "value ± std_error", with "?" for an unknown standard error."""
    error_text = "?" if std_error is None else format_estimate(std_error, std_error)
    return f"{format_estimate(value, std_error)} ± {error_text}"


def _trim_exponent(text: str) -> str:
    """Remove the plus sign and the leading zeros of an exponent."""
    return re.sub(r"e\+?(-?)0*", r"e\1", text)


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage, or as a plain number if it is positive and below 1e-4."""
    if fraction is None or 0 < fraction < 1e-4:
        return format_number(fraction, 2)
    return f"{format_number(100 * fraction, 2)}%"


def _select_digit_count(formula: sp.Expr) -> int:
    """Return the number of significant digits for the numbers in `formula`.

    A large offset, such as a calendar year or an air pressure, needs more, or rounding would change the curve.
    """
    arguments = [value for call in formula.atoms(sp.Function) for value in call.atoms(sp.Float)]
    offsets = [term for total in formula.atoms(sp.Add) for term in total.args if term.is_Float]
    has_large_offset = any(abs(value) > 200 for value in (*arguments, *offsets))
    return SIGNIFICANT_DIGITS + 3 if has_large_offset else SIGNIFICANT_DIGITS


def sort_terms(formula: sp.Expr) -> list[sp.Expr]:
    """Return the terms of a sum, positive terms first."""
    terms = formula.as_ordered_terms() if formula.is_Add else [formula]
    return sorted(terms, key=lambda term: term.could_extract_minus_sign())


class _DisplaySymbol(sp.Symbol):
    """Sorts lower case before upper case, so that a product prints as k*A, and sorts λ as "lambda"."""

    def sort_key(self, order: str | None = None) -> Any:
        ascii_name = "".join(letter if letter.isascii() else get_letter_name(letter) for letter in self.name)
        return sp.Symbol(ascii_name.swapcase()).sort_key(order)


class _RoundingPrinter(Printer):
    digit_count = SIGNIFICANT_DIGITS

    def format_rounded(self, formula: sp.Expr) -> str:
        self.digit_count = _select_digit_count(formula)
        display_symbols = {symbol: _DisplaySymbol(symbol.name) for symbol in formula.free_symbols}
        return str(self.doprint(substitute_values(formula, display_symbols)))

    def _as_ordered_terms(self, formula: sp.Expr, order: str | None = None) -> list[sp.Expr]:
        return sort_terms(formula)


class _PlainTextPrinter(_RoundingPrinter, StrPrinter):
    def _print_Float(self, value: sp.Float) -> str:
        return format_number(float(value), self.digit_count)

    def _print_Heaviside(self, step: sp.Heaviside) -> str:
        return f"step({self._print(step.args[0])})"


class LatexFormatter(_RoundingPrinter, LatexPrinter):
    """Formats formulas as LaTeX. If two of `symbols` would be typeset identically, the longer is set verbatim."""

    def __init__(self, symbols: Iterable[str] = (), equation_class: EquationClass | None = None):
        super().__init__({"mul_symbol": r"\,", "ln_notation": True})
        self.latex_by_symbol = {"t": "t"}
        for symbol in sorted({*symbols} - {"t"}, key=lambda symbol: (len(symbol), symbol)):
            latex = _format_name(symbol)
            if latex in self.latex_by_symbol.values():
                latex = r"\mathtt{" + r"\_".join(map(_escape_letters, re.split(_SEPARATOR_PATTERN, symbol))) + "}"
            self.latex_by_symbol[symbol] = latex
        self.equation_class = equation_class or EquationClass()
        space = self.equation_class.space
        self.position_latex = self.format_symbol(space.name) if space else "x"

    def format_symbol(self, symbol: str) -> str:
        return self.latex_by_symbol.get(symbol) or _format_name(symbol)

    def format_left_side(self, symbol: str, role: str, arguments: tuple[str, ...] = ()) -> str:
        """Return the time derivative of `symbol` if `role` is "derivative", or else `symbol` with its `arguments`."""
        if role == "derivative":
            return self._format_time_derivative(symbol)
        latex = self.format_symbol(symbol)
        return rf"{latex}\left({', '.join(map(self.format_symbol, arguments))}\right)" if arguments else latex

    def _format_time_derivative(self, symbol: str) -> str:
        latex = self.format_symbol(symbol)
        if self.equation_class.space:
            return rf"\partial_{{t}} {latex}"
        if symbol in self.equation_class.orders:
            return rf"\mathrm{{D}}_{{t}}^{{{self.format_rounded(self.equation_class.orders[symbol])}}} {latex}"
        if symbol.endswith("_dot") and latex.endswith(("'", "'}")):
            order = symbol.count("_dot") + 1
            base = self.format_symbol(symbol.replace("_dot", ""))
            return rf"\frac{{\mathrm{{d}}^{order}{base}}}{{\mathrm{{d}}t^{order}}}"
        return rf"\frac{{\mathrm{{d}}{latex}}}{{\mathrm{{d}}t}}"

    def format_process_noise(self, symbol: str) -> str:
        """Return the white-noise term in the equation of the state `symbol`, or an empty string if it has none."""
        amplitude = self.equation_class.forcing.get(symbol)
        if amplitude is None:
            return ""
        latex = self.format_rounded(amplitude)
        if amplitude.is_Add:
            latex = rf"\left({latex}\right)"
        return rf" + {latex}\,\xi_{{{self.format_symbol(symbol)}}}(t)"

    def format_conditions(self) -> list[tuple[str, str]]:
        """Return the left and right side of each history function and each boundary condition."""
        rows = [
            (rf"{self.format_symbol(state)}(t < t_0)", self.format_rounded(history))
            for state, history in self.equation_class.history.items()
        ]
        if (space := self.equation_class.space) is None:
            return rows
        for state, boundaries in space.edges.items():
            for boundary, position in zip(boundaries, space.ends, strict=True):
                left = self.format_symbol(state)
                if boundary.kind == "slope":
                    left = rf"\partial_{{{self.position_latex}}} {left}"
                left += f"({self.format_rounded(sp.Float(position))}, t)"
                rows.append((left, self.format_rounded(boundary.formula)))
        return rows

    def _print_Float(self, value: sp.Float) -> str:
        mantissa, _, exponent = format_number(float(value), self.digit_count).partition("e")
        return rf"{mantissa} \times 10^{{{exponent}}}" if exponent else mantissa

    def _print_Heaviside(self, step: sp.Heaviside, exp: str | None = None) -> str:
        return rf"\operatorname{{step}}\left({self._print(step.args[0])}\right)"

    def _print_AppliedUndef(self, call: sp.Expr, exp: str | None = None) -> str:
        operand = self._print(call.args[0])
        if isinstance(call, DELAY):
            text = rf"{operand}\left({self._print(sp.Add(TIME, -call.args[1]))}\right)"
        elif isinstance(call, DX):
            is_atomic = call.args[0].is_Symbol or isinstance(call.args[0], DX)
            text = rf"\partial_{{{self.position_latex}}} " + (operand if is_atomic else rf"\left({operand}\right)")
        else:
            return str(self._print_Function(call, exp))
        return text if exp is None else rf"\left({text}\right)^{{{exp}}}"

    def _print_Symbol(self, symbol: sp.Symbol, style: str = "plain") -> str:
        return self.format_symbol(symbol.name)


def format_plain_text(formula: sp.Expr) -> str:
    """Return `formula` with rounded numbers, and ^ for powers."""
    return _PlainTextPrinter().format_rounded(formula).replace("**", "^")


def get_letter_name(letter: str) -> str:
    """Return the ASCII name of a Unicode letter, such as "lambda" for λ and "Lambda" for Λ."""
    name = re.sub(r".*LETTER |.* (?!S$)", "", unicodedata.name(letter, "x")).lower().replace("lamda", "lambda")
    return name.capitalize() if letter.isupper() else name


def _format_name(name: str) -> str:
    """Return the LaTeX of an identifier: `k1` gets a subscript, `beta` its Greek letter and a word upright type."""
    name, derivative_order = re.subn("_dot(?=_|$)", "", name)
    primes = "'" * derivative_order
    words = [word for word in re.split(_SEPARATOR_PATTERN, name) if word] or ["x"]
    if index_match := re.fullmatch(r"(\D+)(\d+)", words[0]):
        words[:1] = index_match.groups()
    if len(words[0]) > 2 and words[0] not in _GREEK_COMMANDS and not index_match:
        return r"\mathrm{" + r"\ ".join(map(_escape_letters, words)) + "}" + primes
    latex, *subscripts = map(_format_word, words)
    if subscripts:
        latex += f"_{{{','.join(subscripts)}}}"
    return "{" + latex + primes + "}" if primes else latex


def _format_word(word: str) -> str:
    if word in _GREEK_COMMANDS:
        return rf"\{word}"
    if len(word) == 1 or word.isdigit():
        return _escape_letters(word).rstrip()
    return rf"\mathrm{{{_escape_letters(word)}}}"


def _escape_letters(word: str) -> str:
    """Escape non-ASCII letters: pdfLaTeX accepts Greek letters only as commands, and accented ones only as text."""

    def escape_match(match: re.Match[str]) -> str:
        text = match[0]
        is_greek = "Α" <= text <= "ω" and len(text) == 1 and get_letter_name(text) in _GREEK_COMMANDS
        return rf"\{get_letter_name(text)} " if is_greek and text != "ς" else rf"\text{{{text}}}"

    return re.sub(r"[Α-ω]|[^Α-ω]*[^\x00-\x7fΑ-ω][^Α-ω]*", escape_match, word)
