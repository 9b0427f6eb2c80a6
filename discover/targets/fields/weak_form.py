"""First proposals for equations in space, from the weak form.

Against a smooth test function that vanishes at its edges, a term's derivatives move onto that function by parts. So no
derivative of the data is taken, and the regression tolerates much noise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import sympy as sp

from discover.settings import MIN_EFFECTIVE_SAMPLE_SIZE
from discover.targets.fields.terms import MAX_FIELD_TERM_COUNT, Coefficients, FieldTerm, rank_subsets
from dynamics.expressions import compile_array_function
from dynamics.forms.scales import build_space_time_grid, estimate_time_and_length_scales
from dynamics.models.forms import count_spatial_derivatives
from dynamics.models.problem import Problem

WINDOWS = (
    (0.5, 1.0),
    (1.0, 2.0),
    (2.0, 4.0),
)  # half widths of the test functions, in the data's time and length scales
_TEST_FUNCTION = np.polynomial.Polynomial([1, 0, -1]) ** 6


class WeakForm:
    """The regression under one size of test function."""

    def __init__(self, problem: Problem, terms: Sequence[FieldTerm], window: tuple[float, float]):
        self.states, self.terms = problem.model.states, [term for term in terms if term.inner is not None]
        evaluate_inner = compile_array_function(list(map(sp.Symbol, self.states)), [term.inner for term in self.terms])
        half_duration, half_width = np.multiply(estimate_time_and_length_scales(problem), window)
        parts = [
            _integrate_terms(problem, run.rows, evaluate_inner, self.terms, half_width, half_duration)
            for run in problem.runs
        ]
        self.integrals = np.nan_to_num(np.hstack(parts).T)
        # Neighbouring test functions overlap.
        self.effective_sample_size = max(len(self.integrals) / 4, MIN_EFFECTIVE_SAMPLE_SIZE)

    def _select_terms(
        self, state: str, terms: Iterable[FieldTerm], max_size: int
    ) -> tuple[dict[FieldTerm, float], float]:
        """Return the best equation for `state`, with its sum of squares."""
        indices = [self.terms.index(term) for term in terms if term.state == state and term.inner is not None]
        columns, target = self.integrals[:, indices], self.integrals[:, len(self.terms) + self.states.index(state)]
        lengths = np.array([self.terms[index].length for index in indices]) + math.log(self.effective_sample_size) / 2
        best = rank_subsets(columns, target, lengths, self.effective_sample_size, max_size)[0][1] if indices else {}
        squares = float(np.sum((columns[:, [*best]] @ [*best.values()] - target) ** 2))
        return {self.terms[indices[column]]: weight for column, weight in best.items()}, squares

    def propose_systems(self) -> Iterator[dict[FieldTerm, float]]:
        """Yield the best system, then the best without the highest derivatives, then shorter ones."""
        for max_order, max_size in ((4, MAX_FIELD_TERM_COUNT), (2, MAX_FIELD_TERM_COUNT), (2, 3), (2, 2)):
            terms = [term for term in self.terms if count_spatial_derivatives(term.formula) <= max_order]
            equations = (self._select_terms(state, terms, max_size)[0] for state in self.states)
            yield {term: value for equation in equations for term, value in equation.items()}

    def propose_substitutes(self, system: Coefficients, terms: Sequence[FieldTerm]) -> Iterator[dict[FieldTerm, float]]:
        """Yield, for each term of `system`, one that does about as well without it, with up to two more terms."""
        for dropped in system:
            others = {term: value for term, value in system.items() if term.state != dropped.state}
            max_size = len(system) - len(others) + 2
            equation, squares = self._select_terms(dropped.state, (term for term in terms if term != dropped), max_size)
            if squares < 3 * self._select_terms(dropped.state, terms, max_size)[1]:
                yield others | equation


def _integrate_terms(
    problem: Problem,
    rows: slice,
    evaluate_inner: Callable[..., np.ndarray],
    terms: Sequence[FieldTerm],
    half_width: float,
    half_duration: float,
) -> np.ndarray:
    """Return each term and then each state's time derivative against each test function, by the trapezoid rule."""
    grids = [
        grid for series in problem.series if (grid := build_space_time_grid(problem, rows, series.values)) is not None
    ]
    times, given_positions = grids[0].index.to_numpy(), grids[0].columns.to_numpy()
    positions = np.linspace(given_positions[0], given_positions[-1], len(given_positions))
    fields = np.array(
        [
            _resample_rows(_resample_rows(grid.to_numpy(), grid.columns, positions).T, grid.index, times).T
            for grid in grids
        ]
    )
    # Six points in a half width resolve the test function's derivatives.
    half_width = min(max(half_width, 6 * (positions[1] - positions[0])), np.ptp(positions) / 3)
    half_duration, midpoints = np.clip(half_duration, np.diff(times).max(), np.ptp(times)), (times[1:] + times[:-1]) / 2
    centre_count = int(4 * np.ptp(positions) / half_width) - 7
    centres = np.linspace(positions[0] + half_width, positions[-1] - half_width, centre_count)
    offsets = ((positions[:, None] - centres) / half_width).clip(-1, 1)
    tests = [_TEST_FUNCTION.deriv(order)(offsets) / (-half_width) ** order for order in range(5)]
    centre_times = np.linspace(midpoints[0], midpoints[-1], int(2 * np.ptp(times) / half_duration) + 1)
    weights = (1 - ((midpoints - centre_times[:, None]) / half_duration) ** 2).clip(0) ** 2
    rates = [values @ tests[term.order] for values, term in zip(evaluate_inner(*fields), terms, strict=True)]
    changes = [np.diff(times)[:, None] * (rate[1:] + rate[:-1]) / 2 for rate in rates]
    return np.array([(weights @ change).ravel() for change in (*changes, *np.diff(fields @ tests[0], axis=1))])


def _resample_rows(values: np.ndarray, old: Any, new: np.ndarray) -> np.ndarray:
    return np.array([np.interp(new, old, row) for row in values])
