"""Systems that are only nearly right, scored by how well their integrated trajectories follow the data.

Process noise lets any law follow the data, even that nothing changes, so here there is none. The residuals are
autocorrelated instead, and the likelihood is tempered to their effective sample size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from discover.proposal.equations import SlotProposals
from discover.proposal.pysr_terms import PysrTerms
from discover.search.assessment import can_become_negative, is_flexible
from discover.search.candidates import (
    Effort,
    Move,
    compute_effective_sample_size,
    compute_gap,
    compute_small_sample_correction,
)
from discover.settings import (
    APPROXIMATION_MARGIN,
    CROSSINGS_PER_SEGMENT,
    FLEXIBLE_COUNT,
    MAX_ALTERNATIVE_COUNT,
    MAX_SCORE_GAP,
    MAX_STATES_WITH_HIDDEN,
    MAX_UNEXPLAINED_FRACTION,
    MIN_EFFECTIVE_SAMPLE_SIZE,
    MIN_PATTERN_Z_SCORE,
    MIN_TRUSTED_SAMPLE_COUNT,
    NEGLIGIBLE_ERROR,
)
from discover.symbolic import priors
from discover.symbolic.system import TermSystem
from discover.symbolic.terms import Term, count_constants, is_quadratic
from discover.targets.variables import SystemCandidate, SystemTargetBase, SystemVariables
from discover.trajectories.fitting import SystemFit, fit_system, fit_system_and_noise
from discover.trajectories.mesh import MeshTrajectory, build_noise
from discover.trajectories.right_hand_side import linearize_system
from discover.trajectories.simulation import is_bounded
from dynamics.observation.variance_components import ADDITIVE, build_additive_levels
from pinn.solvers.state_space import FilterNoise, Trajectory


@dataclass(frozen=True, eq=False)
class IntegratedFit(SystemFit):
    """A fit that is one solution over each segment. Its arrays run over the measured states."""

    @staticmethod
    def from_fit(fit: SystemFit) -> IntegratedFit:
        return IntegratedFit(*(getattr(fit, field.name) for field in fields(fit)))

    @cached_property
    def residuals(self) -> list[np.ndarray]:
        """Weighted by each run's precision, as the fit weights them."""
        mesh = self.trajectory.mesh
        weighted = (mesh.values - self.trajectory.nodes) * np.sqrt(mesh.run_weights)
        return [column[mask] for column, mask in zip(weighted.T, mesh.is_measured.T, strict=True) if mask.any()]

    @cached_property
    def sample_counts(self) -> np.ndarray:
        return np.array([len(residuals) for residuals in self.residuals])

    @cached_property
    def rmses(self) -> np.ndarray:
        return np.array([np.sqrt(np.mean(residuals**2)) for residuals in self.residuals])

    @property
    def fitted_count(self) -> int:
        """Of the parameters and the initial states."""
        mesh = self.trajectory.mesh
        return int(self.system.parameter_count - len(mesh.links) + len(mesh.scale) * mesh.is_start.sum())

    @cached_property
    def error_sds(self) -> np.ndarray:
        """The RMSEs, allowing for what was fitted."""
        dof_fraction = max(1 - self.fitted_count / self.trajectory.mesh.measurement_count, 1e-6)
        min_variances = self.noise.components.min_variances[: len(self.rmses)]
        return np.asarray(np.sqrt((self.rmses**2 + min_variances) / dof_fraction))

    @cached_property
    def autocorrelations(self) -> np.ndarray:
        return np.array([values[1:] @ values[:-1] / (values @ values + 1e-300) for values in self.residuals])

    @property
    def has_pattern(self) -> np.ndarray:
        return np.asarray(self.autocorrelations * np.sqrt(self.sample_counts) > MIN_PATTERN_Z_SCORE)

    @property
    def effective_sample_size(self) -> float:
        segment_count = int(self.trajectory.mesh.is_start.sum())
        return float(compute_effective_sample_size(self.sample_counts, self.autocorrelations, segment_count).sum())

    @property
    def unexplained_fractions(self) -> np.ndarray:
        """The RMSEs over the root mean squares of the variation within runs."""
        mesh, count = self.trajectory.mesh, len(self.residuals)
        runs = mesh.split_by_run(mesh.values[:, :count])
        deviations = np.vstack([run - np.nansum(run, 0) / np.isfinite(run).sum(0).clip(1) for run in runs])
        deviations *= np.sqrt(mesh.run_weights[:, :count])
        return np.asarray(self.rmses / (np.sqrt(np.nanmean(deviations**2, axis=0)) + 1e-300))

    def is_resolved(self) -> bool:
        """A law far too stiff for its steps can follow any data, by the collocation's own error."""
        errors = linearize_system(self.system, self.trajectory).estimate_truncation_errors()[:, : len(self.rmses)]
        return bool(np.isfinite(self.error_sds).all() and (np.linalg.norm(errors, axis=0) < self.error_sds).all())


