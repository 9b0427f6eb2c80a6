"""The differences between a simulation and the fitted run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import sympy as sp

from dynamics.results.system import Dose, Tabulated


@dataclass(frozen=True)
class Changes:
    """What differs from the fitted run, from the first time of a simulation on. False if nothing does."""

    states: Mapping[str, float] = field(default_factory=dict)
    formulas: Mapping[str, sp.Expr] = field(default_factory=dict)  # that replace parameters or inputs
    inputs: Mapping[str, Tabulated] = field(default_factory=dict)
    doses: tuple[Dose, ...] | None = None  # None keeps the run's doses

    def __bool__(self) -> bool:
        return bool(self.states or self.formulas or self.inputs) or self.doses is not None
