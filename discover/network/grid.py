"""The time grid on which the states are unknowns (the sample times, and sub-steps between), and its units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from dynamics.table import Table

MOST_SUBSTEPS = 64  # cuts the trapezoid rule's error 4000-fold; an interval that needs more shows nothing of the motion
_FAR_FROM_ZERO = 10.0  # standard deviations, beyond which a state is too like a constant to serve as a gate


@dataclass(frozen=True, eq=False)
class Scaling:
    """The network sees (state - origin) / scale, and time in units of `duration`."""

    origin: np.ndarray
    scale: np.ndarray
    duration: float

    def inward(self, states: np.ndarray) -> np.ndarray:
        return (states - self.origin) / self.scale

    def outward(self, states: np.ndarray) -> np.ndarray:
        return self.origin + self.scale * states

    @property
    def zero(self) -> np.ndarray:
        """Where the user's zero lies among the scaled states."""
        return -self.origin / self.scale


@dataclass(frozen=True)
class TimeGrid:
    """Nodes sorted by run, then time. `values` and `counts` are (nodes, states)."""

    times: np.ndarray
    runs: np.ndarray
    values: np.ndarray  # the mean of the measurements at a node, NaN where there is none
    counts: np.ndarray
    sampled: np.ndarray  # False on sub-steps

    @classmethod
    def of(cls, table: Table) -> TimeGrid:
        """Without blank rows, and without runs too short to show any motion."""
        # Averaging repeated times loses nothing as long as their number is kept.
        groups = pd.DataFrame({name: table.column(name) for name in table.names}).groupby(
            [table.run_index, table.times]
        )
        means = groups.mean()
        runs, times = (means.index.get_level_values(i).to_numpy() for i in (0, 1))
        grid = cls(times, runs, means.to_numpy(), groups.count().to_numpy(), np.ones(len(means), dtype=bool))
        grid = grid[grid.counts.sum(axis=1) > 0]
        return grid[np.bincount(grid.runs)[grid.runs] > 1]

    def __getitem__(self, nodes: np.ndarray | slice) -> TimeGrid:
        return TimeGrid(*(array[nodes] for array in vars(self).values()))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def widths(self) -> np.ndarray:
        """The time from each node to the next of its run; zero at a run's end."""
        return np.append(np.diff(self.times) * (np.diff(self.runs) == 0), 0.0)

    def run_slices(self) -> list[slice]:
        edges = [0, *(np.flatnonzero(np.diff(self.runs)) + 1), len(self)]
        return [slice(start, stop) for start, stop in zip(edges, edges[1:], strict=False)]

    def scaling(self) -> Scaling:
        """Zero stays in place where it can, since rates are mostly products of the states themselves."""
        mean, spread = np.nanmean(self.values, axis=0), np.nanstd(self.values, axis=0)
        varies = spread > 1e-13 * np.abs(mean)
        scale = np.where(varies, spread, np.where(mean == 0, 1.0, np.abs(mean)))
        origin = np.where(np.abs(mean) > _FAR_FROM_ZERO * spread, mean, 0.0)
        return Scaling(origin, scale, float(self.widths.sum() / len(self.run_slices())))

    def filled(self) -> np.ndarray:
        """A first guess at the states: the measurements, with straight lines across blanks."""
        states = np.tile(np.nanmean(self.values, axis=0), (len(self), 1))
        for run in self.run_slices():
            times = self.times[run]
            for state, values in enumerate(self.values[run].T):
                if (seen := np.isfinite(values)).any():
                    states[run, state] = np.interp(times, times[seen], values[seen])
        return states

    def changes(self) -> np.ndarray:
        """For each state, how many of its measurements follow another in the same run."""
        return np.array([np.count_nonzero(np.diff(self.runs[counts > 0]) == 0) for counts in self.counts.T])

    def regridded(self, wanted: np.ndarray, fewest: int, states: np.ndarray) -> tuple[TimeGrid, np.ndarray]:
        """New sub-steps, about `wanted` for each present step and `fewest` or more in a run, and the states on them."""
        wanted = np.where(self.widths > 0, wanted, 1.0)
        samples, coarse = np.flatnonzero(self.sampled), self[self.sampled]
        totals = np.add.reduceat(wanted, samples)
        intervals = np.bincount(coarse.runs)[coarse.runs] - 1
        pieces = np.ceil(np.maximum(totals, fewest / intervals)).clip(1, MOST_SUBSTEPS).astype(int)
        pieces[coarse.widths == 0] = 1
        parents = np.repeat(np.arange(len(samples)), pieces)
        shares = (np.arange(len(parents)) - (np.cumsum(pieces) - pieces)[parents]) / pieces[parents]
        marks, old = np.cumsum(wanted) - wanted, shares == 0
        finer = TimeGrid(
            np.interp(marks[samples][parents] + shares * totals[parents], marks, self.times),
            coarse.runs[parents],
            np.where(old[:, None], coarse.values[parents], np.nan),
            coarse.counts[parents] * old[:, None],
            old,
        )
        guess = np.empty(finer.values.shape)
        for before, after in zip(self.run_slices(), finer.run_slices(), strict=True):
            # Unlike a cubic spline, this does not overshoot at a spike or across a gap.
            guess[after] = PchipInterpolator(self.times[before], states[before])(finer.times[after])
        return finer, guess
