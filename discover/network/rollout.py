"""Judge a network by integrating it: a small multistep residual does not make a stable model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from discover.network.joint_fit import Iterate
from dynamics.simulation import SimulationError, integrate
from dynamics.statistics.metrics import compute_relative_l2

# These three keep a rollout cheaper than the round of training that it judges.
_MOST_RUNS = 20
_MOST_SAMPLES = 2000  # of each run
_MOST_CALLS = 40_000
# In standard deviations of the states. A path unrelated to the data misses them by about 1.4.
_CLOSE = 2e-3  # ten times the error that the sub-steps aim at
_LOST = 0.6  # from here, a path has lost the data's phase
_ASTRAY = 2.5  # and from here it has left their range


@dataclass(frozen=True)
class Rollout:
    error: float  # the worst state's relative L2 error
    score: float  # for comparing networks: the smaller the better
    fits: bool  # as closely as the noise allows


def roll_out(iterate: Iterate) -> Rollout:
    """Integrate each run from its first state with an ordinary solver, and compare with the measurements."""
    samples, states = iterate.grid[iterate.grid.sampled], iterate.states[iterate.grid.sampled]
    runs = samples.run_slices()
    rows = [np.arange(run.start, run.stop)[:_MOST_SAMPLES] for run in runs[:: -(-len(runs) // _MOST_RUNS)]]
    try:
        paths = _paths(iterate, states[[each[0] for each in rows]], [samples.times[each] for each in rows])
    except SimulationError:
        return Rollout(np.inf, np.inf, False)
    values, states = samples.values[np.concatenate(rows)], states[np.concatenate(rows)]
    miss, noise = (float(np.sqrt(np.nanmean((each - values) ** 2))) for each in (paths, states))
    pairs = zip((paths - iterate.scaling.zero).T, (values - iterate.scaling.zero).T, strict=True)
    error = max(compute_relative_l2(path, column) for path, column in pairs if np.isfinite(column).any())
    # The denoised states follow a little of the noise, so even the true path misses by somewhat more than they do.
    # Among networks that have lost the phase, as all must in chaos, the size of the miss is luck.
    return Rollout(error, _LOST if _LOST < miss < _ASTRAY else miss, miss < 1.15 * noise + _CLOSE)


def _paths(iterate: Iterate, starts: np.ndarray, times: list[np.ndarray]) -> np.ndarray:
    """Each run gets a clock from 0 to 1, so that all advance as one system, at little more than the cost of one."""
    durations = np.array([[each[-1] - each[0]] for each in times])
    clocks = np.concatenate([(each - each[0]) / (each[-1] - each[0]) for each in times])
    outputs, rows = np.unique(clocks, return_inverse=True)

    def slope(_: float, states: np.ndarray) -> np.ndarray:
        return np.ravel(iterate.network(states.reshape(starts.shape)) * durations)

    # `scale` makes the tolerance absolute, as scaled states pass through zero.
    paths = integrate(slope, starts.ravel(), outputs, scale=1e2, tolerance=1e-6, max_steps=_MOST_CALLS)
    owners = np.repeat(np.arange(len(times)), [len(each) for each in times])
    return np.asarray(paths.reshape(-1, *starts.shape)[rows, owners])
