"""The right-hand side of a single trajectory as machine code, which LSODA calls through ctypes.

NumPy takes about as long for one member as for a hundred. LLVM compiles a model in about the time that SymPy takes to
generate its NumPy function, and needs no Numba kernel.
"""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from dynamics.shooting.machine_code import compile_program
from dynamics.simulation.evaluator import SystemEvaluator

_FUNCTION_TYPE = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # keeps the GIL, which saves time


class NativeRightHandSide:
    """Evaluates the resolved `formulas` for an `evaluator` whose only member is the estimate."""

    def __init__(self, evaluator: SystemEvaluator, formulas: tuple[sp.Expr, ...]):
        system = evaluator.system
        self._program = compile_program(formulas, evaluator.symbols, range(0))  # owns the machine code
        self._slots, self._results = np.zeros(self._program.slots), np.zeros(len(formulas))
        self._function = _FUNCTION_TYPE(self._program.run)
        self._pointers = ctypes.c_void_p(self._slots.ctypes.data), ctypes.c_void_p(self._results.ctypes.data)

        first_constant_slot = 1 + len(formulas)
        first_curve_slot = first_constant_slot + len(system.constants)
        self._slots[first_constant_slot:first_curve_slot] = evaluator.ensemble.constants[:, 0]
        splines = enumerate(evaluator.ensemble.splines, first_curve_slot)
        self._curves = [(slot, *_list_polynomials(spline)) for slot, spline in splines]
        self._inputs = list(enumerate(evaluator.inputs.values(), first_curve_slot + len(system.curves)))

    def bind_segment(self, left: float, right: float) -> Callable[[float, np.ndarray], np.ndarray]:
        """Return the function of (t, states) between two consecutive breakpoints. It reuses its result array."""
        slots: Any = self._slots.data  # a memoryview sets one item faster than an array does
        state_slots = self._slots[1 : 1 + len(self._results)]
        function, (slot_pointer, result_pointer) = self._function, self._pointers
        curves, results, lines = self._curves, self._results, []
        for slot, signal in self._inputs:
            if signal.held:
                self._slots[slot] = signal.at((left + right) / 2)
            else:
                first, last = signal.at(np.array([left, right])).tolist()
                lines.append((slot, first, (last - first) / (right - left)))

        def evaluate(t: float, states: np.ndarray) -> np.ndarray:
            slots[0] = t
            state_slots[:] = states
            for slot, knots, polynomials in curves:
                origin, cubic, quadratic, linear, constant = polynomials[bisect_right(knots, t)]
                offset = t - origin
                slots[slot] = ((cubic * offset + quadratic) * offset + linear) * offset + constant
            for slot, value, rate in lines:
                slots[slot] = value + rate * (t - left)
            function(slot_pointer, result_pointer)
            return results

        return evaluate


@lru_cache(maxsize=16)  # all runs share the curves
def _list_polynomials(spline: Any) -> tuple[list[float], list[list[float]]]:
    """Return the knots and the polynomials of a cubic `spline` as Python floats, which are fastest one at a time.

    A polynomial is its origin and four coefficients, highest power first. The first and the last hold the end values.
    """
    before, after = ([0.0, 0.0, 0.0, 0.0, value] for value in spline(spline.x[[0, -1]]).tolist())
    return spline.x.tolist(), [before, *np.c_[spline.x[:-1], spline.c.T].tolist(), after]