class IntegratedTarget(SystemTargetBase):
    """Laws are integrated over each segment of `trajectory`. Only the equations at `slots` are proposed anew.

    Errors below `min_sds` are no reason to prefer a law, and one longer than `max_length` is not considered,
    unless it is the first of `seeds`.
    """

    is_approximate, adapts_noise = True, False

    def __init__(
        self,
        variables: SystemVariables,
        trajectory: MeshTrajectory,
        seeds: Sequence[TermSystem],
        slots: Sequence[int],
        min_sds: np.ndarray,
        random_walk_cost: float,
        max_length: float = math.inf,
    ):
        super().__init__(variables)
        self._trajectory, self._seeds, self._slots, self._min_sds = trajectory, seeds, slots, min_sds
        self._random_walk_cost, self._max_length = random_walk_cost, max_length
        variances = variables.spline[1].measurement_variances.mean(axis=0) + 0.01 * trajectory.nodes.var(axis=0)
        self._noise = build_noise(trajectory, build_additive_levels(variances), np.zeros(len(variances)))

    @staticmethod
    def from_exact_search(
        variables: SystemVariables, ranked: Sequence[SystemCandidate], random_walk_cost: float
    ) -> IntegratedTarget:
        """Start from the best of `ranked`, and in a small system also from short laws proposed on the spline."""
        spline, best, slots = variables.spline[0], ranked[0], variables.proposer.slots
        # Steps are kept short beside the variation, or a stiff law could fit by the collocation's own error.
        changes = (
            np.abs(spline.derivatives).max(axis=1) * spline.mesh.steps[:, None] / (spline.nodes.std(axis=0) + 1e-300)
        )
        substep_counts = np.ceil(np.nan_to_num(2 * changes.max(axis=1))).clip(1, 4).astype(int)
        trajectory, cuts = spline.split_steps(substep_counts), _find_segment_starts(spline)
        if len(cuts):
            trajectory = _split_segments(trajectory, cuts)
        elif not best.lack_of_fit.any():  # a stiff law converges only from near its own trajectory
            trajectory = best.fit.trajectory
        deviations = np.vstack(
            [nodes - nodes.mean(axis=0) for nodes in trajectory.mesh.split_by_segment(trajectory.nodes)]
        )
        # What no formula removes is partly the sensors' own error.
        min_sds = (
            NEGLIGIBLE_ERROR * deviations.std(axis=0)[spline.mesh.is_measured.any(axis=0)] * best.lack_of_fit.any()
        )
        is_small = variables.state_count < MAX_STATES_WITH_HIDDEN
        if not is_small:
            slots = [slot for slot in slots if best.lack_of_fit[slot] or is_flexible(best.structure.equations[slot])]
        best_by_size = {candidate.structure.parameter_count: candidate for candidate in reversed(ranked)}
        smaller = [best_by_size[size] for size in sorted(best_by_size) if size < best.structure.parameter_count]
        seeds = [candidate.structure for candidate in (*ranked[:FLEXIBLE_COUNT], *smaller[-MAX_ALTERNATIVE_COUNT:])]
        is_trusted = not best.lack_of_fit.any() and spline.mesh.sample_count >= MIN_TRUSTED_SAMPLE_COUNT
        max_length = best.length - APPROXIMATION_MARGIN if is_trusted else math.inf
        target = IntegratedTarget(variables, trajectory, seeds, slots, min_sds, random_walk_cost, max_length)
        if is_small and not variables.data.has_reactions:
            seeds += target._propose_short_laws(best)
        return target

    def _propose_short_laws(self, template: SystemCandidate) -> Iterator[TermSystem]:
        """Yield the best proposals of each size and degree, in all equations at once, as an oscillator needs them."""
        null, (trajectory, noise) = self.variables.null_system, self.variables.spline
        fit = replace(template.fit, system=null, trajectory=trajectory, noise=noise)
        tempering = min(MIN_EFFECTIVE_SAMPLE_SIZE / self.sample_count, 1.0) ** 0.5
        near = self.build_neighbourhood(replace(template, structure=null, fit=fit), tempering)
        results: list[SlotProposals] = self.proposer.propose_slots(near, self.proposer.slots, Effort.RECOMBINE)
        for size, is_polynomial in itertools.product(range(1, FLEXIBLE_COUNT), (True, False)):
            system = null
            for slot, result in zip(self.proposer.slots, results, strict=True):
                proposals = [item for item in result.proposals if len(item.equation) <= size]
                if is_polynomial:
                    proposals = [item for item in proposals if all(map(is_quadratic, item.equation))]
                if best := min(proposals, key=lambda proposal: proposal.cost, default=None):
                    system = system.replace_equation(slot, best.equation, best.constants)
            yield system

    def list_initial_candidates(self) -> Sequence[SystemCandidate]:
        systems = {system.key: system for system in reversed([self.variables.null_system, *self._seeds])}
        return list(filter(None, self._fit_systems(systems.values(), self._trajectory, self._noise)))

    def list_moves(self, base: SystemCandidate, restart_count: int) -> Iterator[Sequence[Move]]:
        key = base.structure.key
        yield [Move(Effort.SIMPLIFY, context=key)]
        if self.variables.data.has_reactions or all(map(is_quadratic, base.structure.terms)):
            yield [Move(Effort.SHARE, context=key)]
        if self.variables.data.has_reactions:
            yield [Move(Effort.SCREEN, context=key)]
        else:
            yield [Move(Effort.RECOMBINE, slot, key) for slot in self._slots]
            if self._max_length == math.inf:  # otherwise the exact search has seen the short laws
                yield [Move(Effort.COMPOSE, slot) for slot in self._slots]

    def list_pysr_searches(self, base: SystemCandidate, moves: Sequence[Move]) -> Sequence[Callable[[], PysrTerms]]:
        return []

    def compute_length(self, structure: TermSystem) -> float:
        """A state's growth or decay by itself is where every textbook starts, so it is shorter than other terms.

        That holds for two of its constants if the state stands alone, and otherwise for one.
        """
        space, length = self.space, self.variables.compute_extension_length(structure)
        if self.variables.data.has_reactions:
            return length + self.proposer.compute_length(structure)
        length += space.compute_approximate_length(structure)
        for slot in self.proposer.slots:
            terms = [term for term in structure.equations[slot] if _depends_only_on(term, slot)]
            lengths = [space.term_length] * len(terms) + [space.constant_length] * (count_constants(terms) - len(terms))
            discounted = lengths[: 2 if len(self.proposer.slots) == 1 else 1]
            length -= sum(discounted) - priors.TEXTBOOK_CONSTANT * len(discounted)
            form_length = min(sum(space.compute_form_length(term, slot) for term in terms), priors.TEXTBOOK_FORM)
            length -= (priors.APPROXIMATE_FORM_WEIGHT - priors.TEXTBOOK_FORM_WEIGHT) * form_length
            if can_become_negative(structure, slot, self._probe_points):
                length += priors.NEGATIVE_AMOUNT
        return length

    @cached_property
    def _probe_points(self) -> np.ndarray:
        points = self._trajectory.points
        return np.column_stack([points[:, :: 1 + points.shape[1] // 50], *points.T[points.argmin(axis=1)]])

    def fit_structures(
        self, structures: Sequence[TermSystem], warm_start: SystemCandidate, max_costs: Sequence[float]
    ) -> Iterator[SystemCandidate | None]:
        return self._fit_systems(structures, warm_start.fit.trajectory, warm_start.fit.noise)

    def _fit_systems(
        self, systems: Iterable[TermSystem], trajectory: MeshTrajectory, noise: FilterNoise
    ) -> Iterator[SystemCandidate | None]:
        for system in systems:
            is_required = system.key in (self.variables.null_system.key, self._seeds[0].key)
            if self.compute_length(system) > self._max_length and not is_required:
                continue
            fit = fit_system(system, trajectory, noise, max_step_count=20)
            integrated = IntegratedFit.from_fit(fit) if fit else None
            yield self._build_candidate(integrated) if integrated and integrated.is_resolved() else None

    def _build_candidate(self, fit: IntegratedFit) -> SystemCandidate:
        sds, levels = np.maximum(fit.error_sds, self._min_sds), fit.noise.components.levels.copy()
        levels[ADDITIVE, : len(sds)] = sds**2  # for the fits that start from this one
        lack_of_fit = np.ones(self.variables.state_count, bool)
        lack_of_fit[: len(sds)] = fit.has_pattern
        correction = compute_small_sample_correction(max(fit.fitted_count - 2, 0), self.measurement_count - 2)
        return SystemCandidate(
            structure=fit.system,
            fit=replace(fit, noise=fit.noise.with_levels(levels)),
            cost=float(fit.sample_counts @ np.log(sds)),
            length=self.compute_length(fit.system) + correction,
            lack_of_fit=lack_of_fit,
            tempering=fit.effective_sample_size / self.measurement_count,
        )

    def refine_candidate(self, candidate: SystemCandidate) -> SystemCandidate | None:
        return candidate if is_bounded(candidate.fit, self.space.symbols) else None

    def build_approximation(self, ranked: Sequence[SystemCandidate]) -> IntegratedTarget | None:
        """Return the target over whole runs, if the best law keeps the phase. Slow damping shows only there."""
        best, mesh = ranked[0].fit, self._trajectory.mesh
        is_start = np.isin(mesh.rows, self.variables.spline[0].mesh.rows[self.variables.spline[0].mesh.is_start])
        if is_start.sum() == mesh.is_start.sum():
            return None
        spline = self.variables.spline[0].split_steps(np.diff(np.flatnonzero(np.r_[mesh.rows >= 0, True])))
        trajectory = replace(spline, nodes=best.trajectory.nodes)
        close = [item for item in ranked[:MAX_ALTERNATIVE_COUNT] if compute_gap(item, ranked[0]) < MAX_SCORE_GAP]
        seeds = [candidate.structure for candidate in close]
        target = IntegratedTarget(self.variables, trajectory, seeds, self._slots, self._min_sds, self._random_walk_cost)
        (candidate,) = target._fit_systems([best.system], trajectory, target._noise)
        if candidate is None or not isinstance(fit := candidate.fit, IntegratedFit):
            return None
        return target if (fit.unexplained_fractions < MAX_UNEXPLAINED_FRACTION).all() else None

    def finalize_fit(self, candidate: SystemCandidate) -> IntegratedFit:
        """Return the fit under its own noise, with errors as wide as its effective sample size says."""
        fit = IntegratedFit.from_fit(candidate.fit)
        if refit := fit_system_and_noise(fit.system, fit.trajectory, fit.noise, restarts=False):
            refit = IntegratedFit.from_fit(refit)
            # Estimating the noise can only lower the cost, so a rise shows an unconverged trajectory.
            has_converged = refit.cost < fit.cost + MAX_SCORE_GAP
            if (
                has_converged
                and (refit.error_sds < 1.3 * fit.error_sds).all()
                and is_bounded(refit, self.space.symbols)
            ):
                fit = refit
        return replace(fit, covariance=fit.covariance * self.measurement_count / fit.effective_sample_size)

    def matches_random_walk(self, candidate: SystemCandidate) -> bool:
        """Return whether a random walk explains the data as well. Some short law follows most walks fairly closely."""
        fit = fit_system_and_noise(candidate.structure, *self.variables.spline)
        return bool(fit and self._random_walk_cost - fit.cost < candidate.length)


def _depends_only_on(term: Term, variable: int) -> bool:
    has_other_factor = any(factor.variables != (variable,) for factor in term.factors)
    return not has_other_factor and term.powers[variable] == sum(map(abs, term.powers))


def _split_segments(trajectory: MeshTrajectory, rows: np.ndarray) -> MeshTrajectory:
    """Return `trajectory` with a new segment at each of the table's `rows`."""
    is_start = trajectory.mesh.is_start | np.isin(trajectory.mesh.rows, rows)
    stages = np.where(np.roll(is_start, -1)[:, None, None], trajectory.nodes[:, None], trajectory.stages)
    return Trajectory(replace(trajectory.mesh, is_start=is_start), trajectory.nodes, stages, trajectory.derivatives)


def _find_segment_starts(spline: MeshTrajectory) -> np.ndarray:
    """Return the rows at which runs are cut, so that no segment holds more than a few crossings of the mean."""
    mesh, rows = spline.mesh, []
    signals = np.vstack([spline.nodes.T[mesh.is_measured.any(axis=0)], mesh.evaluate_exogenous(mesh.times)[1:]])
    for nodes in mesh.split_by_segment(np.arange(len(spline.nodes))):
        crossing_count = max(int(np.count_nonzero(np.diff(signal > signal.mean()))) for signal in signals[:, nodes])
        count = min(crossing_count // CROSSINGS_PER_SEGMENT, int(len(nodes) / (MIN_EFFECTIVE_SAMPLE_SIZE + 2)))
        if crossing_count > CROSSINGS_PER_SEGMENT:  # with a hundred rows, each half cycle is a test of its own
            count = max(count, min(crossing_count, len(nodes) // 100))
        rows += [mesh.rows[part[0]] for part in np.array_split(nodes, max(count, 1))[1:]]
    return np.array(rows, int)
