"""Profile likelihoods: one constant is moved step by step, and all else is refitted.

Where the likelihood is not quadratic, an interval ends where the root of the rise in deviance reaches Student's t.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dynamics.runtime.deadline import Deadline
from dynamics.statistics.estimates import Estimate
from pinn.estimation.errors import REFIT_ERRORS
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import refit
from pinn.inference.uncertainty import Uncertainty

_MAX_STEP_COUNT = 14  # each way; they double, so that is further than any model means anything
_MAX_POSITION = 14.0  # on a `_ProfileAxis`: a factor of a million
_MAX_EXPONENT = 200.0  # of a scaled position, against overflow
_MAX_UNREQUESTED_COUNT = 12
_MIN_IMPROVEMENT_ROOT = 1.0  # of the fall in deviance at which a refit is a better optimum, and not imprecision

_Path = list[tuple[float, float]]  # positions on an axis, each with the root of the rise in deviance


def add_profiles(
    uncertainty: Uncertainty, estimates: dict[int, Estimate], is_requested: bool, deadline: Deadline
) -> tuple[dict[int, Estimate], Solution | None]:
    """Return `estimates` with profiles: of all if `is_requested`, or else of a few weakly identified ones if cheap.

    The second result is the best point of the profiles, if that is clearly better than the solution.
    """
    solution = uncertainty.solution
    indices = [index for index, estimate in estimates.items() if is_requested or estimate.is_weakly_identified]
    is_cheap = (
        solution.is_profile_cheap
        and not solution.hyperparameters.curve_priors
        and len(indices) <= _MAX_UNREQUESTED_COUNT
    )
    result, improvements = dict(estimates), list[Solution]()
    if indices and (is_requested or is_cheap):
        with suppress(*REFIT_ERRORS):
            optimum = refit(solution, tolerance=5e-4, max_step_count=5)
            for index in indices:
                profiled, better_points = profile_parameter(uncertainty, optimum, index, estimates[index], deadline)
                improvements += better_points
                if deadline.expired:
                    break
                result[index] = profiled
    return result, min(improvements, key=lambda point: point.objective, default=None)


def profile_parameter(
    uncertainty: Uncertainty, optimum: Solution, index: int, estimate: Estimate, deadline: Deadline
) -> tuple[Estimate, list[Solution]]:
    """Return `estimate` with its profile and the interval from it, and the points clearly better than `optimum`."""
    space, quantile = optimum.problem.parameters, uncertainty.quantile
    bounds = float(space.bounds[0, index]), float(space.bounds[1, index])
    # An uncertain noise floor moves the estimate, but does not flatten the likelihood far from it.
    axis_factor = float(np.broadcast_to(uncertainty.variance_inflation.floor_factors, len(space))[index])
    root_divisor = float(uncertainty.errors[index] / uncertainty.laplace_errors[index]) / axis_factor
    axis = _ProfileAxis(estimate.value, estimate.std_error / axis_factor, bounds, float(space.magnitudes[index]))
    paths, better_points = [], []
    for direction in (-1, 1):
        refits = _ProfileRefits(optimum, space.names[index], root_divisor, 2 * quantile, deadline)
        path = _walk_profile(refits.compute_root, axis, direction, quantile)
        better_points += refits.better_points
        paths.append(
            [(float(np.clip(axis_factor * position, -_MAX_EXPONENT, _MAX_EXPONENT)), root) for position, root in path]
        )
    crossings = (_find_crossing(path, quantile) for path in paths)
    low, high = (
        bound if crossing is None else axis.to_value(crossing)
        for crossing, bound in zip(crossings, bounds, strict=True)
    )
    points = sorted({(axis.to_value(position), root**2) for path in paths for position, root in path})
    return replace(estimate, interval=(low, high), profile=tuple(points)), better_points


class _ProfileAxis:
    """A position for one constant, which is zero at its estimate and logarithmic far from it."""

    def __init__(self, value: float, std_error: float, bounds: tuple[float, float], magnitude: float):
        self.centre, self.bounds = value, bounds
        self.unit = max(abs(value), min(std_error, magnitude), 1e-300)
        self.first_step = min(0.8 * std_error / self.unit, 0.4)

    def to_value(self, position: float) -> float:
        distance, max_distance = self.unit * math.expm1(abs(position)), abs(self.bounds[position > 0] - self.centre)
        if math.isfinite(max_distance):  # a bound is approached geometrically, since a formula may be singular there
            distance = max_distance * distance / (max_distance + distance + 1e-300)
        return self.centre + math.copysign(distance, position)


def _walk_profile(compute_root: Callable[[float], float], axis: _ProfileAxis, direction: int, quantile: float) -> _Path:
    """Step along `axis` until the root passes `quantile`."""
    path, step = [(0.0, 0.0)], axis.first_step
    for _ in range(_MAX_STEP_COUNT):
        position, root = path[-1]
        if root > quantile or abs(position) > _MAX_POSITION:
            break
        new_root = compute_root(axis.to_value(position + direction * step))
        if new_root < root + 1.5 * quantile:
            path.append((position + direction * step, new_root))
            step *= min(0.9 / max(new_root - root, 1e-9), 2.0)
        else:  # too far to interpolate, or the refit has failed
            step /= 4
    if (crossing := _find_crossing(path, quantile)) is not None:
        root = compute_root(axis.to_value(crossing))
        if path[-2][1] < root < path[-1][1]:
            path.insert(-1, (crossing, root))
    return path


def _find_crossing(path: _Path, quantile: float) -> float | None:
    for (near, near_root), (far, far_root) in pairwise(path):
        if far_root > quantile:
            return near + (far - near) * (quantile - near_root) / (far_root - near_root)
    return None


class _ProfileRefits:
    """Each refit starts from the last one that converged below `max_root`."""

    def __init__(self, optimum: Solution, name: str, root_divisor: float, max_root: float, deadline: Deadline):
        self.start, self.min_objective, self.name = optimum, optimum.objective, name
        self.root_divisor, self.max_root, self.deadline = root_divisor, max_root, deadline
        self.better_points: list[Solution] = []

    def compute_root(self, value: float) -> float:
        """Return the root of the rise in deviance with the parameter fixed at `value`."""
        if self.deadline.expired:
            return math.inf
        try:
            solution = refit(
                self.start, self.deadline, fixed_values={self.name: value}, tolerance=0.015, max_step_count=15
            )
        except REFIT_ERRORS:
            return math.inf
        deviance_change = 2 * (solution.objective - self.min_objective)
        if solution.converged and -deviance_change > (_MIN_IMPROVEMENT_ROOT * self.root_divisor) ** 2:
            self.better_points.append(solution)
        root = math.sqrt(max(deviance_change, 0.0)) / self.root_divisor
        if solution.converged and root < self.max_root:
            self.start = solution
        return root
