"""What `learn` returns, in the user's units, and its form as plain JSON."""

from __future__ import annotations

from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from discover.network.gated import GATES, GatedNetwork, Units
from discover.network.grid import Scaling
from dynamics.errors import InputError
from dynamics.simulation import integrate


@dataclass(frozen=True, eq=False)
class LearnedNoise:
    """For each state, one measurement has the variance additive² + (proportional * state)²."""

    additive: np.ndarray
    proportional: np.ndarray

    def sd(self, states: ArrayLike) -> np.ndarray:
        return np.hypot(self.additive, self.proportional * np.asarray(states))


@dataclass(frozen=True, eq=False)
class DenoisedRun:
    """One run's denoised states, and the network's slopes at them, each (times, states)."""

    run: str
    times: np.ndarray
    states: np.ndarray
    slopes: np.ndarray
    sampled: np.ndarray  # True at the table's times, False on the sub-steps between


@dataclass(frozen=True, eq=False)
class LearnedSystem:
    """A right-hand side that can be called and integrated.

    `status` says how training ended. `error` says whether the result reproduces the data: it is the largest relative
    L2 error of a state when each run is integrated from its first denoised state. A chaotic system cannot make it
    small, however good its slopes are.
    """

    names: tuple[str, ...]
    status: Literal["converged", "out-of-budget"]
    error: float
    noise: LearnedNoise
    scheme: str
    steps: int
    warnings: tuple[str, ...]
    trajectories: tuple[DenoisedRun, ...] = field(repr=False)
    network: GatedNetwork = field(repr=False)
    scaling: Scaling = field(repr=False)

    def __call__(self, states: ArrayLike) -> np.ndarray:
        """The time derivatives at states shaped (..., len(names))."""
        states = self._checked(states)
        scaled = self.scaling.inward(states.reshape(-1, len(self.names)))
        slopes = self.network(scaled)
        return slopes.reshape(states.shape) * (self.scaling.scale / self.scaling.duration)

    def simulate(self, start: ArrayLike, times: ArrayLike) -> np.ndarray:
        """The states at ascending `times`, the first of which holds `start`, shaped (times, states)."""
        start, times = self._checked(start), np.asarray(times, float)
        if start.ndim != 1 or not np.isfinite(start).all():
            raise InputError(f"The start must be one finite number for each of {', '.join(self.names)}.")
        if times.ndim != 1 or not len(times) or not np.isfinite(times).all() or (np.diff(times) < 0).any():
            raise InputError("The times must be a list of finite numbers in ascending order.")
        forward, scaling = self.network, self.scaling

        def slope(_: float, state: np.ndarray) -> np.ndarray:
            return np.asarray(forward(scaling.inward(state)[None])[0] * scaling.scale / scaling.duration)

        return integrate(slope, start, times, scale=scaling.scale, tolerance=1e-7)

    def _checked(self, states: ArrayLike) -> np.ndarray:
        states = np.atleast_1d(np.asarray(states, float))
        if states.shape[-1] != len(self.names):
            raise InputError(
                f"A state holds {len(self.names)} numbers ({', '.join(self.names)}), but the shape is {states.shape}."
            )
        return states

    def to_dict(self) -> dict[str, Any]:
        """Lists, numbers and text only. An infinite error, which JSON cannot hold, becomes None."""
        weights = {**vars(self.network.units), "output": self.network.output, "box": self.network.box}
        return _plain({**vars(self), "network": weights, "error": self.error if np.isfinite(self.error) else None})

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> LearnedSystem:
        """The inverse of `to_dict`. Arrays may stand in for its lists."""
        try:
            weights = _as_arrays(saved["network"])
            box, size = weights["box"], len(saved["names"])
            # The lists of a network with no units have lost their shapes.
            gates = weights["gates"].astype(int).reshape(-1, GATES)
            units = Units(gates, weights["slopes"].reshape(-1, size), weights["biases"])
            return cls(
                names=tuple(saved["names"]),
                status=saved["status"],
                error=np.inf if saved["error"] is None else saved["error"],
                noise=LearnedNoise(**_as_arrays(saved["noise"])),
                scheme=saved["scheme"],
                steps=saved["steps"],
                warnings=tuple(saved["warnings"]),
                trajectories=tuple(DenoisedRun(**_as_arrays(each)) for each in saved["trajectories"]),
                network=GatedNetwork(units, weights["output"].reshape(-1, size), box),
                scaling=Scaling(**_as_arrays(saved["scaling"])),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"This is not a saved network, or it is damaged: {error!r}.") from None


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _as_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, list) else value for name, value in fields.items()}
