"""Rounds of growing the network, fitting it, refining the grid and integrating it, all in scaled units."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import comb

import numpy as np

from discover.network.gated import GATES, GatedNetwork, Units
from discover.network.grid import Scaling, TimeGrid
from discover.network.growth import grown
from discover.network.joint_fit import LEAST_VARIANCE, Iterate, JointFit, Variances
from discover.network.recipe import Recipe, trained_by_adam
from discover.network.refinement import pieces_wanted
from discover.network.rollout import Rollout, roll_out
from discover.network.schemes import Scheme
from discover.network.subsampling import cut_down
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress

STAGE = "Training the network"
_ROUNDS = range(4, 9)  # the first three go on finding the noise and the grid; later ones are only more draws of units
_STEPS = 5  # of Gauss-Newton in a round: it need not converge, as the next round changes the units
_LOOSENING = 4.0  # of the model's variance after new units, so that the states can leave the old network's path
_TIE = 0.2  # rollouts this close differ by luck
_MOST_VALUES = 30_000  # samples times states, enough for a few hundred weights; training takes no more
_MARGIN = 1.0  # of the box in which the network is free, in ranges of the data: room for other starts


@dataclass
class NetworkTrainer:
    scheme: Scheme
    substeps: int | None
    scaling: Scaling
    random: np.random.Generator
    deadline: Deadline
    progress: Progress
    cut_short: bool = False

    def train(self, grid: TimeGrid) -> tuple[Iterate, Rollout]:
        self.progress(STAGE, 0.0)
        whole = self._first_guess(grid)
        part = cut_down(grid, _MOST_VALUES // grid.values.shape[1])
        iterate, rollout = self._rounds(whole if part is grid else self._first_guess(part))
        iterate, rollout = self._finished_on_rollouts(iterate, rollout)
        if part is not grid:
            iterate = self._smoothed(whole, iterate)
            rollout = roll_out(iterate)
        return iterate, rollout

    def follow(self, recipe: Recipe, device: str, grid: TimeGrid) -> tuple[Iterate, Rollout]:
        """The checkpoint that integrates best: Adam's last gains in the residual can make solutions unstable."""

        def go_on(share: float) -> bool:
            self.progress(STAGE, share)
            return not self._out_of_time()

        checkpoints = trained_by_adam(self._first_guess(grid), self.scheme, recipe, device, self.random, go_on)
        judged = [(iterate, roll_out(iterate)) for iterate in checkpoints]
        return min(reversed(judged), key=lambda each: each[1].score)  # the latest, where all have lost the phase

    def _rounds(self, iterate: Iterate) -> tuple[Iterate, Rollout]:
        """The best round's network, as judged by integrating it."""
        best: tuple[Iterate, Rollout] | None = None
        last_gain = 0
        for count in range(1, _ROUNDS.stop):
            iterate = grown(iterate, self.random, self._out_of_time)
            iterate = self._fitted(iterate.loosened(_LOOSENING), _STEPS)
            self.progress(STAGE, count / _ROUNDS.stop)
            if count >= _ROUNDS.start - 1 or self._out_of_time():
                rollout = roll_out(iterate)
                if best is None or rollout.score < (1 - _TIE) * best[1].score:
                    last_gain = count
                if best is None or rollout.score < (1 + _TIE) * best[1].score:  # later rounds have the better slopes
                    best = iterate, rollout
                settled = count >= _ROUNDS.start and (best[1].fits or count - last_gain >= 2)
                if settled or self._out_of_time():
                    break
            iterate = self._refined(iterate)
        assert best is not None
        return best

    def _finished_on_rollouts(self, iterate: Iterate, rollout: Rollout) -> tuple[Iterate, Rollout]:
        """Squeeze the model error out, so that each run becomes one solution. Kept only if it integrates better."""
        if rollout.fits or self._out_of_time():
            return iterate, rollout
        noise = iterate.variances.noise + [[1e-5], [0.0]]  # even exact data must give way a little
        tight = replace(iterate, variances=Variances(noise, iterate.variances.drift))
        for _ in range(3):  # by stages, since Gauss-Newton loses its way if the states must move far at once
            tight = self._fitted(tight.loosened(1 / 30), 2, adapt=False)
        tried = roll_out(tight)
        if tried.score > 0.7 * rollout.score:  # a gain little more than a tie is not worth the worse slopes
            return iterate, rollout
        finished = self._fitted(iterate.holding(tight.network), 3)
        tried = roll_out(finished)
        return (finished, tried) if tried.score < rollout.score else (iterate, rollout)

    def _smoothed(self, guess: Iterate, trained: Iterate) -> Iterate:
        """The states of the whole table, under a network that was trained on part of it."""
        variances = Variances(trained.variances.noise, np.maximum(trained.variances.drift, guess.variances.drift))
        iterate = replace(guess.holding(trained.network), variances=variances)
        for _ in range(2):
            iterate = self._refined(self._fitted(iterate, 2))
        return self._fitted(iterate, 3)

    def _fitted(self, iterate: Iterate, steps: int, adapt: bool = True) -> Iterate:
        fitter = JointFit(iterate.grid, self.scheme, self.random)
        for _ in range(steps):
            if self._out_of_time():
                break
            better = fitter.step(iterate)
            iterate = better if adapt else replace(better, variances=iterate.variances)
        return iterate

    def _refined(self, iterate: Iterate) -> Iterate:
        if self.substeps is not None or self._out_of_time():
            return iterate
        grid, states = iterate.grid.regridded(pieces_wanted(iterate), self.scheme.steps, iterate.states)
        return replace(iterate, grid=grid, states=states)

    def _first_guess(self, grid: TimeGrid) -> Iterate:
        """The measurements as states, and a network with no units."""
        states = grid.filled()
        noise = _rough_noise(grid)
        sizes = np.mean((states - self.scaling.zero) ** 2, axis=0) + 1e-3
        changes = np.mean(np.diff(states, axis=0)[grid.widths[:-1] > 0] ** 2, axis=0)
        # The noise is split evenly between its two shapes. The drift starts well below it, and soon adapts.
        variances = Variances(
            noise=np.array([noise, noise / sizes]) / 2,
            drift=np.array([0.05 * noise + 1e-4 * changes, 1e-4 * changes]) + LEAST_VARIANCE,
        )
        low, high = states.min(axis=0), states.max(axis=0)
        margin = _MARGIN * np.maximum(high - low, 1.0)
        empty = np.zeros((0, states.shape[1]))
        units = Units(np.zeros((0, GATES), dtype=int), empty, np.zeros(0))
        network = GatedNetwork(units, empty, np.array([low - margin, high + margin]))
        grid, states = grid.regridded(np.full(len(grid), self.substeps or 1.0), self.scheme.steps, states)
        return Iterate(grid, self.scaling, states, network, empty, variances)

    def _out_of_time(self) -> bool:
        self.cut_short = self.deadline.expired
        return self.cut_short


def _rough_noise(grid: TimeGrid) -> np.ndarray:
    """Each state's noise variance, from differences of whichever order best removes the motion."""
    variances = []
    for column in grid.values.T:
        values = column[np.isfinite(column)]
        orders = range(1, min(7, len(values) // 2 + 1))
        sizes = [np.quantile(np.abs(np.diff(values, order)), 0.68) ** 2 / comb(2 * order, order) for order in orders]
        variances.append(min(sizes, default=0.0))
    return np.maximum(variances, LEAST_VARIANCE)
