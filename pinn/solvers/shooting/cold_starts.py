"""Random starts, in rounds. Some are drawn anew, and the others perturb the best optima so far.

A round depends only on those before it, so the answer is the same however many workers share it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dynamics.optimize.trust_region import minimize_in_trust_region
from dynamics.runtime.deadline import Deadline
from pinn.estimation.interfaces import InitialGuess, LocalOptimum, Solver
from pinn.solvers.shooting.objective import Objective
from pinn.solvers.shooting.solution import ShootingSolution

COST_TOLERANCE = 0.1  # up to which two optima are the same
_MIN_ROUND_SIZE = 8
_ROUND_DIVISOR = 8  # a later round adds this fraction to the starts, so that a cluster has enough to do
_PARENT_COUNT = 5
_MAX_DRAW_COUNT = 20  # of a start, until one can be integrated


@dataclass(frozen=True)
class ColdStart:
    objective: Objective
    rng: np.random.Generator
    parents: Sequence[np.ndarray]  # the optima to perturb; none for an independent start
    target_cost: float
    is_first: bool


def group_optima(optima: Sequence[LocalOptimum]) -> list[list[LocalOptimum]]:
    """Return the starts that reached each distinct cost. `optima` and the result are best first."""
    groups: list[list[LocalOptimum]] = []
    for optimum in optima:
        if groups and optimum.cost < groups[-1][0].cost + COST_TOLERANCE:
            groups[-1].append(optimum)
        else:
            groups.append([optimum])
    return groups


def get_solution(optimum: LocalOptimum) -> ShootingSolution:
    assert isinstance(optimum.solution, ShootingSolution)
    return optimum.solution


def generate_rounds(objective: Objective, seed: int, optima: Sequence[LocalOptimum]) -> Iterator[list[InitialGuess]]:
    start_count = 0
    while True:
        parents = [get_solution(group[0]).coordinates for group in group_optima(optima)[:_PARENT_COUNT]]
        target_cost, guesses = optima[0].cost if optima else np.inf, []
        for number in range(start_count, start_count + max(_MIN_ROUND_SIZE, start_count // _ROUND_DIVISOR)):
            rng = np.random.default_rng((seed, number))
            is_independent = not parents or rng.random() < 0.5
            start = ColdStart(objective, rng, [] if is_independent else parents, target_cost, number == 0)
            guesses.append(InitialGuess(objective.hyperparameters, strategy=start, is_independent=is_independent))
        start_count += len(guesses)
        yield guesses


def run_cold_start(solver: Solver, start: ColdStart, deadline: Deadline | None) -> ShootingSolution | None:
    objective, initial_work = start.objective, start.objective.work

    def should_stop() -> bool:
        return bool(deadline and deadline.expired)

    for draw_index in range(_MAX_DRAW_COUNT):
        coordinates = _perturb_optimum(start) if start.parents else _draw_coordinates(start)
        if start.is_first and draw_index == 0:
            coordinates = objective.initial
        if (point := objective.evaluate(coordinates, is_start=True)) is not None:
            result = minimize_in_trust_region(
                objective.evaluate,
                point,
                objective.limits,
                objective.has_closed_form,
                target_cost=start.target_cost,
                should_stop=should_stop,
            )
            optimum, work = result.optimum, objective.work - initial_work
            return ShootingSolution(
                solver, objective, optimum.coordinates, result.converged, optimum.cost, result.step_count, work
            )
        if should_stop():
            break
    return None


def _draw_coordinates(start: ColdStart) -> np.ndarray:
    """Most draws are near the center: in many dimensions, a uniform one nearly always has a rate that is extreme."""
    box, rng = start.objective.compiled.sampling_box, start.rng
    middle, fraction = box.mean(axis=0), rng.uniform(0.1, 0.6) if rng.random() < 0.6 else 1.0
    return np.asarray(middle + fraction * (rng.uniform(*box) - middle))


def _perturb_optimum(start: ColdStart) -> np.ndarray:
    """Return one of the best optima, with some coordinates drawn again or with all of them moved."""
    rng = start.rng
    parent = start.parents[min(rng.geometric(0.5), len(start.parents)) - 1]
    if rng.random() < 0.5:
        return np.where(rng.random(len(parent)) < rng.uniform(0.05, 0.4), _draw_coordinates(start), parent)
    return np.asarray((parent + rng.normal(size=len(parent)) * rng.uniform(0.3, 3)).clip(*start.objective.limits))
