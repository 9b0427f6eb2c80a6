"""The answer of a search as a `Discovery`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from discover.network import LearnedSystem
from discover.proposal.fluxes import split_reaction
from discover.results import Discovery, Law, NoiseLevel
from discover.search.assessment import Alternative
from discover.search.front import build_front
from discover.settings import MAX_ALTERNATIVE_COUNT, MAX_SCORE_GAP
from discover.symbolic.naming import NamedSystem
from discover.symbolic.system import Flux, TermSystem
from discover.systems.advice import find_conserved_totals, suggest_next_start
from discover.systems.answer import Answer, is_constant_in_runs
from discover.systems.fallback import build_network_system
from discover.systems.maps import describe_map
from discover.targets.integrated import IntegratedFit
from discover.trajectories.fitting import SystemFit
from discover.trajectories.hidden import add_hidden_states
from discover.trajectories.mesh import Mesh
from dynamics.expressions import substitute_values
from dynamics.models.problem import Problem
from dynamics.models.smoothing import clamp_roots
from dynamics.observation.variance_components import ADDITIVE, PROPORTIONAL
from dynamics.results.record import ConservedTotal, FrontEntry, Reaction, RivalSystem, build_constant, format_reaction
from dynamics.results.system import build_system
from dynamics.statistics.metrics import compute_relative_l2
from pinn.estimation.interfaces import NO_INFLATION


def build_discovery(answer: Answer, problem: Problem, network: LearnedSystem | None) -> Discovery:
    fit, variables, table = answer.fit, answer.target.variables, problem.table
    symbols, model, mesh = variables.symbols, variables.model, fit.trajectory.mesh
    names = tuple(model.symbols[state] for state in model.states)
    dof: float = max(mesh.measurement_count - fit.system.parameter_count - len(names) * int(mesh.is_start.sum()), 1)
    if isinstance(fit, IntegratedFit):
        dof = min(dof, fit.effective_sample_size)
    named = NamedSystem(fit.system, symbols, fit.covariance, dof, list(mesh.links.values()))
    templates = [clamp_roots(template, symbols, fit.trajectory.points, named.numbers) for template in named.templates]
    states, marks = _denoise_states(answer), answer.mark_equations()
    points, derivatives = _get_reference_derivatives(answer, states, None if variables.hidden else network)
    laws = {}
    for slot, (name, (support, alternatives)) in enumerate(zip(names, marks, strict=True)):
        is_unexplained = support.mark == "unexplained" and slot < len(problem.series)
        laws[name] = Law(
            formula=substitute_values(templates[slot], named.numbers),
            template=templates[slot],
            constants=named.estimate_constants(templates[slot]),
            mark=support.mark,
            reason=(is_unexplained and describe_map(problem, slot)) or support.reason,
            rivals=tuple(item.system.build_formula(slot, symbols) for item in alternatives[:MAX_ALTERNATIVE_COUNT]),
            search=answer.target.proposer.get_source(fit.system, slot),
            relative_error=compute_relative_l2(fit.system.evaluate_equation(slot, points), derivatives[slot]),
            front=_build_equation_front(answer, slot, points, derivatives[slot]),
        )
    if variables.data.has_reactions:
        alternatives = [alternative for alternative in answer.alternatives if alternative.gap < MAX_SCORE_GAP]
    else:
        alternatives = list(dict.fromkeys(item for _, items in marks for item in items[:MAX_ALTERNATIVE_COUNT]))
    alternatives = sorted(alternatives, key=lambda alternative: alternative.gap)[:MAX_ALTERNATIVE_COUNT]
    closest = [alternative.system for alternative in alternatives[: MAX_ALTERNATIVE_COUNT // 2]]
    next_start = suggest_next_start(fit, closest, symbols)

    closed = replace(model, equations=dict(zip(model.states, templates, strict=True)))
    posterior = fit.build_posterior(named, states, table.run_index)
    run_covariances = posterior.compute_run_covariances(np.empty(0), NO_INFLATION, dof)
    system = build_system(replace(problem, model=closed), run_covariances, {})
    notes = list(_list_notes(answer, problem, names, network))
    if network and answer.is_network_better.any() and not variables.hidden:
        system = replace(system, network=build_network_system(network, system))
        notes.append(
            "No formula matches the network. `simulate` and the torch export use it, and other exports do not."
        )
    conserved: tuple[ConservedTotal, ...] = ()
    if not variables.hidden and not isinstance(fit, IntegratedFit):
        conserved = find_conserved_totals(fit, symbols, answer.full_spline[0].mesh.split_by_run(states))
    return Discovery(
        status="out-of-budget" if variables.data.deadline.stopped else "converged",
        table=table,
        names=names,
        symbols={name: sp.Symbol(safe_name) for safe_name, name in model.symbols.items()},
        laws=laws,
        rivals=tuple(_describe_alternative(answer, alternative, names) for alternative in alternatives),
        conserved=conserved,
        next_start=None if next_start is None else dict(zip(names, next_start.tolist(), strict=True)),
        noise={name: _get_noise_level(fit, index) for index, name in enumerate(names[: len(problem.series)])},
        states=states,
        system=system,
        network=network,
        notes=tuple(dict.fromkeys(notes)),
        reactions=tuple(_list_reactions(answer, named, names)) if variables.data.has_reactions else (),
    )


def _get_named_sides(flux: Flux, names: Sequence[str]) -> tuple[dict[str, int], dict[str, int]]:
    reactants, products = (
        {names[index]: side[index] for index in sorted(side)} for side in split_reaction(flux, len(names))
    )
    return reactants, products


def _list_reactions(answer: Answer, named: NamedSystem, names: Sequence[str]) -> Iterator[Reaction]:
    for flux, template, support in zip(answer.fit.system.fluxes, named.rates, answer.reaction_marks, strict=True):
        sides, rate = _get_named_sides(flux, names), substitute_values(template, named.numbers)
        constants = {name: build_constant(estimate) for name, estimate in named.estimate_constants(template).items()}
        reason = support.reason
        if all(list(side.values()) == [2] for side in sides):
            half = format_reaction(sides[0], dict.fromkeys([*sides[0], *sides[1]], 1))
            reason += f" No data can distinguish it from {half} at twice the rate."
        yield Reaction(format_reaction(*sides), *sides, rate, template, constants, support.mark, reason)


def _describe_alternative(answer: Answer, alternative: Alternative, names: Sequence[str]) -> RivalSystem:
    variables, system = answer.target.variables, alternative.system
    equations = {name: system.build_formula(slot, variables.symbols) for slot, name in enumerate(names)}
    fluxes = system.fluxes if variables.data.has_reactions else ()
    reactions = tuple(format_reaction(*_get_named_sides(flux, names)) for flux in fluxes)
    return RivalSystem(equations, max(float(alternative.gap), 0.0), reactions)


def _denoise_states(answer: Answer) -> np.ndarray:
    """Return the states at the table's rows. Between those that were fitted, they follow the spline."""
    spline, trajectory = (
        add_hidden_states(*answer.full_spline, answer.target.variables.hidden)[0],
        answer.fit.trajectory,
    )
    is_row = trajectory.mesh.rows >= 0
    rows = trajectory.mesh.rows[is_row]
    corrections = trajectory.nodes[is_row] - spline.nodes[rows]
    return spline.nodes + np.column_stack([np.interp(spline.mesh.rows, rows, column) for column in corrections.T])


