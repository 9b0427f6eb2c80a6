"""Formulas and their derivatives as machine code, through the LLVM that Numba brings.

Numba takes seconds to compile a model's worth of arithmetic, and SymPy as long to differentiate it. Here the chain rule
is applied to a graph of operations, which LLVM compiles in a fraction of a second. Only numbers reach the code.
"""

from __future__ import annotations

import struct
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import sympy as sp

from dynamics.basis_functions import OpaqueFunction

Node = int | float  # the index of an operation, or a number
Dual = tuple[Node, dict[int, Node]]  # a value, and its derivatives by slot

_LIBRARY = ("exp", "log", "sqrt", "fabs", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
_SWITCHES = sp.sign, sp.Heaviside, sp.tanh  # the last stands for a step that the unknowns can move
_X = sp.Dummy()


class Program(NamedTuple):
    """Addresses of two functions of (slots, results). `run` gives the outputs, then the derivatives that are not 0.

    `prepare` must come first whenever a slot that is not moving has changed. It stores its results in the later slots.
    The addresses are valid as long as `rows` is referenced.
    """

    prepare: int
    run: int
    slots: int  # how many it needs
    output_count: int
    rows: np.ndarray  # of each derivative: its formula, ascending
    columns: np.ndarray  # and its slot


@lru_cache(maxsize=64)
def compile_program(
    formulas: tuple[sp.Expr, ...], slots: tuple[sp.Symbol, ...], varied: range, moving: frozenset[int] | None = None
) -> Program:
    """Compile `formulas` of `slots`, with their derivatives by the slots that are `varied`.

    `moving` names the slots that may change between calls of `run` without a call of `prepare`; by default all.
    """
    graph = _Graph(moving)
    known: dict[sp.Expr, Dual] = {
        symbol: (graph.add_node("load", str(slot)), {slot: 1.0} if slot in varied else {})
        for slot, symbol in enumerate(slots)
    }
    duals = [graph.build_dual(sp.S(formula), known) for formula in formulas]
    entries = [(row, slot, node) for row, (_, derivatives) in enumerate(duals) for slot, node in derivatives.items()]
    text, slot_count = graph.emit_module([*(value for value, _ in duals), *(node for *_, node in entries)], len(slots))
    engine = _build_engine(text, moving is not None)
    rows, columns = (np.array([entry[part] for entry in entries], np.int64) for part in (0, 1))
    prepare, run = map(engine.get_function_address, ("prepare", "run"))
    # The code lives as long as its engine, and Numba accepts only numbers and arrays in a Program.
    weakref.finalize(rows, _release_engine, engine)
    return Program(prepare, run, slot_count, len(formulas), rows, columns)


def _release_engine(engine: Any) -> None:
    """Do nothing: the finalizer's reference to `engine` is dropped after this call."""


@lru_cache(maxsize=64)
def _build_engine(text: str, is_optimized: bool) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=2 if is_optimized else 0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text, llvm.create_context()), machine)
    engine.finalize_object()
    return engine


@cache
def _get_definition(function: type[OpaqueFunction]) -> sp.Expr:
    return function.define(_X)


