"""Export as Python source for NumPy, torch or SymPy. User-supplied text is inserted only through `repr`."""

from __future__ import annotations

import re
from functools import reduce
from pathlib import Path

import jinja2
import numpy as np
import sympy as sp
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from pipelines.export.events import build_exported_events
from pipelines.export.exported_model import ExportedModel


class _FullPrecisionPrinter(StrPrinter):
    """Prints floats at full precision, and every power with the ** operator."""

    def _print_Float(self, value: sp.Float) -> str:
        return repr(float(value))

    def _print_Pow(self, power: sp.Pow, rational: bool = True) -> str:
        return "**".join(self.parenthesize(part, PRECEDENCE["Pow"]) for part in power.args)


class _ArrayCodePrinter(_FullPrecisionPrinter):
    """Prints for NumPy or torch, which have the same names for all functions that a formula may use."""

    def __init__(self, library: str):
        super().__init__()
        self.library = library

    def _format_call(self, name: str, *arguments: str) -> str:
        return f"{self.library}.{name}({', '.join(arguments)})"

    def _format_argument(self, formula: sp.Expr) -> str:
        """Wrap a number in a tensor for torch, whose functions do not accept Python scalars."""
        text = str(self._print(formula))
        return f"number({text})" if self.library == "torch" and formula.is_number else text

    _print_Pi = _print_Exp1 = _FullPrecisionPrinter._print_Float

    def _print_UnevaluatedExpr(self, wrapper: sp.UnevaluatedExpr) -> str:
        return f"({self._print(wrapper.args[0])})"

    def _print_Function(self, call: sp.Function) -> str:
        name, argument = call.func.__name__.lower(), self._format_argument(call.args[0])
        name = re.sub("^a(?=sin|cos|tan)", "arc", name)  # NumPy 1 has only the long names
        return f"(1/{self._format_call('tan', argument)})" if name == "cot" else self._format_call(name, argument)

    def _print_Heaviside(self, step: sp.Heaviside) -> str:
        return f"(0.5 + 0.5*{self._format_call('sign', self._format_argument(step.args[0]))})"

    def _print_LatticeOp(self, call: sp.Expr) -> str:
        name = "minimum" if isinstance(call, sp.Min) else "maximum"
        return reduce(lambda left, right: self._format_call(name, left, right), map(self._format_argument, call.args))


class _SymPyCodePrinter(_FullPrecisionPrinter):
    def _print_Rational(self, value: sp.Rational) -> str:
        return f"sympy.Rational({value.p}, {value.q})"

    def _print_Pi(self, _: sp.Expr) -> str:
        return "sympy.pi"

    def _print_Exp1(self, _: sp.Expr) -> str:
        return "sympy.E"

    def _print_Function(self, call: sp.Expr) -> str:
        return f"sympy.{call.func.__name__}({self.stringify(call.args, ', ')})"

    _print_Heaviside = _print_LatticeOp = _print_UnevaluatedExpr = _print_Function


def export_source(model: ExportedModel, to: str) -> str:
    """Return the text of a Python file. `to` is "python", "torch" or "sympy"."""
    printer = _SymPyCodePrinter() if to == "sympy" else _ArrayCodePrinter("torch" if to == "torch" else "np")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(code=printer.doprint, literal=lambda value: repr(np.asarray(value, object).tolist()))
    variable_names = [model.user_names[identifier] for identifier in model.variables]
    events = build_exported_events(model) if to == "python" and model.initial_values else None
    return environment.get_template(f"{to}.jinja").render(model=model, variable_names=variable_names, events=events)
