"""The published way to train a multistep network: one plain tanh layer, Adam, and the measurements as states."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from discover.network.gated import GATES, SATURATED, GatedNetwork, Units
from discover.network.joint_fit import Iterate
from discover.network.schemes import Scheme, Stencils
from dynamics.runtime.settings import check_integer, check_positive

_NO_LIMIT = 1e9  # a plain layer is bounded as it is, and needs no box
_WIDEST_RATIO = 100.0  # between two states' spreads, beyond which they are taken to be in different units
_CHECKPOINTS = 10  # each costs a rollout, about as much as a hundred epochs
_GAIN = 1.5  # of a unit, for each standard deviation of the widest state: its bend then spans a part of the data
_RIDGE = 1e-4  # keeps the first output weights near 1, since large ones that cancel are wild beside the data


@dataclass(frozen=True)
class Recipe:
    """The defaults are those of Raissi, Perdikaris and Karniadakis."""

    width: int = 256
    epochs: int = 50_000
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        check_integer("width", self.width, 1, 4096)
        check_integer("epochs", self.epochs, 1, 10**8)
        check_positive("learning_rate", self.learning_rate)


def trained_by_adam(
    guess: Iterate,
    scheme: Scheme,
    recipe: Recipe,
    device: str,
    random: np.random.Generator,
    go_on: Callable[[float], bool],
) -> Iterator[Iterate]:
    """Minimise the mean squared multistep residual, and give the best network so far at each checkpoint.

    `go_on` is told the share of the epochs that is done.
    """
    import torch  # takes seconds to load, and nothing else in discovery needs it

    grid, states = guess.grid, guess.states
    centre = states.mean(axis=0)
    # The states keep their proportions, as published. Magnifying the small ones makes the network lean on them, in
    # directions that one run hardly explores, and its solutions then leave the data.
    shrink = (guess.scaling.scale / guess.scaling.scale.max()).clip(1 / _WIDEST_RATIO)
    stencils = scheme.stencils(grid.times, grid.runs)
    step = grid.widths.sum() / len(stencils.ends)
    secants = stencils.matrix(stencils.alpha) @ states / step
    speeds = np.sqrt(np.mean(secants**2, axis=0)) + 1e-12

    tensor = partial(torch.tensor, dtype=torch.float32, device=device)  # as published: Adam gets nowhere near its limit
    inputs, target, beta = map(tensor, ((states - centre) * shrink, secants / speeds, stencils.beta[..., None] / step))
    nodes = torch.tensor(stencils.nodes, device=device)
    first = _first_weights((states - centre) * shrink, secants / speeds, stencils, recipe.width, random)
    weights = [tensor(each, requires_grad=True) for each in first]
    inner, biases, outer, offsets = weights
    adam, least, best = torch.optim.Adam(weights, recipe.learning_rate, fused=True), math.inf, weights
    pauses = {recipe.epochs * count // _CHECKPOINTS for count in range(1, _CHECKPOINTS)}
    for epoch in range(recipe.epochs):
        slopes = offsets.addmm(biases.addmm(inputs, inner).tanh_(), outer)
        loss = torch.nn.functional.mse_loss((beta * slopes[nodes]).sum(dim=1), target)
        # Adam's loss jumps about, so the last weights are seldom the best.
        if loss.item() < least:
            least, best = loss.item(), [each.detach().clone() for each in weights]
        if epoch % 100 == 0 and not go_on(epoch / recipe.epochs):
            break
        adam.zero_grad()
        loss.backward()
        adam.step()
        if epoch + 1 in pauses:
            yield guess.holding(_as_gated(best, centre, shrink, speeds))
    yield guess.holding(_as_gated(best, centre, shrink, speeds))


def _as_gated(weights: list[Any], centre: np.ndarray, shrink: np.ndarray, speeds: np.ndarray) -> GatedNetwork:
    """The same function of the scaled states. One more unit, which is always 1, carries the offsets."""
    gains, turns, *output = (each.detach().cpu().double().numpy() for each in weights)
    gains, gates = gains.T * shrink, np.zeros((len(turns) + 1, GATES), dtype=int)
    units = Units(gates, np.vstack([gains, np.zeros_like(centre)]), np.append(turns - gains @ centre, SATURATED))
    box = np.outer([-_NO_LIMIT, _NO_LIMIT], np.ones_like(centre))
    return GatedNetwork(units, np.vstack(output) * speeds, box)


def _first_weights(
    inputs: np.ndarray, slopes: np.ndarray, stencils: Stencils, width: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Each unit turns at one of the measured states, and the output layer is a ridge regression on the units.

    From Glorot's weights, Adam ends at a network that fits the slopes but whose solutions leave the data.
    """
    inner = random.normal(0, _GAIN, (inputs.shape[1], width))
    biases = -np.sum(inputs[random.integers(len(inputs), size=width)] * inner.T, axis=1)
    hidden = stencils.matrix(stencils.beta / stencils.beta.sum(axis=1).mean()) @ np.tanh(inputs @ inner + biases)
    outer = np.linalg.solve(hidden.T @ hidden + _RIDGE * len(hidden) * np.eye(width), hidden.T @ slopes)
    return [inner, biases, outer, np.zeros(inputs.shape[1])]
