"""States that were not measured. Each is known only through the measured state that it drives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from discover.symbolic.system import Flux, TermSystem
from discover.symbolic.terms import Term, build_unit_powers
from discover.trajectories.mesh import MeshTrajectory, build_noise
from dynamics.observation.variance_components import build_additive_levels
from pinn.solvers.state_space import STAGE_FRACTIONS, FilterNoise, Trajectory

# Quadratic coefficients, in the fraction of a step, from the values at its three stages.
_QUADRATIC = np.linalg.inv(np.vander(STAGE_FRACTIONS, increasing=True))


@dataclass(frozen=True)
class HiddenState:
    """A state h with x' = h + `decay` x, or with x' = h x if it `is_per_capita`, where x is the measured `parent`.

    The coefficient of h is 1, which fixes a scale that the data cannot.
    """

    parent: int
    decay: float = 0.0
    is_per_capita: bool = False

    @property
    def is_velocity(self) -> bool:
        return not (self.decay or self.is_per_capita)

    def evaluate(self, parent_values: np.ndarray, parent_derivatives: np.ndarray) -> np.ndarray:
        if self.is_per_capita:
            return np.asarray(parent_derivatives / parent_values)
        return parent_derivatives - self.decay * parent_values

    def build_link(self, index: int, variable_count: int) -> Flux:
        """Return the flux by which this state, at `index`, drives its parent."""
        variables = (index, self.parent) if self.is_per_capita else (index,)
        return Flux.from_slot(Term(build_unit_powers(variable_count, *variables)), self.parent)


def build_null_system(hidden: Sequence[HiddenState], state_count: int, variable_count: int) -> TermSystem:
    """Return the system that has only the links of the `hidden` states, which are the last of `state_count`."""
    fluxes = []
    for index, state in enumerate(hidden, state_count - len(hidden)):
        fluxes.append((state.build_link(index, variable_count), 1.0))
        if state.decay:
            term = Term(build_unit_powers(variable_count, state.parent))
            fluxes.append((Flux.from_slot(term, state.parent), state.decay))
    return TermSystem.from_fluxes(fluxes, {}, state_count)


def add_hidden_states(
    trajectory: MeshTrajectory, noise: FilterNoise, hidden: Sequence[HiddenState]
) -> tuple[MeshTrajectory, FilterNoise]:
    """Return a smoother's trajectory and noise, with the `hidden` states computed from its derivatives."""
    if not hidden:
        return trajectory, noise
    mesh, parents = trajectory.mesh, [state.parent for state in hidden]
    stages = np.stack(
        [
            state.evaluate(trajectory.stages[..., state.parent], trajectory.derivatives[..., state.parent])
            for state in hidden
        ],
        -1,
    )
    quadratics, is_last = _QUADRATIC @ stages, mesh.steps == 0
    nodes = np.where(is_last[:, None], np.roll(quadratics.sum(axis=1), 1, axis=0), quadratics[:, 0])
    stages[is_last] = nodes[is_last, None]
    derivatives = quadratics[:, 1:2] + 2 * STAGE_FRACTIONS[:, None] * quadratics[:, 2:]
    derivatives /= np.where(is_last, np.inf, mesh.steps)[:, None, None]
    scale, count = np.sqrt(np.mean(nodes**2, axis=0)) + 1e-300, len(mesh.scale)
    variable_count = len(trajectory.points) + len(hidden)
    extended = replace(
        mesh,
        values=np.hstack([mesh.values, np.full(nodes.shape, np.nan)]),
        counts=np.hstack([mesh.counts, np.ones(nodes.shape)]),
        scale=np.r_[mesh.scale, scale],
        quantisation_variances=np.r_[mesh.quantisation_variances, np.zeros(len(hidden))],
        run_scales=None if mesh.run_scales is None else np.hstack([mesh.run_scales, mesh.run_scales[:, parents]]),
        links={state.parent: state.build_link(index, variable_count) for index, state in enumerate(hidden, count)},
    )
    parts = zip(
        (trajectory.nodes, trajectory.stages, trajectory.derivatives), (nodes, stages, derivatives), strict=True
    )
    # Nothing measures them, but their errors need a scale: they count as being as precise as their parents.
    variances = (noise.measurement_variances.mean(axis=0) / mesh.scale**2)[parents] * scale**2
    trajectory = Trajectory(extended, *(np.concatenate(pair, axis=-1) for pair in parts))
    return trajectory, build_noise(trajectory, np.hstack([noise.components.levels, build_additive_levels(variances)]))


def list_hidden_pools(parent: int, spline: MeshTrajectory, second_order: TermSystem) -> Iterator[HiddenState]:
    """Yield what may drive `parent` in place of its velocity: a growth rate, or a pool that feeds it as it decays.

    If x'' = a x + b x' + ..., the pool h = x' - λx has no x in its own equation where λ² = a + bλ.
    """
    if spline.stages[..., parent].min() > 0:
        yield HiddenState(parent, is_per_capita=True)
    terms = (Term(build_unit_powers(len(spline.points), index)) for index in (second_order.equation_count - 1, parent))
    roots = np.roots([1.0, *(-second_order.equations[-1].get(term, 0.0) for term in terms)])
    if np.isreal(roots).all() and roots.all():
        yield HiddenState(parent, float(roots.real[np.abs(roots).argmin()]))
