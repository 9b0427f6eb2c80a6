"""Linear multistep weights from real time stamps.

Each step of the grid gives one equation, sum(alpha * x) = sum(beta * f(x)), over M + 1
neighbouring nodes of one run. The weights differentiate or integrate the polynomial
through those nodes, so they equal the textbook tables when the steps are even.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dynamics.runtime.settings import check_choice, check_integer

SCHEMES = ("adams-moulton", "adams-bashforth", "bdf")
MOST_STEPS = 5  # higher orders only amplify noise, and BDF is unstable from 7


@dataclass(frozen=True)
class Stencils:
    """One row for each step of the grid; the arrays are (steps, M + 1), oldest node first."""

    nodes: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    ends: np.ndarray  # (steps,) the node at which each step arrives

    def matrix(self, weights: np.ndarray) -> sparse.csr_array:
        """The operator that applies `alpha` or `beta` to values at the nodes."""
        starts = np.arange(0, weights.size + 1, weights.shape[1])
        return sparse.csr_array((weights.ravel(), self.nodes.ravel(), starts))


@dataclass(frozen=True)
class Scheme:
    family: str = "adams-moulton"
    steps: int = 1

    def __post_init__(self) -> None:
        check_choice("scheme", self.family, SCHEMES)
        check_integer("steps", self.steps, 1, MOST_STEPS)

    @property
    def order(self) -> int:
        return self.steps + (self.family == "adams-moulton")

    @property
    def warning(self) -> str | None:
        # Keller and Du, "Discovery of dynamics using linear multistep methods", arXiv:1912.12728.
        if self.family != "adams-moulton" or self.steps == 1:
            return None
        return (
            f"Adams-Moulton with {self.steps} steps does not converge for discovery: a smaller "
            "time step need not give a better right-hand side. Use steps=1, adams-bashforth or bdf."
        )

    def stencils(self, times: np.ndarray, runs: np.ndarray) -> Stencils:
        """Weights for a grid sorted by run and time, in which each run has M + 1 nodes or more.

        A run's first M - 1 steps lack a past. They integrate the polynomial through its first
        M + 1 nodes, which keeps the order and ties the first sample to the rest.
        """
        ends = np.flatnonzero(runs[1:] == runs[:-1]) + 1
        oldest = np.maximum(ends - self.steps, np.searchsorted(runs, runs[ends]))
        nodes = oldest[:, None] + np.arange(self.steps + 1)
        widths = (times[ends] - times[ends - 1])[:, None]
        offsets = (times[nodes] - times[ends, None]) / widths  # the step is [-1, 0]
        powers = np.arange(self.steps + 1)
        integrals = (-1.0) ** powers / (powers + 1)

        alpha = (nodes == ends[:, None]).astype(float) - (nodes == ends[:, None] - 1)
        beta = _weights_exact_for(integrals, offsets)
        has_past = nodes[:, -1] == ends
        if self.family == "adams-bashforth":
            beta[has_past, :-1] = _weights_exact_for(integrals[:-1], offsets[has_past, :-1])
            beta[has_past, -1] = 0.0
        elif self.family == "bdf":
            alpha[has_past] = _weights_exact_for((powers == 1).astype(float), offsets[has_past])
            beta[has_past] = powers == self.steps
        return Stencils(nodes, alpha, beta * widths, ends)


def _weights_exact_for(moments: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each row of offsets s, the weights w with sum(w * s**p) = moments[p]."""
    vandermonde = offsets[:, None, :] ** np.arange(len(moments))[:, None]
    return np.linalg.solve(vandermonde, moments)
