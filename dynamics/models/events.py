"""The event functions of a model: the arguments at which its formulas switch or peak.

A pulse can lie between two evaluations of a right-hand side and leave no trace in either. Its event function, such as
t - 50 for step(t - 50), varies slowly and shows it from a distance. Every integrator samples these functions.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import FitError
from dynamics.expressions import STEP_FUNCTIONS, TIME, compile_array_function, is_piecewise_constant, remove_guards
from dynamics.models.event_location import ALGEBRAIC, EXPONENTIAL, PHASE, SWITCH, find_breakpoints

_SWITCHES = (*STEP_FUNCTIONS, sp.Abs, sp.Min, sp.Max)
_PERIODIC = (sp.sin, sp.cos, sp.tan, sp.cot)
_MAX_BROAD_EXPONENT = 8  # a higher power makes a narrow peak or threshold
_INITIAL_INTERVAL_COUNT = 64


@dataclass(frozen=True)
class Events:
    """Event functions, each with one of the kinds in `event_location`. False if there is nothing to locate."""

    formulas: tuple[sp.Expr, ...] = ()
    kinds: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return any(kind != PHASE for kind in self.kinds)

    def iter_pairs(self) -> Iterator[tuple[sp.Expr, int]]:
        return zip(self.formulas, self.kinds, strict=True)

    def select(self, predicate: Callable[[sp.Expr, int], bool]) -> Events:
        pairs = [pair for pair in self.iter_pairs() if predicate(*pair)]
        return Events(tuple(formula for formula, _ in pairs), tuple(kind for _, kind in pairs))

    def select_within(self, symbols: Collection[sp.Symbol]) -> Events:
        """Return the events that depend on `symbols` only."""
        return self.select(lambda formula, _: formula.free_symbols <= set(symbols))

    def split_by_states(self, states: Collection[sp.Symbol]) -> tuple[Events, Events]:
        """Return the events that can be located before integrating, and those to monitor along the trajectory."""
        timed = self.select(lambda formula, _: not formula.has(*states))
        return timed, self.select(lambda formula, kind: kind == PHASE or formula.has(*states))

    def locate(self, evaluate: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, **options: Any) -> np.ndarray:
        """Return the breakpoints over `grid`. `evaluate(times)` is shaped (events, times), perhaps by copies."""
        if not self or len(grid) < 2:
            return np.empty(0)

        def evaluate_rows(times: np.ndarray) -> np.ndarray:
            return np.moveaxis(evaluate(times), 1, -1).reshape(-1, len(times))

        kinds = np.repeat(self.kinds, len(evaluate_rows(grid[:1])) // len(self.kinds))
        try:
            return find_breakpoints(evaluate_rows, kinds, grid, **options)
        except OverflowError as error:
            raise FitError(f"{error} Check their period, or take a shorter span.") from None


def locate_at_values(events: Events, values: Mapping[sp.Symbol, float], grid: np.ndarray, **options: Any) -> np.ndarray:
    """Return the breakpoints of those `events` that depend only on the time and on the constants in `values`."""
    events = events.select_within([TIME, *values])
    if not events:
        return np.empty(0)
    evaluate = compile_array_function([TIME, *values], events.formulas)
    return events.locate(lambda times: evaluate(times, *values.values()), grid, **options)


def build_search_grid(start: float, end: float, *breakpoints: np.ndarray) -> np.ndarray:
    """Return a grid for `Events.locate`, where an integrator has none of its own."""
    grid = np.concatenate([np.linspace(start, end, _INITIAL_INTERVAL_COUNT + 1), *breakpoints])
    return np.unique(grid.clip(start, end))


def find_events(formulas: Iterable[sp.Expr], variables: Iterable[sp.Symbol] = ()) -> Events:
    """Return the event functions of `formulas` that change with the time or with `variables`."""
    moving, events = frozenset([TIME, *variables]), set()
    for formula in formulas:
        for function, kind in _walk(remove_guards(sp.S(formula)), moving, is_nested=False):
            if function.free_symbols & moving and not is_piecewise_constant(function):
                events.add((-function if function.could_extract_minus_sign() else function, kind))
    pairs = sorted(events, key=lambda pair: (pair[1], sp.default_sort_key(pair[0])))
    return Events(tuple(function for function, _ in pairs), tuple(kind for _, kind in pairs))


def _walk(formula: sp.Expr, moving: frozenset[sp.Symbol], is_nested: bool) -> Iterator[tuple[sp.Expr, int]]:
    """A plain exp or sin of a state counts only if it `is_nested` in an event, a denominator or a switched term."""
    if not formula.args or not formula.free_symbols & moving:
        return
    events = list(_list_direct_events(formula, moving, is_nested))
    yield from events
    is_denominator = formula.is_Pow and formula.exp.is_negative
    is_switched = formula.is_Mul and formula.has(*_SWITCHES)
    for argument in formula.args:
        yield from _walk(argument, moving, bool(is_nested or events or is_denominator or is_switched))


def _list_direct_events(
    formula: sp.Expr, moving: frozenset[sp.Symbol], is_nested: bool
) -> Iterator[tuple[sp.Expr, int]]:
    argument = formula.args[0]
    if isinstance(formula, sp.Min | sp.Max):
        for first, second in combinations(formula.args, 2):
            yield first - second, SWITCH
    elif isinstance(formula, _SWITCHES):
        yield argument, SWITCH
    elif isinstance(formula, _PERIODIC):
        if is_nested or argument.has(TIME):
            yield argument, PHASE
    elif isinstance(formula, sp.tanh | sp.cosh | sp.sinh):
        yield argument, EXPONENTIAL
        # A ramp divides its argument by a size that varies, which can hide the approach to the root.
        for factor in argument.args if argument.is_Mul else ():
            if factor.is_Add:
                yield factor, SWITCH
    elif isinstance(formula, sp.atan):
        yield argument, ALGEBRAIC
    elif isinstance(formula, sp.exp):
        if is_nested or _can_peak(argument, moving):
            yield argument, EXPONENTIAL
    elif formula.is_Pow:
        yield from _list_power_events(formula.base, formula.exp, moving, is_nested)


def _list_power_events(
    base: sp.Expr, exponent: sp.Expr, moving: frozenset[sp.Symbol], is_nested: bool
) -> Iterator[tuple[sp.Expr, int]]:
    if exponent.free_symbols & moving:
        if is_nested or _can_peak(exponent, moving):
            yield exponent * sp.log(base), EXPONENTIAL
        return
    if not exponent.is_number or abs(exponent) > _MAX_BROAD_EXPONENT:
        for wave in base.atoms(sp.sin, sp.cos):  # near its peaks, sin(x)^n is exp(-n cos(x)^2 / 2)
            yield exponent * (1 - wave**2) / 2, EXPONENTIAL
    if base.is_Add and not exponent.is_positive and not base.has(sp.exp, sp.cosh):
        constant, varying = base.as_independent(*moving, as_Add=True)
        if constant != 0 and _can_peak(varying, moving):
            yield varying / constant, ALGEBRAIC


def _can_peak(formula: sp.Expr, moving: frozenset[sp.Symbol]) -> bool:
    """Whether `formula` depends on the time, or has a turning point or a steep threshold in a state."""
    if formula.has(TIME):
        return True
    for part in sp.preorder_traversal(formula):
        if not part.free_symbols & moving:
            continue
        if isinstance(part, (*_SWITCHES, *_PERIODIC)):
            return True
        if part.is_Pow and part.exp.is_number and part.exp > (_MAX_BROAD_EXPONENT if part.base.is_Symbol else 1):
            return True
        if part.is_Add and any(part.has(symbol**2) and part.coeff(symbol) != 0 for symbol in moving):
            return True
    return False
