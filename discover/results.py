"""What discovery and distillation return. Formulas are in the user's units, written with safe identifiers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike

from dynamics.errors import InputError
from dynamics.results.record import ConservedTotal, FrontEntry, Mark, Reaction, RivalSystem, Status
from dynamics.results.system import System, SystemRun
from dynamics.simulation import simulate_system
from dynamics.statistics.estimates import Estimate

if TYPE_CHECKING:
    from discover.network import LearnedSystem
    from dynamics.table import Table


@dataclass(frozen=True)
class Law:
    """One formula and the evidence for it.

    `template` is `formula` with the names of `constants` in place of their values. `search` names the proposer,
    "builtin" or "pysr". `rivals` are other forms that the data do not rule out, best first. `relative_error` is
    against the network's derivatives, or for a distilled formula against the target. `reason` explains the mark.
    """

    formula: sp.Expr
    template: sp.Expr
    constants: dict[str, Estimate]
    mark: Mark
    reason: str
    rivals: tuple[sp.Expr, ...]
    search: str
    relative_error: float
    front: tuple[FrontEntry, ...]


@dataclass(frozen=True)
class NoiseLevel:
    """A measurement's variance is additive² + (proportional · state)²."""

    additive: float
    proportional: float


@dataclass(frozen=True)
class Discovery:
    """The equations found for a table. `names` has the user's columns, then any states that were added.

    Every dict is keyed by these, but `noise` and `network` know only the measured ones.
    `states` holds the denoised states at the table's rows, shaped (rows, names); the first row of a run is its
    fitted start. `next_start` is the start of a new run that best separates the answer from its rivals.
    `system` has the joint uncertainty of the constants and each run's ends. `symbols` lists the inputs after the
    states, and with inputs there is no `network`. A search for a mechanism gives `reactions`, and no `network` either.
    """

    status: Status
    table: Table
    names: tuple[str, ...]
    symbols: dict[str, sp.Symbol]
    laws: dict[str, Law]
    rivals: tuple[RivalSystem, ...]
    conserved: tuple[ConservedTotal, ...]
    next_start: dict[str, float] | None
    noise: dict[str, NoiseLevel]
    states: np.ndarray
    system: System
    network: LearnedSystem | None
    notes: tuple[str, ...]
    reactions: tuple[Reaction, ...] = ()

    @property
    def equations(self) -> dict[str, sp.Expr]:
        """The first derivative of each state."""
        return {name: law.formula for name, law in self.laws.items()}

    def simulate(self, start: ArrayLike, times: ArrayLike, *, run: int = 0) -> np.ndarray:
        """States at `times`, shaped (times, names), under a run's inputs. Raises `SimulationError` on a blow-up."""
        if np.shape(start) != (len(self.names),):
            raise InputError(f"Give one starting value for each of: {', '.join(self.names)}.")
        fitted, times = self.system.courses[run], np.asarray(times, float)
        values = np.r_[self.system.split_values(fitted.values)[0], start, np.abs(self.states).max(axis=0)]
        return simulate_system(self.system, SystemRun.from_exact_values(times, values, fitted.inputs), times).values


@dataclass(frozen=True)
class Distillation:
    """A formula for one column in terms of others. `inputs` is (rows, symbols); `fitted` is the formula there."""

    status: Status
    target: str
    symbols: dict[str, sp.Symbol]
    law: Law
    inputs: np.ndarray
    values: np.ndarray
    fitted: np.ndarray
    notes: tuple[str, ...]

    @property
    def formula(self) -> sp.Expr:
        return self.law.formula
