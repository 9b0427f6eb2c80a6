"""From one start to a minimum, by a trust region within bounds.

A line search suits a start that already follows the data. A start drawn from ten decades of every constant does not,
and there it is the length of the step that has to be limited.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

_CLOSED_FORM_STEP_SCALE = 100.0  # a coordinate that has a closed form may move this much further in a step
_MAX_RADIUS = 10.0
_WINDOW_LENGTH = 10  # steps over which progress is measured
_MAX_WINDOWS_TO_TARGET = 100  # at the present rate of progress


class Evaluation(Protocol):
    @property
    def coordinates(self) -> np.ndarray: ...
    @property
    def cost(self) -> float: ...
    @property
    def gradient(self) -> np.ndarray: ...
    @property
    def curvature(self) -> np.ndarray: ...


_Evaluation = TypeVar("_Evaluation", bound=Evaluation)


@dataclass(frozen=True)
class TrustRegionResult(Generic[_Evaluation]):
    optimum: _Evaluation
    converged: bool
    step_count: int


def minimize_in_trust_region(
    evaluate: Callable[[np.ndarray], _Evaluation | None],
    current: _Evaluation,
    bounds: np.ndarray,
    has_closed_form: np.ndarray,
    *,
    tolerance: float = 1e-2,
    target_cost: float = np.inf,
    max_step_count: int = 500,
    should_stop: Callable[[], bool] = bool,
) -> TrustRegionResult[_Evaluation]:
    """Descend from `current` until the cost falls by less than `tolerance`, or too slowly to reach `target_cost`.

    `bounds` is shaped (2, coordinates). `evaluate` returns None where the cost is undefined.
    """
    radius, costs, step_scales = 1.0, [current.cost], np.where(has_closed_form, _CLOSED_FORM_STEP_SCALE, 1.0)
    correction, uses_correction = np.zeros_like(current.curvature), False
    for step_count in range(max_step_count):
        curvature = current.curvature + correction if uses_correction else current.curvature
        step = _compute_bounded_step(current.gradient, curvature, bounds - current.coordinates, step_scales, radius)
        predicted_reduction = -current.gradient @ step - step @ curvature @ step / 2
        length = float(np.linalg.norm(step / step_scales))
        if radius < 1e-7 or (0 <= predicted_reduction < 1e-2 * tolerance and length < 0.9 * radius):
            return TrustRegionResult(current, True, step_count)
        trial = evaluate(current.coordinates + step) if predicted_reduction > 0 else None
        reduction = -np.inf if trial is None else current.cost - trial.cost
        if not reduction > 0.25 * predicted_reduction:
            radius = min(radius, length or radius) / (2 if reduction > 0 else 4)
        elif reduction > 0.75 * predicted_reduction and length > 0.9 * radius:
            radius = min(2 * radius, _MAX_RADIUS)
        if trial is not None:
            # Near a minimum, use whichever curvature would have predicted this step better.
            error = -current.gradient @ step - step @ current.curvature @ step / 2 - reduction
            uses_correction = abs(error - step @ correction @ step / 2) < abs(error) and abs(reduction) < 1
            if reduction > 0:
                correction, current = _update_correction(correction, current, trial), trial
        costs.append(current.cost)
        if len(costs) > _WINDOW_LENGTH:
            progress = costs[-1 - _WINDOW_LENGTH] - current.cost
            if progress < tolerance or current.cost - target_cost > _MAX_WINDOWS_TO_TARGET * progress:
                return TrustRegionResult(current, progress < tolerance, step_count)
        if should_stop():
            break
    return TrustRegionResult(current, False, len(costs) - 1)


def _update_correction(correction: np.ndarray, old: Evaluation, new: Evaluation) -> np.ndarray:
    """Update the curvature that Gauss-Newton omits, by the secant rule of Dennis, Gay and Welsch (ACM TOMS 7, 1981)."""
    step, gradient_change = new.coordinates - old.coordinates, new.gradient - old.gradient
    unexplained = gradient_change - (new.curvature + old.curvature) @ step / 2
    if not (secant_curvature := gradient_change @ step) > 0:
        return correction
    correction = correction * min(1.0, abs(step @ unexplained) / (abs(step @ correction @ step) + 1e-300))
    residual, direction = unexplained - correction @ step, gradient_change / secant_curvature
    outer = np.outer(residual, direction)
    return np.asarray(correction + outer + outer.T - (residual @ step) * np.outer(direction, direction))


def _compute_bounded_step(
    gradient: np.ndarray, curvature: np.ndarray, step_bounds: np.ndarray, step_scales: np.ndarray, radius: float
) -> np.ndarray:
    """Return the best step within `radius`, in units of `step_scales`. A coordinate that would pass a bound stops."""
    step, (lower, upper) = np.zeros(len(gradient)), step_bounds
    is_free = ~(((lower >= 0) & (gradient > 0)) | ((upper <= 0) & (gradient < 0))) & (lower < upper)
    for _ in range(4):
        if not is_free.any():
            break
        scales = step_scales[is_free]
        step[is_free] = 0.0
        eigenvalues, eigenvectors = np.linalg.eigh(curvature[is_free][:, is_free] * scales * scales[:, None])
        rotated_gradient = (scales * (gradient + curvature @ step)[is_free]) @ eigenvectors
        eigenvalues += max(-1.01 * eigenvalues[0], 0.0) + 1e-15 * abs(eigenvalues[-1]) + 1e-300
        for _ in range(30):  # Newton's method on the inverse of the length, which is nearly linear in the damping
            components = rotated_gradient / eigenvalues
            if not (length := np.sqrt(components @ components)) > 1.05 * radius:
                break
            eigenvalues += (length / radius - 1) * length**2 / (components @ (components / eigenvalues))
        step[is_free] = -scales * (eigenvectors @ components)
        is_outside = (step < lower) | (step > upper)
        step = step.clip(lower, upper)
        if not is_outside.any():
            break
        is_free &= ~is_outside
    return np.nan_to_num(step)