def _get_noise_level(fit: SystemFit, state: int) -> NoiseLevel:
    levels = fit.noise.components.levels[:, state]
    additive_variance = levels[ADDITIVE] + fit.trajectory.mesh.quantisation_variances[state]
    return NoiseLevel(math.sqrt(additive_variance), math.sqrt(levels[PROPORTIONAL]))


def _get_reference_derivatives(
    answer: Answer, states: np.ndarray, network: LearnedSystem | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return points, and derivatives there that assume no formula: the network's, or without one the spline's."""
    if network is None:
        spline = answer.target.variables.spline[0]
        has_length = spline.mesh.steps > 0
        return spline.points[:, 1::3][:, has_length], spline.derivatives[has_length, 1].T
    rows = slice(None, None, 1 + len(states) // 5000)
    return np.vstack([states[rows].T, answer.full_spline[0].mesh.times[rows]]), network(states[rows]).T


def _build_equation_front(
    answer: Answer, slot: int, points: np.ndarray, derivatives: np.ndarray
) -> tuple[FrontEntry, ...]:
    """Use the answer, and the best other equation with each number of terms."""
    predictions = answer.target.proposer.latest_predictions.get(slot, [])
    systems = [
        answer.fit.system,
        *(item.structure for item in predictions),
        *(item.system for item in answer.alternatives),
    ]
    best_by_size: dict[int, TermSystem] = {}
    for system in systems:
        best_by_size.setdefault(len(system.equations[slot]), system)
    first, *others = (
        (
            system.build_formula(slot, answer.target.space.symbols),
            compute_relative_l2(system.evaluate_equation(slot, points), derivatives),
        )
        for system in best_by_size.values()
    )
    return build_front(first, others)


def _list_notes(answer: Answer, problem: Problem, names: Sequence[str], network: LearnedSystem | None) -> Iterator[str]:
    variables, full_mesh, mesh = answer.target.variables, answer.full_spline[0].mesh, answer.fit.trajectory.mesh
    yield from _describe_outliers(problem, full_mesh)
    yield from answer.target.proposer.notes
    if variables.data.plan.note:
        yield variables.data.plan.note
    for state, name in zip(variables.hidden, names[len(problem.series) :], strict=True):
        parent = names[state.parent]
        if state.is_velocity:
            yield f"The best equation for {parent} is of second order. {name} is its unmeasured rate of change."
        else:
            yield f"The state {name} was not measured. It is known only through {parent}, so its scale is arbitrary."
    for index, name in enumerate(names[: len(problem.series)]):
        if (
            is_constant_in_runs(full_mesh, index)
            and len(np.unique(full_mesh.values[full_mesh.is_measured[:, index], index])) > 1
        ):
            yield f"{name} is constant in each run. If it is a setting, such as a temperature, name it with --input."
    if variables.data.has_reactions and not answer.fit.system.fluxes:
        yield "No reaction was found."
    if variables.admits_time and answer.fit.system.uses(len(names)):
        yield "No equations without time fit, so t was allowed in them."
    if series := variables.data.non_gaussian:
        for index in series.states:
            if index in series.count_noises:
                yield f"{names[index]} was fitted as counts."
            else:
                yield f"{series.is_censored[:, index].sum()} value(s) of {names[index]} were taken as upper limits."
    elif (used_count := int(mesh.counts[mesh.rows >= 0].max(axis=1).sum())) < 0.9 * len(full_mesh.times):
        yield (
            f"The constants and their errors rest on the most informative {used_count:,} "
            f"of the {len(full_mesh.times):,} rows."
        )
    yield from _describe_run_levels(full_mesh, names, problem.table.run_names)
    if network:
        yield from network.warnings
        if network.status != "converged":
            yield "The network's training was cut short."
    for spec in variables.model.inputs.values():
        interpolation = (
            "held from each value to the next" if spec.between == "hold" else "interpolated between its values"
        )
        yield f"The input {spec.column} was {interpolation}."


def _describe_outliers(problem: Problem, mesh: Mesh) -> Iterator[str]:
    """Name the values of the table that were removed from its `mesh`."""
    is_censored = np.column_stack([series.is_censored for series in problem.series])
    table, removed = problem.table, np.argwhere(~np.isnan(problem.data) & ~mesh.is_measured & ~is_censored)
    examples = [
        f"{table.names[state]} at time {table.times[row]:g} of run {table.run_names[table.run_index[row]]}"
        for row, state in removed[:5]
    ]
    if examples:
        yield f"{len(removed)} outlier(s) were left out, such as {'; '.join(examples)}."
    if count := int((is_censored & ~mesh.is_measured).sum()):
        yield f"{count} value(s) below a limit were left out, since the rows of so long a table are averaged."


def _describe_run_levels(mesh: Mesh, names: Sequence[str], run_names: Sequence[str]) -> Iterator[str]:
    if mesh.run_scales is None:
        return
    for name, scales in zip(names, mesh.run_scales.T, strict=False):
        if np.ptp(scales) > 0:
            yield (
                f"The noise of {name} differs between runs, and each is weighted by its own level: from "
                f"{scales.min():.2g} times the reported level in run {run_names[scales.argmin()]} to "
                f"{scales.max():.3g} times in run {run_names[scales.argmax()]}."
            )
