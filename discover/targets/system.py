"""Systems of differential equations, scored by a Kalman filter whose process noise stands for omitted terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from discover.proposal.pysr_terms import PysrTerms, search_with_pysr
from discover.search.assessment import is_flexible
from discover.search.candidates import Effort, Move, compute_small_sample_correction
from discover.settings import (
    MAX_STATES_WITH_HIDDEN,
    MAX_UNEXPLAINED_FRACTION,
    MIN_TRUSTED_SAMPLE_COUNT,
    PYSR_SECONDS,
    RESTART_GAIN,
)
from discover.symbolic.system import TermSystem
from discover.targets.integrated import IntegratedTarget
from discover.targets.variables import Spline, SystemCandidate, SystemTargetBase, SystemVariables
from discover.trajectories.fitting import SystemFit, fit_system, fit_system_and_noise
from discover.trajectories.hidden import HiddenState, list_hidden_pools
from discover.trajectories.mesh import MeshTrajectory
from discover.trajectories.simulation import is_bounded
from dynamics.errors import FitError
from pinn.solvers.state_space import FilterNoise


class SystemTarget(SystemTargetBase):
    """Process noise lets wrong equations follow the data, so that each proposal starts from a good trajectory.

    The search starts from `seeds`, and from the system in which nothing changes but by chance. Their trajectory
    is `start`, by default the spline.
    """

    def __init__(self, variables: SystemVariables, seeds: Sequence[TermSystem] = (), start: Spline | None = None):
        super().__init__(variables)
        self._seeds, self._start = seeds, start or variables.spline

    def list_initial_candidates(self) -> Sequence[SystemCandidate]:
        trajectory, noise = self._start
        null_fit = self._fit_with_noise(self.variables.null_system, trajectory, noise)
        if null_fit is None:
            raise FitError("No equations could be fitted to these numbers. Check the table for outliers.")
        self.random_walk_cost = null_fit.cost
        # A spline's derivatives are better than a random walk's, so the first proposals come from the spline.
        null = replace(self._build_candidate(null_fit), fit=replace(null_fit, trajectory=trajectory, noise=noise))
        fits = (self._fit_with_noise(system, trajectory, noise) for system in self._seeds)
        return [null, *(self._build_candidate(fit) for fit in fits if fit)]

    def list_moves(self, base: SystemCandidate, restart_count: int) -> Iterator[Sequence[Move]]:
        """A start other than the spline is for a spline that is too smooth, which shared fluxes cannot correct."""
        batches = super().list_moves(base, restart_count)
        if self._start is self.variables.spline:
            return batches
        return ([move for move in batch if move.effort != Effort.SHARE] for batch in batches)

    def compute_length(self, structure: TermSystem) -> float:
        return self.proposer.compute_length(structure) + self.variables.compute_extension_length(structure)

    def _build_candidate(self, fit: SystemFit) -> SystemCandidate:
        mesh = fit.trajectory.mesh
        # The initial states are integrated out, so they take their share of the data without being parameters.
        free_count = self.measurement_count - int(mesh.is_measured[mesh.is_start].sum())
        correction = compute_small_sample_correction(fit.system.parameter_count - len(mesh.links), free_count)
        return SystemCandidate(fit.system, fit, fit.cost, self.compute_length(fit.system) + correction, fit.lack_of_fit)

    def fit_structures(
        self, structures: Sequence[TermSystem], warm_start: SystemCandidate, max_costs: Sequence[float]
    ) -> Iterator[SystemCandidate | None]:
        start = warm_start.fit
        tasks = [
            partial(fit_system, system, start.trajectory, start.noise, max_cost=max_cost)
            for system, max_cost in zip(structures, max_costs, strict=True)
        ]
        for fit in self.proposer.workers.run_in_order(tasks):
            yield self._build_candidate(fit) if fit else None

    def _fit_with_noise(self, system: TermSystem, trajectory: MeshTrajectory, noise: FilterNoise) -> SystemFit | None:
        fit, series = fit_system_and_noise(system, trajectory, noise), self.variables.data.non_gaussian
        for _ in range(2 if series else 0):
            if fit and series:
                fit = fit_system_and_noise(fit.system, *series.linearize(fit.trajectory, fit.noise), restarts=False)
        return fit

    def refine_candidate(self, candidate: SystemCandidate) -> SystemCandidate:
        old = candidate.fit
        fit = self._fit_with_noise(old.system, old.trajectory, old.rescale_noise())
        if fit is None:
            return candidate
        # On nearly exact data, the noise has more decades to fall than one estimate covers.
        while fit.lack_of_fit.any() and _is_nearly_exact(fit):
            again = self._fit_with_noise(fit.system, fit.trajectory, fit.noise)
            if again is None or not again.cost < fit.cost - RESTART_GAIN:
                break
            fit = again
        # Estimating the noise afresh can end at a worse optimum. A finer mesh is more exact, whatever its cost.
        mesh, old_mesh = fit.trajectory.mesh, old.trajectory.mesh
        is_same_likelihood = len(mesh.times) == len(old_mesh.times) and mesh.cost_offset == old_mesh.cost_offset
        is_worse = fit.cost > old.cost and fit.lack_of_fit.sum() >= old.lack_of_fit.sum()
        return candidate if is_same_likelihood and is_worse else self._build_candidate(fit)

    def list_pysr_searches(self, base: SystemCandidate, moves: Sequence[Move]) -> Sequence[Callable[[], PysrTerms]]:
        """PySR sees the network's derivatives if there is one, and only the variables on which those depend."""
        data, is_first = self.variables.data, moves[0].context is not None
        guide = data.get_guide() if is_first or self.proposer.plan.builtin else None
        trajectory, noise = (guide.trajectory, guide.noise) if guide else (base.fit.trajectory, base.fit.noise)
        is_moving = np.repeat(trajectory.mesh.steps > 0, 3)
        points, derivatives = trajectory.points[:, is_moving].T, trajectory.derivatives.reshape(len(is_moving), -1)
        variances = noise.measurement_variances + noise.measurement_variances.mean(axis=0)
        weights, searches = np.repeat(1 / variances, 3, axis=0)[is_moving], []
        for slot in (move.slot for move in moves if move.slot is not None and self.space.variables):
            variables, target = self.space.variables, derivatives[is_moving, slot]
            if network_guide := data.get_guide():
                variables = network_guide.select_variables(slot, variables, is_strict=is_first)
            arguments = points, target, weights[:, slot], self.space.symbols, variables, PYSR_SECONDS
            searches.append(partial(search_with_pysr, *arguments, data.seed + (not is_first), self.deadline))
            # Noise takes a tenth of the derivatives across zero, even if the law has one sign.
            has_one_sign = max(np.mean(target > 0), np.mean(target < 0)) > 0.9
            if (
                has_one_sign
                and not is_first
                and (base.lack_of_fit[slot] or is_flexible(base.structure.equations[slot]))
            ):
                searches.append(partial(searches[-1], is_inverted=True))
        data.progress("Searching with PySR", 0.0)
        return searches

    def list_extensions(self, incumbent: SystemCandidate) -> Iterator[SystemTarget]:
        """Yield a second-order law and time, and after a second-order law, other states that may drive its parent."""
        variables, data = self.variables, self.variables.data
        if not data.plan.builtin or data.has_reactions or variables.admits_time:
            return
        if variables.hidden:
            if len(variables.hidden) == 1 and variables.hidden[0].is_velocity:
                for pool in list_hidden_pools(variables.hidden[0].parent, variables.spline[0], incumbent.structure):
                    yield SystemTarget(SystemVariables(data, [pool]))
            return
        slots = sorted(self.proposer.slots, key=incumbent.fit.compute_unexplained_fraction, reverse=True)
        if incumbent.lack_of_fit.any():
            slots = [slot for slot in slots if incumbent.lack_of_fit[slot]]
        if len(self.proposer.slots) <= (MAX_STATES_WITH_HIDDEN if incumbent.lack_of_fit.any() else 1):
            yield SystemTarget(SystemVariables(data, [HiddenState(slots[0])]))
            if len(slots) > 1 and incumbent.lack_of_fit.any():
                yield SystemTarget(SystemVariables(data, [HiddenState(slot) for slot in sorted(slots)]))
        if (
            incumbent.lack_of_fit.any()
            and data.grammar.time == "auto"
            and self.space.state_count not in self.space.variables
        ):
            yield SystemTarget(SystemVariables(data, admits_time=True), [incumbent.structure])

    def build_approximation(self, ranked: Sequence[SystemCandidate]) -> IntegratedTarget:
        return IntegratedTarget.from_exact_search(self.variables, ranked, self.random_walk_cost)

    def refit_approximation(self, approximate: SystemCandidate) -> SystemCandidate | None:
        if self.sample_count < MIN_TRUSTED_SAMPLE_COUNT:
            return None
        start, spline = approximate.fit, self.variables.spline
        has_same_segments = start.trajectory.mesh.is_start.sum() == spline[0].mesh.is_start.sum()
        fit = self._fit_with_noise(start.system, *((start.trajectory, start.noise) if has_same_segments else spline))
        return self._build_candidate(fit) if fit else None

    def should_approximate(self, exact: SystemCandidate, approximate: Any) -> bool:
        if not exact.lack_of_fit.any():
            return self.is_much_shorter(approximate, exact)
        # If the integrated law diverges from the data, a law that holds from step to step is more informative.
        has_diverged = approximate.fit.unexplained_fractions.min() > MAX_UNEXPLAINED_FRACTION
        is_null = exact.structure.key == self.variables.null_system.key
        return not has_diverged or is_null or not is_bounded(exact.fit, self.space.symbols)


def _is_nearly_exact(fit: SystemFit) -> bool:
    """Return whether the noise is under a thousandth of each state."""
    return bool((fit.noise.measurement_variances.mean(axis=0) < 1e-6 * fit.trajectory.mesh.scale**2).all())
