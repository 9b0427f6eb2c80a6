"""The right-hand side f of x' = f(x, t, u), for a solver that needs only its values and derivatives at given points.

SymPy formulas and discovery's tables of terms both implement it, so such a solver compiles nothing for a candidate.
`points` are shaped (variables, points). Their rows are the states, then time, then the inputs.
"""

from __future__ import annotations

from typing import Protocol, TypeVar

import numpy as np

RightHandSideT = TypeVar("RightHandSideT", bound="RightHandSide")

ParameterJacobian = list[tuple[np.ndarray, np.ndarray]]
"""For each equation, the indices of the parameters in it and its derivatives by them, shaped (indices, points)."""


class Linearization(Protocol):
    """A right-hand side to first order, about some points and its parameter values."""

    values: np.ndarray  # (equations, points)
    state_jacobian: np.ndarray  # (equations, states, points)

    def compute_parameter_jacobian(self) -> ParameterJacobian:
        """Return the derivatives by the parameters' coordinates. Those by a fixed parameter are zero."""


class RightHandSide(Protocol):
    """Equations with values for their parameters. It is immutable, and chooses the coordinates in which those move."""

    @property
    def parameter_count(self) -> int: ...

    @property
    def is_fixed(self) -> np.ndarray:
        """Whether each parameter is held at its value."""

    @property
    def linear_parameter_count(self) -> int:
        """How many of the first parameters enter f linearly, so that a step in them may have any length."""

    def compute_overshoot_ratio(self, step: np.ndarray) -> float:
        """Return the length of a `step` in the other parameters, over that within which their linearisation holds."""

    def linearize(self, points: np.ndarray) -> Linearization: ...

    def apply_step(self: RightHandSideT, step: np.ndarray, points: np.ndarray, values: np.ndarray) -> RightHandSideT:
        """Return the equations with `step` added to their parameters' coordinates.

        `values` (equations, points) are what the linearisation predicts at `points` after that step. An implementation
        may adjust its linear parameters to match them.
        """
