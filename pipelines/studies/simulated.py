"""A system whose parameters are known: the source of a study's data, and the truth with which fits are compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp

from dynamics.expressions import TIME, compile_array_function, compile_formulas, parse_formula
from dynamics.models.file import load_model
from dynamics.simulation import integrate


@dataclass(frozen=True, eq=False)
class Simulated:
    equations: Mapping[str, str]
    parameters: Mapping[str, float | str]  # numbers, or formulas in t
    start: Mapping[str, float]  # the initial state
    times: np.ndarray

    @property
    def truth(self) -> dict[str, Any]:
        """The model with every parameter at its true value."""
        return {"equations": dict(self.equations), "parameters": dict(self.parameters)}

    def build_model(
        self, *, varying: bool = True, known_initial_state: bool = True, forms: Mapping[str, str] | None = None
    ) -> dict[str, Any]:
        """Return the model to fit, in which every parameter is unknown. `forms` gives formulas for some of them."""
        unknowns: dict[str, dict[str, Any]] = {name: {"varying": varying} for name in self.parameters}
        for name, form in (forms or {}).items():
            unknowns[name]["form"] = form
        return {**self.truth, "parameters": unknowns, "initial": dict(self.start) if known_initial_state else {}}

    def simulate(self, times: np.ndarray | None = None) -> pd.DataFrame:
        """Return a table with a column for t and for each state. `times[0]` is the time of the initial state."""
        times = self.times if times is None else times
        model = load_model(self.truth)
        right_hand_side = compile_formulas([TIME, *map(sp.Symbol, model.states)], model.slopes)
        states = integrate(
            lambda t, state: right_hand_side(t, *state), list(self.start.values()), times, tolerance=1e-13
        )
        return pd.DataFrame({"t": times, **dict(zip(self.equations, states.T, strict=True))})

    def evaluate_derivatives(self, table: pd.DataFrame) -> np.ndarray:
        """Return the true time derivatives at the rows of `table`, shaped (rows, states)."""
        model = load_model(self.truth)
        evaluate = compile_array_function([TIME, *map(sp.Symbol, model.states)], model.slopes)
        return evaluate(table["t"], *(table[name] for name in self.equations)).T

    def parse_parameter(self, parameter: str) -> sp.Expr:
        return parse_formula(str(self.parameters[parameter]), ["t"])


def evaluate_formula(formula: sp.Expr, times: np.ndarray) -> np.ndarray:
    return np.asarray(compile_array_function([TIME], [formula])(times)[0])
