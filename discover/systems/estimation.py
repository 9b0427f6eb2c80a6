"""From a table to a system of equations: prepare the data, search, and refit the answer to every row."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from discover.network import LearnedSystem, learn
from discover.results import Discovery
from discover.search.candidates import Effort
from discover.search.loop import StructureSearch, search_structures
from discover.settings import MAX_SEARCHED_SAMPLES, MIN_EFFECTIVE_SAMPLE_SIZE
from discover.symbolic import pysr
from discover.symbolic.grammar import Grammar
from discover.symbolic.system import TermSystem
from discover.systems.answer import Answer
from discover.systems.network_comparison import find_states_better_predicted
from discover.systems.summary import build_discovery
from discover.targets.integrated import IntegratedFit, IntegratedTarget
from discover.targets.system import SystemTarget
from discover.targets.variables import Spline, SystemData, SystemVariables
from discover.trajectories.cleaning import remove_outliers, restore_even_times
from discover.trajectories.fitting import SystemFit, fit_system_and_noise
from discover.trajectories.guide import NetworkGuide, compute_sensitivities
from discover.trajectories.hidden import add_hidden_states
from discover.trajectories.mesh import Mesh, MeshTrajectory
from discover.trajectories.observations import NonGaussianSeries
from discover.trajectories.run_levels import smooth_with_run_levels
from discover.trajectories.smoothing import interpolate_trajectory, select_time_axis, smooth
from discover.trajectories.subsampling import subsample_mesh
from dynamics.models.problem import Problem
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from dynamics.runtime.workers import WorkerPool
from dynamics.table import Table

_NETWORK_BUDGET_FRACTION = 0.3
# These bound the memory of the search and of the last fit.
_MAX_SEARCHED_VALUES = 6_000
_MAX_FINAL_SAMPLES, _MAX_FINAL_ENTRIES = 30_000, 300_000  # entries are samples times states squared


def discover_system(
    problem: Problem,
    grammar: Grammar,
    plan: pysr.SearchPlan,
    has_reactions: bool,
    seed: int,
    deadline: Deadline,
    progress: Progress,
    workers: WorkerPool,
) -> Discovery:
    table, model = problem.table, problem.model
    if plan.pysr and (len(model.states) == 1 or not workers.is_parallel):
        pysr.start()  # Julia compiles meanwhile

    def train_network(part: Table, budget_fraction: float = 1.0) -> LearnedSystem:
        return learn(part, seed=seed, budget=deadline.get_remaining_seconds(budget_fraction), progress=progress)

    @cache
    def get_network(budget_fraction: float = _NETWORK_BUDGET_FRACTION) -> LearnedSystem | None:
        """The network is a function of the states alone, and a mechanism does not use it."""
        return None if model.inputs or has_reactions else train_network(table, budget_fraction)

    @cache
    def get_guide() -> NetworkGuide | None:
        return _build_guide(get_network(), table, data.spline[0])

    # The matrices are small: more threads only slow them down, and would make the answer depend on the machine.
    with threadpool_limits(1), np.errstate(all="ignore"):
        full_spline, spline, non_gaussian = _prepare_splines(select_time_axis(build_mesh(problem)), problem)
        data = SystemData(
            model,
            full_spline,
            spline,
            non_gaussian,
            grammar,
            plan,
            has_reactions,
            seed,
            get_guide,
            deadline,
            progress,
            workers,
        )
        original = _search_without_outliers(data, problem)
        answer = _build_answer(search_structures(original))
        network = None
        with deadline.stop_on_timeout():
            answer = _refit_to_table(answer)
            network = get_network()
        if network is None and deadline.stopped:
            network = get_network(0.0)
        if network and isinstance(answer.fit, IntegratedFit) and not deadline.stopped:
            is_network_better = find_states_better_predicted(answer.fit, problem, train_network)
            if is_network_better.any() and answer.target.variables.hidden:  # the measured states suffice for it
                approximation = original.target.build_approximation(original.rank_candidates())
                assert approximation is not None
                answer = _build_answer(search_structures(StructureSearch(approximation, deadline)))
            answer = replace(answer, is_network_better=is_network_better)
        return build_discovery(answer, problem, network)


def build_mesh(problem: Problem) -> Mesh:
    given = problem.table.times_by_run
    restored = [restore_even_times(times) for times in given]
    inputs = [
        [replace(signal, times=np.interp(signal.times, old, new)) for signal in run.inputs]
        for run, old, new in zip(problem.runs, given, restored, strict=True)
    ]
    return Mesh.from_table(np.concatenate(restored), problem.table.run_index, problem.data, inputs)


def _prepare_splines(mesh: Mesh, problem: Problem) -> tuple[Spline, Spline, NonGaussianSeries | None]:
    """Return the splines of the whole table and of the part to be searched, and any series that are not Gaussian."""
    is_censored = np.column_stack([series.is_censored for series in problem.series])
    max_count = min(MAX_SEARCHED_SAMPLES, _MAX_SEARCHED_VALUES // len(mesh.scale))
    if len(mesh.times) > max_count:
        # Rows will be averaged. A mean of counts is nearly Gaussian, and a limit cannot enter a mean.
        full_spline = smooth_with_run_levels(replace(mesh, values=np.where(is_censored, np.nan, mesh.values)))
        return full_spline, smooth(subsample_mesh(full_spline[0], max_count)), None
    spline = smooth_with_run_levels(mesh)
    series = NonGaussianSeries.from_spline(spline[0], is_censored)
    if not series.states:
        return spline, spline, None
    return spline, series.linearize(*spline), series


def _search_without_outliers(data: SystemData, problem: Problem) -> StructureSearch:
    """Search again without a few outliers, if the best system then leaves only noise."""
    target = SystemTarget(SystemVariables(data), _search_early_rows(data))
    search = StructureSearch(target, data.deadline, data.progress)
    with data.deadline.stop_on_timeout():
        if data.plan.builtin:
            search.run(Effort.RECOMBINE, max_round_count=1)
            _search_from_network(search, target)
        search.run(Effort.COMPOSE if data.plan.builtin else Effort.PYSR)
        fit = search.incumbent.fit
        if (mesh := remove_outliers(data.full_spline[0].mesh, fit)) is not None:
            full_spline, spline, non_gaussian = _prepare_splines(mesh, problem)
            cleaned_data = replace(data, full_spline=full_spline, spline=spline, non_gaussian=non_gaussian)
            cleaned = StructureSearch(
                SystemTarget(SystemVariables(cleaned_data), [fit.system]), data.deadline, data.progress
            )
            cleaned.run(Effort.SCREEN)
            if not cleaned.incumbent.fit.is_autocorrelated.any():
                cleaned.run(Effort.COMPOSE)
            if not cleaned.incumbent.lack_of_fit.any():
                search = cleaned
    return search


def _search_early_rows(data: SystemData) -> list[TermSystem]:
    """Return a system for the earlier part of log-spaced rows, found by extending that part a little at a time.

    Over a step much longer than its time scale, a fast term cannot be proposed, since it multiplies the noise. Once
    it has been found on the short steps, the implicit steps keep it stable on the long ones.
    """
    mesh = data.spline[0].mesh
    seeds: list[TermSystem] = []
    if mesh.time_offset == math.inf or not data.plan.builtin:
        return []
    elapsed = mesh.times - mesh.times[np.searchsorted(mesh.runs, mesh.runs)]
    with data.deadline.stop_on_timeout():
        for horizon in np.geomspace(
            mesh.time_offset, elapsed.max(), 1 + int(np.log10(elapsed.max() / mesh.time_offset))
        )[2:-1]:
            part = mesh.select_nodes(np.flatnonzero(elapsed <= horizon))
            if part.is_measured.sum(axis=0).min() >= MIN_EFFECTIVE_SAMPLE_SIZE * part.is_start.sum():
                variables = SystemVariables(replace(data, spline=smooth(part), non_gaussian=None))
                search = StructureSearch(SystemTarget(variables, seeds), data.deadline)
                search.run(Effort.RECOMBINE, max_round_count=2)
                seeds = [candidate.structure for candidate in search.rank_candidates()[:2]]
    return seeds


def _search_from_network(search: StructureSearch, target: SystemTarget) -> None:
    """If the proposals from the spline leave a pattern, propose from the network, which follows faster variation."""
    if search.incumbent.lack_of_fit.any() and (guide := target.variables.data.get_guide()):
        restart = StructureSearch(
            SystemTarget(target.variables, start=(guide.trajectory, guide.noise)), search.deadline
        )
        restart.run(Effort.RECOMBINE, max_round_count=1)
        search.add_candidate(restart.incumbent)


def _build_answer(search: StructureSearch) -> Answer:
    target, ranked = search.target, search.rank_candidates()
    fit = target.finalize_fit(ranked[0]) if isinstance(target, IntegratedTarget) else ranked[0].fit
    assert isinstance(target, SystemTarget | IntegratedTarget)
    return Answer(
        target, ranked, fit, target.variables.data.full_spline, np.zeros(len(target.variables.data.model.states), bool)
    )


def _refit_to_table(answer: Answer) -> Answer:
    """Refit an exact answer that was found on a subsample to more rows, which may hold outliers too."""
    data = answer.target.variables.data
    if (
        isinstance(answer.fit, IntegratedFit)
        or data.spline[0].mesh.sample_count == data.full_spline[0].mesh.sample_count
    ):
        return answer
    data.progress("Refitting to all rows", 0.0)
    if (fit := _fit_many_rows(answer, data.full_spline[0])) is None:
        return answer
    if cleaned_mesh := remove_outliers(data.full_spline[0].mesh, fit):
        cleaned_spline = smooth_with_run_levels(cleaned_mesh)
        cleaned_fit = _fit_many_rows(answer, cleaned_spline[0])
        if cleaned_fit and not cleaned_fit.lack_of_fit.any():
            return replace(answer, fit=cleaned_fit, full_spline=cleaned_spline)
    return replace(answer, fit=fit)


def _fit_many_rows(answer: Answer, spline: MeshTrajectory) -> SystemFit | None:
    variables = answer.target.variables
    max_count = min(_MAX_FINAL_ENTRIES // variables.state_count**2, _MAX_FINAL_SAMPLES)
    mesh = subsample_mesh(spline, max(max_count, 2 * variables.spline[0].mesh.sample_count))
    trajectory, noise = add_hidden_states(*smooth(mesh), variables.hidden)
    variables.data.deadline.check()
    return fit_system_and_noise(answer.fit.system, trajectory, noise.with_levels(answer.fit.noise.components.levels))


def _build_guide(network: LearnedSystem | None, table: Table, spline: MeshTrajectory) -> NetworkGuide | None:
    """Return None unless the network covers every run."""
    if network is None or [trajectory.run for trajectory in network.trajectories] != list(table.run_names):
        return None
    curves = {index: (run.times, run.states, run.slopes) for index, run in enumerate(network.trajectories)}
    levels = np.array([network.noise.additive, network.noise.proportional]) ** 2
    return NetworkGuide(
        *interpolate_trajectory(spline.mesh, curves, levels), compute_sensitivities(network, spline.nodes)
    )
