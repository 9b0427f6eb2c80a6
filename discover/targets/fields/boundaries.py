"""The boundary conditions, and the first system, from which a search for equations in space starts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy as sp

from discover.targets.fields.fitting import FieldFitter, allows_terms, compute_tempering
from discover.targets.fields.terms import Coefficients
from dynamics.errors import FitError
from dynamics.expressions import make_safe_names
from dynamics.models.definition import Unknown
from dynamics.models.forms import Edge
from dynamics.models.problem import Problem
from pinn.candidates import fit_candidate_curves
from pinn.estimation.discretization import (
    get_equation_class,
    replace_equation_class,
    subsample_problem,
    with_initial_grid,
    with_nudging,
    with_spatial_bounds,
)
from pinn.estimation.interfaces import Solution
from pinn.estimation.refits import is_within_noise
from pinn.time_varying.curve_fitting import Conclusion

# A subsample is fitted on a coarse grid, which errs by this fraction of a field's sd. It counts as so many values, or
# it would select a term that only corrects those errors.
_COARSE_GRID_ERROR, _SUBSAMPLE_WEIGHT = 0.03, 500
_ZERO_SLOPE = Edge("slope", sp.S.Zero)


class _Trial(NamedTuple):
    """A whole problem with some boundaries, and a fit of its subsample."""

    frame: Problem
    solution: Solution


def select_boundaries(
    fitter: FieldFitter, problem: Problem, proposals: Sequence[Coefficients]
) -> tuple[Problem, Conclusion]:
    """Return the problem with the best boundaries, and its full fit under the best of `proposals`."""
    distinct = {frozenset(system): system for system in proposals}
    probable, unconstrained = _screen_boundaries(fitter, problem, list(distinct.values()))
    best: tuple[Problem, Conclusion] | None = None

    def try_system(frame: Problem, system: Coefficients, warm_start: Solution) -> None:
        nonlocal best
        conclusion = fitter.finalize(frame, system, warm_start)
        if conclusion and (not best or _is_better(fitter, conclusion.solution, best[1].solution)):
            best = frame, conclusion

    for trial in (*probable, *filter(None, [unconstrained])):
        if best and (fitter.deadline.expired or (trial is unconstrained and is_within_noise(best[1].solution))):
            break
        try_system(trial.frame, fitter.get_coefficients(trial.solution), trial.solution)
    if best is None:
        raise FitError("The best proposal cannot follow the whole table. Write a model, and use: ratelaw fit")
    # Nudging by noisy values favours laws that do not amplify the noise, so the commonest proposal is tried too.
    commonest = distinct[Counter(map(frozenset, proposals)).most_common(1)[0][0]]
    if commonest.keys() != fitter.get_coefficients(best[1].solution).keys() and allows_terms(best[0], commonest):
        try_system(best[0], commonest, best[1].solution)
    return best


def _is_better(fitter: FieldFitter, new: Solution, old: Solution) -> bool:
    tempering = max(compute_tempering(new), compute_tempering(old))
    return bool(tempering * (new.objective - old.objective) + fitter.compute_length(new) <= fitter.compute_length(old))


def _screen_boundaries(
    fitter: FieldFitter, problem: Problem, proposals: Sequence[Coefficients]
) -> tuple[list[_Trial], _Trial | None]:
    """Return the proposal and the boundaries that best follow a subsample under nudging.

    Nudging blurs the choice, so a ring and closed ends are returned too if they come close. The trial with both ends'
    values free is returned apart.
    """

    def compute_score(trial: _Trial) -> float:
        sds = np.array([np.nanstd(series.values) for series in problem.series])
        scales = np.hypot([noise.scale for noise in trial.solution.hyperparameters.noise], _COARSE_GRID_ERROR * sds)
        return _SUBSAMPLE_WEIGHT * float(np.log(scales).mean()) + fitter.compute_length(trial.solution)

    options = [(frame, subsample_problem(frame), values) for frame, values in _list_boundary_options(problem)]
    trials: list[_Trial] = []

    def try_system(frame: Problem, subsample: Problem, values: Mapping[str, float], system: Coefficients) -> None:
        if not allows_terms(frame, system) or (trials and fitter.deadline.expired):
            return
        if solution := fitter.fit(subsample, system, boundary_values=values):
            trials.append(_Trial(frame, fit_candidate_curves(solution, fitter.deadline)))

    for system in proposals:
        for option in options[:2]:
            try_system(*option, system)
    for system in [fitter.get_coefficients(min(trials, key=compute_score).solution)] if trials else proposals[:3]:
        for option in options[2:]:
            try_system(*option, {term: value for term, value in system.items() if allows_terms(option[0], [term])})
    if not trials:
        raise FitError("No proposed equation can be integrated over these data. Write a model, and use: ratelaw fit")
    best, *others = sorted(trials, key=compute_score)
    close = [trial for trial in others if compute_score(trial) < compute_score(best) + _SUBSAMPLE_WEIGHT / 2]
    periodic, closed, unconstrained = (
        next((trial for trial in close if trial.frame is option[0]), None) for option in (*options[:2], options[-1])
    )
    return [best, *(trial for trial in (periodic, closed) if trial and trial.frame is not best.frame)], unconstrained


def _prepare_frame(problem: Problem) -> Problem:
    return with_nudging(with_initial_grid(with_spatial_bounds(problem)))


def _list_boundary_options(problem: Problem) -> Iterator[tuple[Problem, dict[str, float]]]:
    """Yield a ring; closed ends; and ends whose values are fitted, and may vary in time, with their initial values."""
    model, space = problem.model, get_equation_class(problem).space
    assert space is not None
    positions = problem.table.column(space.column)
    ends = {"left": positions == positions.min(), "right": positions == positions.max()}
    series = dict(zip(model.states, problem.series, strict=True))
    yield _prepare_frame(replace_equation_class(problem, space=replace(space, is_periodic=True))), {}
    for fitted_sides in ((), ("left",), ("right",), ("left", "right")):
        requested = {(state, side): f"{state} {side}" for state in model.states for side in fitted_sides}
        safe_names = make_safe_names([*model.symbols, *requested.values()])
        names = {key: safe_names[name] for key, name in requested.items()}
        edges = {
            state: tuple(
                Edge("value", sp.Symbol(names[state, side])) if side in fitted_sides else _ZERO_SLOPE for side in ends
            )
            for state in model.states
        }
        values = {
            name: float(np.nan_to_num(series[state].values[ends[side]]).mean()) for (state, side), name in names.items()
        }
        extended = replace(
            model,
            symbols={**model.symbols, **{name: name for name in values}},
            parameters=dict.fromkeys(values, Unknown(varying=True)),
        )
        bounded_space = replace(space, edges=edges)  # type: ignore[arg-type]
        yield _prepare_frame(replace_equation_class(replace(problem, model=extended), space=bounded_space)), values
