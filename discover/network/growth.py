"""Choose and tune each equation's hidden units, with the states held still.

The change of a state between two measurements is regressed on the integrals of the units. Neighbouring changes share a
measurement, so their errors have a tridiagonal covariance; whitening by it lets slow trends show through the noise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky_banded
from scipy.linalg.lapack import dtbtrs

from discover.network.candidates import candidates, description_lengths
from discover.network.gated import SATURATED, Units
from discover.network.grid import TimeGrid
from discover.network.joint_fit import Iterate
from discover.network.stepwise import RIDGE, stepwise
from dynamics.optimize.gauss_newton import solve_least_squares

_MOST_UNITS = 20  # in one equation: several for each term of a rate law, and more go wild off the data
_MOST_AT_START = 60  # products from which the search works backwards, at a cost that grows with their fourth power
_WEIGHT_PRIOR = 10.0  # a unit's typical contribution may be this many times a typical slope
_HIDDEN_PRIOR = 1.0  # how far a hidden weight may move in one round: the width of a tanh's bend
_TUNING_STEPS = 6  # need not converge, as the next round goes on from there
_FEWEST_ROWS = 80  # that a residual is worth: with fewer, even needed units could not pay their tolls


def grown(iterate: Iterate, random: np.random.Generator, hurry: Callable[[], bool]) -> Iterate:
    """Choose every equation's units afresh, among the present ones and new candidates."""
    grid, states, network = iterate.grid, iterate.states, iterate.network
    pool = candidates(states[:: len(states) // 1000 + 1], network.units, random)
    hidden = _activations(pool, iterate)
    widths = grid.widths[:, None]
    secants = (np.roll(states, -1, axis=0) - states) / np.where(widths > 0, widths, np.inf)
    speeds = np.sum(secants**2 * widths, axis=0) / widths.sum() + 1e-12
    reaches = _WEIGHT_PRIOR**2 / (np.mean(hidden**2, axis=0) + 1e-6)
    noise, drift = iterate.variances.at(iterate.variance_shapes(secants))
    tolls = description_lengths(pool)
    products = np.flatnonzero(~pool.curved & (np.arange(len(pool)) >= len(iterate.priors)))
    degrees = np.count_nonzero(pool.gates[products], axis=1)
    products = products[np.bincount(degrees).cumsum()[degrees] <= _MOST_AT_START]

    layers, outputs, priors = [], [], []
    for state, selector in enumerate(np.eye(states.shape[1])):
        present = np.flatnonzero(iterate.priors[:, state])
        starts = [present[:0], present, products, np.append(products, present[pool.curved[present]])]
        starts = [present] if hurry() else starts
        regression = _UnitRegression(grid, state, noise[:, state], drift[:, state])
        chosen = regression.choose(hidden, reaches * speeds[state], tolls, starts)
        variances = reaches[chosen] * speeds[state]
        units, weights = regression.tune(pool[chosen], variances, iterate, 0 if hurry() else _TUNING_STEPS)
        layers.append(units)
        outputs.append(np.outer(weights, selector))
        priors.append(np.outer(variances, selector))
    network = replace(network, units=Units.join(layers), output=np.vstack(outputs))
    return replace(iterate, network=network, priors=np.vstack(priors))


def _activations(units: Units, iterate: Iterate) -> np.ndarray:
    """(nodes, units), in blocks that stay in the processor's cache."""
    layer = replace(iterate.network, units=units)
    blocks = np.array_split(iterate.states, len(iterate.states) * len(units) // 50_000 + 1)
    return np.vstack([layer.hidden(block) for block in blocks])


class _UnitRegression:
    def __init__(self, grid: TimeGrid, state: int, noise: np.ndarray, drift: np.ndarray) -> None:
        """`noise` and `drift` are variances at each node: of its measurement, and of the model over the next step."""
        seen = np.flatnonzero(grid.counts[:, state])
        same_run = grid.runs[seen[1:]] == grid.runs[seen[:-1]]
        starts, stops = seen[:-1][same_run], seen[1:][same_run]
        edges = np.append(0, np.cumsum(stops - starts))
        nodes = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], stops - starts)
        spans = sparse.csr_array((np.ones(len(nodes)), nodes, edges), shape=(len(starts), len(grid)))
        halves = grid.widths / 2
        self.quadrature = (spans @ sparse.diags_array([halves, halves[:-1]], offsets=[0, 1])).tocsr()
        touching = np.append(starts[1:] == stops[:-1], False)
        band = np.array([noise[starts] + noise[stops] + spans @ drift, -noise[stops] * touching])
        self.factor = cholesky_banded(band, lower=True)
        self.target = dtbtrs(self.factor, grid.values[stops, state] - grid.values[starts, state], uplo="L")[0]

    def whitened_integrals(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(dtbtrs(self.factor, self.quadrature @ values, uplo="L")[0])

    def choose(self, hidden: np.ndarray, priors: np.ndarray, tolls: np.ndarray, starts: list[np.ndarray]) -> np.ndarray:
        """The units with the shortest description. `priors` are the variances of their weights."""
        white = np.column_stack([self.whitened_integrals(hidden), self.target])
        gram, rows = white.T @ white, len(white)
        units = np.arange(len(priors))
        gram[units, units] += 1 / priors + RIDGE * gram[units, units]
        costs, most = np.log(rows) + 2 * tolls, min(_MOST_UNITS, max(rows // 3, 2))

        def best(rows: float, starts: list[np.ndarray]) -> np.ndarray:
            return min((stepwise(gram, rows, costs, start, most) for start in starts), key=lambda found: found[0])[1]

        chosen = best(rows, starts)
        residual = self.target - white[:, chosen] @ np.linalg.solve(gram[np.ix_(chosen, chosen)], gram[chosen, -1])
        worth = max(_independent_rows(residual), _FEWEST_ROWS)
        return best(worth, [chosen, *starts[1:3]]) if worth < rows / 2 else chosen

    def tune(self, units: Units, priors: np.ndarray, iterate: Iterate, steps: int) -> tuple[Units, np.ndarray]:
        """Train the hidden weights by variable projection, and return the units with their output weights."""
        if not len(units):
            return units, priors
        table = np.column_stack([units.slopes, units.biases])
        owners, inputs = np.nonzero((table != 0) & units.curved[:, None])
        extended = np.column_stack([iterate.states, np.ones(len(iterate.states))])[:, inputs]
        gates = _activations(Units(units.gates, 0 * units.slopes, np.full(len(units), SATURATED)), iterate)
        target = np.append(self.target, np.zeros(len(units)))

        @lru_cache(maxsize=1)
        def projected(moves: tuple[float, ...]) -> tuple[Units, np.ndarray, np.ndarray, np.ndarray]:
            moved = table.copy()
            moved[owners, inputs] += moves
            trial = Units(units.gates, moved[:, :-1], moved[:, -1])
            design = np.vstack([self.whitened_integrals(_activations(trial, iterate)), np.diag(priors**-0.5)])
            basis, triangle = np.linalg.qr(design)
            return trial, np.linalg.solve(triangle, target @ basis), basis, basis @ (target @ basis) - target

        # The leash on the hidden weights is measured against the misfit that is left, whatever its size.
        leash = np.sqrt(np.mean(projected((0.0,) * len(owners))[3] ** 2)) / _HIDDEN_PRIOR

        def residuals(moves: np.ndarray) -> np.ndarray:
            return np.append(projected(tuple(moves))[3], leash * moves)

        def jacobian(moves: np.ndarray) -> np.ndarray:
            trial, weights, basis, _ = projected(tuple(moves))
            gains = gates * weights * (1 - np.tanh(iterate.states @ trial.slopes.T + trial.biases) ** 2)
            slopes = np.vstack(
                [self.whitened_integrals(gains[:, owners] * extended), np.zeros((len(units), len(moves)))]
            )
            return np.vstack([slopes - basis @ (basis.T @ slopes), leash * np.eye(len(moves))])

        moves = np.zeros(len(owners))
        if len(moves) and steps:
            moves = solve_least_squares(residuals, jacobian, moves, relative_tolerance=1e-2, max_steps=steps).point
        return projected(tuple(moves))[:2]


def _independent_rows(residual: np.ndarray) -> float:
    """How many independent normal errors a residual is worth.

    On clean data it is no noise, but smooth or held in a few spikes. Counting every row then buys dozens of units that
    fit the quadrature's error and are wild off the data.
    """
    scaled = residual / (np.linalg.norm(residual) + 1e-300)
    correlation = max(scaled[1:] @ scaled[:-1], 0.0)
    return float(min(len(scaled) * (1 - correlation) / (1 + correlation), 3 / (np.sum(scaled**4) + 1e-300)))
