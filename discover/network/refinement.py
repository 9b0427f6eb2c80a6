"""Where the grid needs sub-steps."""

from __future__ import annotations

import numpy as np

from discover.network.joint_fit import Iterate

_TRUNCATION = 2e-4  # the trapezoid rule's error aimed at on clean data, relative to a typical slope
_SHARE_OF_NOISE = 0.05  # and on noisy data, where less would not show
_CHANGE = (0.25, 4.0)  # in the density of nodes, from one round to the next, as early slopes are rough


def pieces_wanted(iterate: Iterate) -> np.ndarray:
    """For each step, how many should replace it (not a whole number), within a limit on the size of the grid.

    The error h² |f''| / 12 is that of the trapezoid rule, by which the units are chosen whatever the scheme.
    """
    grid, slopes = iterate.grid, iterate.slopes()
    widths = grid.widths
    stepping = widths > 0
    slopes = slopes / (np.sqrt(widths @ slopes**2 / widths.sum()) + 1e-3)
    rates = (np.roll(slopes, -1, axis=0) - slopes) / np.where(stepping, widths, 1.0)[:, None]
    spans = np.where(stepping & np.roll(stepping, 1), widths + np.roll(widths, 1), np.inf)
    bends = 2 * np.abs(rates - np.roll(rates, 1, axis=0)).max(axis=1) / spans
    errors = widths**2 * np.maximum(bends, np.roll(bends, -1)) / 12
    noise = np.sqrt(iterate.variances.noise.sum(axis=0).min())
    wanted = np.sqrt(errors / max(_TRUNCATION, _SHARE_OF_NOISE * noise))

    samples = np.flatnonzero(grid.sampled)
    # Cost follows the nodes, so a short table may grow manyfold and a long one by a fraction.
    most_nodes = max(1500, min(4 * len(samples), 2 * len(samples) + 4000, len(samples) + 30_000))
    for _ in range(100):
        if np.ceil(np.add.reduceat(wanted.clip(*_CHANGE), samples)).sum() <= most_nodes:
            break
        wanted *= 0.9
    return np.asarray(wanted.clip(*_CHANGE))
