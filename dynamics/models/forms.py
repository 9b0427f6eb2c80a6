"""The classes of equation beyond ODEs: delay, fractional, stochastic and spatial.

These records are part of the saved format. Every name in them is a safe identifier.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import sympy as sp
from sympy import Expr

DELAY, DX = sp.Function("delay"), sp.Function("dx")
MIN_PROFILE_POINT_COUNT = 5  # positions at one time


@dataclass(frozen=True)
class Edge:
    """A state's boundary condition at one end of the domain."""

    kind: Literal["value", "slope"]
    formula: Expr


@dataclass(frozen=True)
class Space:
    name: str
    column: str
    low: float | None = None  # an end that the model leaves out comes from the table
    high: float | None = None
    is_periodic: bool = False
    edges: dict[str, tuple[Edge, Edge]] = field(default_factory=dict)
    cells: int = 32  # before any halving

    @property
    def ends(self) -> tuple[float, float]:
        return self.low or 0.0, self.high or 0.0


@dataclass(frozen=True)
class EquationClass:
    """Delays and spatial derivatives are in the right-hand sides themselves. A fit sets the last four fields."""

    history: dict[str, Expr] = field(default_factory=dict)
    orders: dict[str, Expr] = field(default_factory=dict)
    forcing: dict[str, Expr] = field(default_factory=dict)
    space: Space | None = None
    step: float = 1.0  # the longest time step, before any halving
    halvings: int = 0
    pull: float = 0.0  # the rate of nudging the states toward the measurements
    start_constants: tuple[str, ...] = ()  # those that only parametrise a fitted initial profile

    @property
    def name(self) -> str:
        named = {"[space]": self.space, "[process_noise]": self.forcing, "[order]": self.orders}
        return next((name for name, entries in named.items() if entries), "delay(...)")

    @property
    def formulas(self) -> list[Expr]:
        edges = [edge.formula for pair in self.space.edges.values() for edge in pair] if self.space else []
        return [*self.history.values(), *self.orders.values(), *self.forcing.values(), *edges]

    def map_formulas(self, change: Callable[[Expr], Expr]) -> EquationClass:
        """Return a copy with `change` applied to every formula."""
        history, orders, forcing = (
            {name: change(formula) for name, formula in part.items()}
            for part in (self.history, self.orders, self.forcing)
        )
        space = self.space
        if space:
            edges = {
                name: (Edge(left.kind, change(left.formula)), Edge(right.kind, change(right.formula)))
                for name, (left, right) in space.edges.items()
            }
            space = replace(space, edges=edges)
        return replace(self, history=history, orders=orders, forcing=forcing, space=space)


def count_spatial_derivatives(formula: Expr) -> int:
    """Return the order of the highest spatial derivative in `formula`."""
    return max(map(count_spatial_derivatives, formula.args), default=0) + isinstance(formula, DX)
