"""What a fitted system implies: its conserved totals, and where to start the next run."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import sympy as sp
from scipy.linalg import qr

from discover.search.assessment import build_probe_points
from discover.symbolic.system import TermSystem
from discover.trajectories.fitting import SystemFit
from discover.trajectories.simulation import build_simulated_system, try_simulation
from dynamics.results.ramps import with_ramps
from dynamics.results.record import ConservedTotal
from dynamics.results.system import System, SystemRun

_MAX_DRIFT_VARIANCE = 0.1  # of a conserved total, relative to the noise variance
_MIN_STATE_VARIANCE = 25.0  # within runs, relative to the noise variance: five standard deviations
_DESIGN_SAMPLE_COUNT = 150  # of the next run
_DESIGN_CANDIDATE_COUNT = 25  # starts from which the answer is simulated: so many top-ranked, and so many at random
_DESIGN_FINALIST_COUNT = 4  # starts from which the alternatives are simulated too
_DESIGN_MAX_STEPS = 3000
_DESIGN_MAX_GROWTH = 5.0  # of a state in the next run, relative to its largest fitted magnitude


def find_conserved_totals(
    fit: SystemFit, symbols: Sequence[sp.Symbol], all_runs: Sequence[np.ndarray]
) -> tuple[ConservedTotal, ...]:
    """Return weighted sums of varying states that drift by much less than the noise, with simple weights if possible.

    `all_runs` holds each run's states, shaped (times, states), from which the totals' values are computed.
    """
    mesh = fit.trajectory.mesh
    runs = mesh.split_by_run(fit.trajectory.nodes)
    noise_sds = np.sqrt(fit.noise.measurement_variances.mean(axis=0))
    deviations = np.vstack([run - run.mean(axis=0) for run in runs]) / noise_sds / np.sqrt(len(mesh.times))
    varying = np.flatnonzero((deviations**2).sum(axis=0) > _MIN_STATE_VARIANCE)
    if len(varying) < 2 or len(deviations) - len(runs) < 2 * len(varying):
        return ()
    _, singular_values, directions = np.linalg.svd(deviations[:, varying], full_matrices=False)
    null_space = directions[singular_values**2 < _MAX_DRIFT_VARIANCE]
    if not len(null_space):
        return ()

    def is_conserved(weights: np.ndarray) -> bool:
        scaled = weights * noise_sds[varying]
        return bool(np.sum((deviations[:, varying] @ scaled) ** 2) < _MAX_DRIFT_VARIANCE * scaled @ scaled)

    totals = []
    pivots = qr(null_space, pivoting=True)[2][: len(null_space)]
    for row in np.linalg.solve(null_space[:, pivots], null_space):
        weights = row / noise_sds[varying]
        trimmed = np.where(np.abs(row) > 0.02 * np.abs(row).max(), weights, 0.0)
        weights = trimmed if is_conserved(trimmed) else weights
        weights = weights / weights[np.flatnonzero(weights)[0]]
        fractions = [Fraction(weight).limit_denominator(4) for weight in weights]
        chosen = (
            fractions
            if is_conserved(np.array(fractions, float))
            else [1 if weight == 1 else weight for weight in weights.tolist()]
        )
        formula = sp.Add(
            *(sp.S(weight) * symbols[state] for weight, state in zip(chosen, varying.tolist(), strict=True) if weight)
        )
        values = (float(np.mean(run[:, varying] @ np.array(chosen, float))) for run in all_runs)
        totals.append(ConservedTotal(formula, tuple(values)))
    return tuple(totals)


def suggest_next_start(
    fit: SystemFit, alternatives: Sequence[TermSystem], symbols: Sequence[sp.Symbol]
) -> np.ndarray | None:
    """Return the initial states, at most a little beyond the data, that best separate `alternatives` from the answer.

    Squared distances are in units of the noise, and their logarithms are added so that no alternative is neglected.
    """
    mesh, nodes = fit.trajectory.mesh, fit.trajectory.nodes
    if not alternatives or any(mesh.inputs):  # a driven run is distinguished by its inputs, not by its initial states
        return None
    mean_span, short_step = mesh.span / len(np.unique(mesh.runs)), np.quantile(mesh.steps[mesh.steps > 0], 0.25)
    times = mesh.times[0] + np.linspace(0, min(mean_span, _DESIGN_SAMPLE_COUNT * short_step), _DESIGN_SAMPLE_COUNT + 1)
    typical_run = SystemRun.from_exact_values(times, np.r_[mesh.scale, mesh.scale], {})
    answer, *alternative_systems = (
        with_ramps(build_simulated_system(system, symbols, fit.trajectory.points), typical_run)
        for system in (fit.system, *alternatives)
    )

    def simulate(system: System, start: np.ndarray) -> np.ndarray | None:
        run = SystemRun.from_exact_values(times, np.r_[start, mesh.scale], {})
        return try_simulation(system, run, times, 1e-4, _DESIGN_MAX_STEPS)

    # Screen the starts by the right-hand sides there, and then along the answer's trajectories from them.
    starts = build_probe_points(fit.trajectory.points)[: nodes.shape[1]].T
    ranking = _rank_trajectories(fit, alternatives, times[:1], starts[:, None])
    trajectories, max_magnitudes = [], _DESIGN_MAX_GROWTH * np.abs(nodes).max(axis=0) + 1e-300
    for start in starts[np.union1d(ranking[:_DESIGN_CANDIDATE_COUNT], np.arange(_DESIGN_CANDIDATE_COUNT))]:
        states = simulate(answer, start)
        if states is not None and (np.abs(states) < max_magnitudes).all():
            trajectories.append(states)
    if not trajectories:
        return None

    scores: dict[int, float] = {}
    for index in _rank_trajectories(fit, alternatives, times, np.array(trajectories)):
        states = trajectories[index]
        others = [other for system in alternative_systems if (other := simulate(system, states[0])) is not None]
        if len(others) == len(alternative_systems):
            distances = [
                np.sum((other - states) ** 2 / fit.noise.compute_measurement_variances(states)) for other in others
            ]
            scores[index] = np.log1p(distances).sum()
        if len(scores) == _DESIGN_FINALIST_COUNT:
            break
    return trajectories[max(scores, key=scores.__getitem__)][0] if scores else None


def _rank_trajectories(
    fit: SystemFit, alternatives: Sequence[TermSystem], times: np.ndarray, states: np.ndarray
) -> np.ndarray:
    """Return the indices of the trajectories in `states` (trajectories, times, states), most discriminating first.

    An alternative's distance from the answer is approximated by the cumulative difference of their right-hand sides.
    """
    points = np.vstack([states.reshape(-1, states.shape[2]).T, np.tile(times, len(states))])
    scores = np.zeros(len(states))
    with np.errstate(all="ignore"):
        derivatives, variances = fit.system.evaluate(points), fit.noise.compute_measurement_variances(states)
        for alternative in alternatives:
            differences = (alternative.evaluate(points) - derivatives).T.reshape(states.shape).cumsum(axis=1)
            scores += np.log((differences**2 / variances).sum(axis=(1, 2)) + 1e-300)
    return np.argsort(-scores)  # NaN sorts last