class _Graph:
    def __init__(self, moving: frozenset[int] | None):
        self.moving = moving
        self.indices: dict[str, int] = {}
        self.operations: list[tuple[str, str, tuple[Node, ...]]] = []
        self.is_moving: list[bool] = []

    def add_node(self, kind: str, detail: str, *operands: Node) -> int:
        if (key := repr((kind, detail, operands))) not in self.indices:  # as text, since 1 == 1.0
            self.indices[key] = len(self.operations)
            self.operations.append((kind, detail, operands))
            is_moving_slot = kind == "load" and int(detail) in (self.moving or ())
            has_moving_operand = any(self.is_moving[operand] for operand in operands if isinstance(operand, int))
            self.is_moving.append(self.moving is None or is_moving_slot or has_moving_operand)
        return self.indices[key]

    def add_sum(self, a: Node, b: Node) -> Node:
        return b if repr(a) == "0.0" else a if repr(b) == "0.0" else self.add_node("arithmetic", "fadd", a, b)

    def add_product(self, a: Node, b: Node) -> Node:
        return b if repr(a) == "1.0" else a if repr(b) == "1.0" else self.add_node("arithmetic", "fmul", a, b)

    def raise_to_power(self, base: Node, exponent: Node) -> Node:
        if isinstance(exponent, float) and exponent < 0:
            return self.add_node("arithmetic", "fdiv", 1.0, self.raise_to_power(base, -exponent))
        if isinstance(exponent, float) and exponent in range(9):
            return reduce(self.add_product, [base] * int(exponent), 1.0)
        value = (
            self.add_node("call", "sqrt", base)
            if repr(exponent) == "0.5"
            else self.add_node("call", "pow", base, exponent)
        )
        if self.moving is None or not (isinstance(base, int) and self.is_moving[base]):
            return value
        # A state that decays to zero may pass it by a rounding error, where its root is taken as zero.
        return self.add_node(
            "choose", "olt", base, 0.0, self.add_node("choose", "uno", value, value, 0.0, value), value
        )

    def apply_chain_rule(self, value: Node, *parts: tuple[Node, Mapping[int, Node]]) -> Dual:
        """`parts` pair the derivative by an operand with that operand's own derivatives."""
        derivatives: dict[int, Node] = {}
        for outer, inner in parts:
            for slot, derivative in inner.items():
                derivatives[slot] = self.add_sum(derivatives.get(slot, 0.0), self.add_product(outer, derivative))
        return value, derivatives

    def build_dual(self, formula: sp.Expr, known: dict[sp.Expr, Dual]) -> Dual:
        if formula not in known:
            is_leaf = formula.is_Number or formula.is_NumberSymbol
            parts = [self.build_dual(argument, known) for argument in formula.args]
            known[formula] = (float(formula), {}) if is_leaf else self._apply_function(formula.func, parts)
            if formula.is_Mul:
                for switch in (factor for factor in formula.args if factor.has(*_SWITCHES)):
                    known[formula] = self._mask_product(known[formula], known[switch][0])
        return known[formula]

    def _mask_product(self, product: Dual, switch: Node) -> Dual:
        """Return `product`, which is zero where its factor `switch` is, even if another factor is undefined."""

        def mask(node: Node) -> Node:
            return self.add_node(
                "choose", "uno", node, node, self.add_node("choose", "oeq", switch, 0.0, 0.0, node), node
            )

        return mask(product[0]), {slot: mask(derivative) for slot, derivative in product[1].items()}

    def _apply_function(self, function: Any, parts: list[Dual]) -> Dual:
        if function in (sp.Add, sp.Mul, sp.Min, sp.Max, sp.Pow, sp.UnevaluatedExpr):
            parts = sorted(parts, key=self._is_moving) if function is not sp.Pow else parts  # so more can be prepared
            return reduce(lambda a, b: self._combine_operands(function, a, b), parts)
        if issubclass(function, OpaqueFunction):
            return self.build_dual(_get_definition(function), {_X: parts[0]})
        x, derivatives = parts[0]
        sign = self.add_node(
            "choose", "ogt", x, 0.0, 1.0, self.add_node("choose", "olt", x, 0.0, -1.0, self.add_product(0.0, x))
        )
        if function in (sp.sign, sp.Heaviside):
            return (sign if function is sp.sign else self.add_product(0.5, self.add_sum(sign, 1.0))), {}
        if function is sp.Abs:
            return self.apply_chain_rule(self.add_node("call", "fabs", x), (sign, derivatives))
        if function is sp.cot:
            return self.build_dual(sp.cos(_X) / sp.sin(_X), {_X: parts[0]})
        value = self.add_node("call", _LIBRARY[_LIBRARY.index(function.__name__)], x)
        outer = self.build_dual(function(_X).diff(_X), {_X: (x, {})})[0] if derivatives else 0.0
        return self.apply_chain_rule(value, (outer, derivatives))

    def _is_moving(self, part: Dual) -> bool:
        return isinstance(part[0], int) and self.is_moving[part[0]]

    def _combine_operands(self, function: Any, first: Dual, second: Dual) -> Dual:
        (a, by_a), (b, by_b) = first, second
        if function is sp.Add:
            return self.apply_chain_rule(self.add_sum(a, b), (1.0, by_a), (1.0, by_b))
        if function is sp.Mul:
            return self.apply_chain_rule(self.add_product(a, b), (b, by_a), (a, by_b))
        if function is sp.Pow:
            value, lower = self.raise_to_power(a, b), b - 1 if isinstance(b, float) else self.add_sum(b, -1.0)
            logarithm = self.add_node("choose", "ogt", a, 0.0, self.add_node("call", "log", a), 0.0)
            return self.apply_chain_rule(
                value,
                (self.add_product(b, self.raise_to_power(a, lower)), by_a),
                (self.add_product(value, logarithm), by_b),
            )
        test = "olt" if function is sp.Min else "ogt"
        value, is_a, is_b = (self.add_node("choose", test, a, b, *pair) for pair in ((a, b), (1.0, 0.0), (0.0, 1.0)))
        return self.apply_chain_rule(value, (is_a, by_a), (is_b, by_b))

    def emit_module(self, results: Sequence[Node], first_free: int) -> tuple[str, int]:
        """Return the LLVM IR of both functions, and the number of slots that they need."""
        needed = {index for index in results if isinstance(index, int)}
        stored = {index for index in needed if not self.is_moving[index]}
        for position in reversed(range(len(self.operations))):
            if position not in needed:
                continue
            for operand in self.operations[position][2]:
                if isinstance(operand, int):
                    needed.add(operand)
                    if self.is_moving[position] and not self.is_moving[operand]:
                        stored.add(operand)
        slots = dict(enumerate(sorted(stored), first_free))
        prepare = [self._emit_operation(index) for index in sorted(needed) if not self.is_moving[index]]
        prepare += [_emit_store("slots", slot, node) for slot, node in slots.items()]
        run = [_emit_load(node, slot) for slot, node in slots.items()]
        run += [self._emit_operation(index) for index in sorted(needed) if self.is_moving[index]]
        run += [_emit_store("results", slot, node) for slot, node in enumerate(results)]
        lines = ["declare double @pow(double, double)", *(f"declare double @{name}(double)" for name in _LIBRARY)]
        for name, body in (("prepare", prepare), ("run", run)):
            lines += [f"define void @{name}(double* noalias %slots, double* noalias %results) {{", *body, "ret void }"]
        return "\n".join(lines), first_free + len(slots)

    def _emit_operation(self, position: int) -> str:
        kind, detail, operands = self.operations[position]
        names = list(map(_format_node, operands))
        if kind == "load":
            return _emit_load(position, int(detail))
        if kind == "arithmetic":
            return f"%v{position} = {detail} double {names[0]}, {names[1]}"
        if kind == "call":
            return f"%v{position} = call double @{detail}({', '.join(f'double {name}' for name in names)})"
        test = f"%c{position} = fcmp {detail} double {names[0]}, {names[1]}"
        return f"{test}\n%v{position} = select i1 %c{position}, double {names[2]}, double {names[3]}"


def _format_node(node: Node) -> str:
    return f"%v{node}" if isinstance(node, int) else f"0x{struct.pack('>d', node).hex()}"


def _emit_load(position: int, slot: int) -> str:
    address = f"%a{position} = getelementptr double, double* %slots, i64 {slot}"
    return f"{address}\n%v{position} = load double, double* %a{position}"


def _emit_store(array: str, slot: int, node: Node) -> str:
    address = f"%{array}{slot} = getelementptr double, double* %{array}, i64 {slot}"
    return f"{address}\nstore double {_format_node(node)}, double* %{array}{slot}"
