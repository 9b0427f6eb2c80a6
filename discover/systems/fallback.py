"""The network as a closed system, so that whatever can simulate a formula can simulate it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import sympy as sp

from discover.network import LearnedSystem
from dynamics.results.system import System


def build_network_system(learned: LearnedSystem, system: System) -> System:
    """Return `network` in the names of the first-order `system`, with no constants and no covariance."""
    states = list(system.slopes)[: len(learned.names)]
    scaling, network, units = learned.scaling, learned.network, learned.network.units
    inputs = [sp.Symbol(f"_in{index}") for index in range(len(states))]  # no user's name starts with an underscore
    known = {
        scaled.name: sp.Min(sp.Max((sp.Symbol(state) - origin) / scale, low, evaluate=False), high, evaluate=False)
        for scaled, state, origin, scale, (low, high) in zip(
            inputs, states, scaling.origin.tolist(), scaling.scale.tolist(), network.box.T.tolist(), strict=True
        )
    }
    hidden = [sp.Symbol(f"_unit{index}") for index in range(len(units))]
    for unit, gates, input_weights, bias in zip(
        hidden, units.gates.tolist(), units.slopes.tolist(), units.biases.tolist(), strict=True
    ):
        known[unit.name] = sp.Mul(
            *(inputs[gate - 1] for gate in gates if gate), sp.tanh(_build_weighted_sum(input_weights, inputs) + bias)
        )
    outputs = (network.output * scaling.scale / scaling.duration).T.tolist()
    runs, fitted_runs = {trajectory.run: trajectory.states[[0, -1]].ravel() for trajectory in learned.trajectories}, []
    for fitted_run in system.courses:
        ends = runs.get(
            fitted_run.name, np.array(system.split_values(fitted_run.values)[1:3])[:, : len(states)].ravel()
        )
        fitted_runs.append(replace(fitted_run, values=ends, covariance=np.zeros((len(ends), len(ends)))))
    right_hand_sides = {
        state: _build_weighted_sum(weights, hidden) for state, weights in zip(states, outputs, strict=True)
    }
    return System(
        slopes=right_hand_sides, observed=system.observed, constants=(), known=known, courses=tuple(fitted_runs)
    )


def _build_weighted_sum(weights: list[float], symbols: list[sp.Symbol]) -> sp.Expr:
    return sp.Add(*(weight * symbol for weight, symbol in zip(weights, symbols, strict=True) if weight))
