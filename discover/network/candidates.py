"""Random hidden units, from which the network is grown."""

from __future__ import annotations

from itertools import combinations_with_replacement

import numpy as np

from discover.network.gated import GATES, SATURATED, Units

# The pool stays at some hundreds of units, since its Gram matrix is the main cost of a round.
_MOST_CUBICS = 125  # products, beyond which only those of two states are offered
_MOST_MUTANTS = 200  # no more than there are fresh units, so that a poor first choice can still be replaced
_STEEPNESS = (0.3, 5.0)  # of a tanh, for each standard deviation of its input: from nearly straight to nearly a switch


def candidates(states: np.ndarray, parents: Units, random: np.random.Generator) -> Units:
    """The parents first, then products of states, fresh tanh units and mutants of the parents."""
    size = states.shape[1]
    plenty = min(40 * size, 160)  # for each state, a few of every place and steepness; units of more states are rarer
    parts = [parents, _products(size), _fresh(states, 1, plenty, random)]
    if size > 1:
        parts.append(_fresh(states, 2, plenty // 2, random))
    if size > 2:
        parts.append(_fresh(states, size, plenty // 4, random))
    curved = np.flatnonzero(parents.curved)
    if len(curved):
        chosen = random.choice(curved, min(12 * len(curved), _MOST_MUTANTS))
        parts.append(_mutants(parents[chosen], states, random))
    return Units.join(parts)


def description_lengths(units: Units) -> np.ndarray:
    """Nats needed to name each unit: the toll that keeps lucky ones out of a large pool."""
    choice = np.log(units.slopes.shape[1] + 1)
    inputs = np.count_nonzero(units.slopes, axis=1)
    return choice * (np.count_nonzero(units.gates, axis=1) + inputs) + 2.0 * (inputs > 0)


def _products(size: int) -> Units:
    gates = np.array(list(combinations_with_replacement(range(size + 1), GATES)))
    if len(gates) > _MOST_CUBICS:
        gates = gates[gates[:, 0] == 0]
    return Units(gates, np.zeros((len(gates), size)), np.full(len(gates), SATURATED))


def _fresh(states: np.ndarray, inputs: int, count: int, random: np.random.Generator) -> Units:
    """Units that each read `inputs` states, and turn at a point that the data reach."""
    size = states.shape[1]
    reads = random.random((count, size)).argsort(axis=1) < inputs
    directions = random.normal(size=(count, size)) * reads
    projections = states @ directions.T
    spread = projections.std(axis=0).clip(1e-3)
    slopes = np.exp(random.uniform(np.log(_STEEPNESS[0]), np.log(_STEEPNESS[1]), count)) / spread
    # Half follow the density of the data; the others also cover brief transients.
    turns = np.where(
        random.random(count) < 0.5,
        projections[random.integers(len(states), size=count), np.arange(count)],
        random.uniform(projections.min(axis=0), projections.max(axis=0)),
    )
    gates = random.integers(1, size + 1, (count, GATES))
    # Saturating rates are mostly a state times a curve, so one gate is likeliest.
    gates *= random.random((count, GATES)) < [0.0, 0.15, 0.6]
    return Units(gates, directions * slopes[:, None], -slopes * turns)


def _mutants(parents: Units, states: np.ndarray, random: np.random.Generator) -> Units:
    """Neighbours of units that proved useful, through which the hidden weights improve."""
    count, size = parents.slopes.shape
    reach = np.exp(random.uniform(np.log(0.05), 0.0, count))
    stretch = random.normal(size=(count, 1)) + 0.3 * random.normal(size=(count, size))
    slopes = parents.slopes * np.exp(0.5 * reach[:, None] * stretch)
    pivots = states[np.abs(states @ parents.slopes.T + parents.biases).argmin(axis=0)]
    biases = parents.biases + ((parents.slopes - slopes) * pivots).sum(axis=1)
    regated = random.random((count, GATES)) < [0.0, 0.15, 0.25]
    others = random.integers(1, size + 1, (count, GATES)) * (random.random((count, GATES)) < 0.7)
    gates = np.where(regated, others, parents.gates)
    return Units(gates, slopes, biases + reach * random.normal(size=count))
