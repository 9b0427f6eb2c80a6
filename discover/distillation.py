"""`distil`: a formula for one column of numbers in terms of others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import sympy as sp
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from discover.results import Distillation, Law
from discover.search.assessment import select_alternatives
from discover.search.front import build_front
from discover.search.loop import StructureSearch, search_structures
from discover.search.support import Assessment, classify_support
from discover.settings import MAX_ALTERNATIVE_COUNT, MAX_OUTLIER_FRACTION, MAX_SEARCHED_SAMPLES, OUTLIER_Z_SCORE
from discover.symbolic.grammar import Grammar
from discover.symbolic.naming import NamedSystem
from discover.symbolic.pysr import SearchPlan, resolve_search
from discover.targets.regression import RegressionCandidate, build_formula_proposer
from discover.targets.samples import SampleFit, SampleTarget
from dynamics.errors import InputError
from dynamics.expressions import TIME, make_safe_names
from dynamics.observation.series import NORMAL_MEDIAN_DEVIATION
from dynamics.results.record import MARKS, Status
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.statistics.metrics import compute_relative_l2

MAX_INPUT_COUNT = 50
MIN_ROW_COUNT = 4
# Fractions of the variation that the formula leaves. With no dynamics to constrain it, a formula follows a random walk
# more closely than a differential equation does, so the limit on a pattern is tighter than for those.
_MAX_NOISE_FRACTION, _MAX_PATTERN_FRACTION, _MIN_PATTERN_FRACTION = 0.8, 0.05, 1e-3


def distil(
    x: Any,
    y: ArrayLike,
    *,
    target: str = "y",
    weights: ArrayLike | None = None,
    grammar: Grammar | None = None,
    search: str = "auto",
    seed: int = 0,
    budget: float | None = None,
    progress: Progress = skip_progress,
) -> Distillation:
    """Find a formula for `y` in terms of `x`: a DataFrame, a dict of columns, or an array shaped (rows, inputs).

    An array's columns are named x1, x2 and so on, and a single column x. `weights` multiply the squared errors; by
    default the noise is taken as additive or proportional, whichever fits better. Rows with a blank are left out.
    """
    deadline, plan = Deadline(budget), resolve_search(search)
    names, inputs, values, given = _read_samples(x, y, weights)
    by_name = {name: TIME if name == TIME.name else sp.Symbol(safe) for name, safe in make_safe_names(names).items()}
    grammar, symbols = (grammar or Grammar()).with_safe_names(by_name), list(by_name.values())
    notes = [plan.note] if plan.note else []

    def find_law(rows: np.ndarray) -> tuple[Law, RegressionCandidate]:
        samples = inputs[rows], values[rows], None if given is None else given[rows]
        target, ranked = _search_samples(*samples, symbols, grammar, plan, seed, deadline)
        notes.extend(target.proposer.notes)
        return _build_law(target, ranked, deadline), ranked[0]

    with threadpool_limits(1), np.errstate(all="ignore"):
        progress("Searching for a formula", 0.0)
        law, answer = find_law(np.ones(len(values), bool))
        deviations = np.abs(answer.fit.residuals - np.median(answer.fit.residuals))
        # If most values are equal, there is no noise by which to call the others outliers.
        is_outlier = deviations > OUTLIER_Z_SCORE * (np.median(deviations) or np.inf) / NORMAL_MEDIAN_DEVIATION
        max_outlier_count = MAX_OUTLIER_FRACTION * len(values) + (len(values) >= 10)
        if law.mark != "supported" and 0 < is_outlier.sum() <= max_outlier_count and not deadline.stopped:
            cleaned_law, cleaned_answer = find_law(~is_outlier)
            if MARKS.index(cleaned_law.mark) < MARKS.index(law.mark):
                law, answer = cleaned_law, cleaned_answer
                rows = np.flatnonzero(is_outlier)
                examples = "; ".join(f"{values[row]:g} at {names[0]} = {inputs[row, 0]:g}" for row in rows[:5])
                notes.append(f"{len(rows)} outlier(s) of {target} were left out, such as {examples}.")
        fitted = answer.structure.evaluate_equation(0, inputs.T)
    progress("Searching for a formula", 1.0)
    status: Status = "out-of-budget" if deadline.stopped else "converged"
    return Distillation(status, target, by_name, law, inputs, values, fitted, tuple(notes))


def _read_samples(x: Any, y: ArrayLike, weights: ArrayLike | None) -> tuple[list[str], np.ndarray, np.ndarray, Any]:
    try:
        values = np.asarray(y, float).squeeze()
        if isinstance(x, Mapping | pd.DataFrame):
            names, inputs = [str(name) for name in x], np.array([np.asarray(x[name], float) for name in x]).T
        else:
            inputs = np.asarray(x, float)
            inputs = inputs[:, None] if inputs.ndim == 1 else inputs
            names = [f"x{number + 1}" for number in range(inputs.shape[-1])] if inputs.shape[-1] > 1 else ["x"]
        given = np.ones(values.shape) if weights is None else np.asarray(weights, float)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"x, y and the weights must be columns of numbers, all of one length ({error}).") from None
    if not 1 <= len(names) <= MAX_INPUT_COUNT:
        raise InputError(f"There are {len(names)} inputs. Choose from 1 to {MAX_INPUT_COUNT} columns.")
    if values.ndim != 1 or inputs.shape != (len(values), len(names)) or given.shape != values.shape:
        raise InputError(
            f"x has the shape {inputs.shape} and y {values.shape}. Give one y, and one weight, a row of x."
        )
    if (given < 0).any():
        raise InputError("A weight is negative. Give weights of 0 or more.")
    rows = np.isfinite(inputs).all(axis=1) & np.isfinite(values) & np.isfinite(given) & (given > 0)
    if rows.sum() < MIN_ROW_COUNT:
        raise InputError(f"There are too few rows: {rows.sum()} without a blank, and a formula needs {MIN_ROW_COUNT}.")
    return names, inputs[rows], values[rows], None if weights is None else given[rows]


def _search_samples(
    inputs: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray | None,
    symbols: Sequence[sp.Symbol],
    grammar: Grammar,
    plan: SearchPlan,
    seed: int,
    deadline: Deadline,
) -> tuple[SampleTarget, list[RegressionCandidate]]:
    """Search on a random subset of the rows, and return the best formulas fitted to all of them."""
    rows = np.sort(np.random.default_rng(seed).permutation(len(values))[:MAX_SEARCHED_SAMPLES])
    proposer = build_formula_proposer(np.ascontiguousarray(inputs[rows].T), symbols, grammar, plan, len(values))
    target = SampleTarget(
        proposer, inputs[rows], values[rows], None if weights is None else weights[rows], seed, deadline
    )
    search = search_structures(StructureSearch(target, deadline))
    assert isinstance(search.target, SampleTarget)
    if len(rows) == len(values):
        return search.target, search.rank_candidates()
    seeds = search.rank_candidates()[: 2 * MAX_ALTERNATIVE_COUNT]
    target = SampleTarget(proposer, inputs, values, weights, seed, deadline, seeds, search.target.is_approximate)
    return target, StructureSearch(target, deadline).rank_candidates()


def _build_law(target: SampleTarget, ranked: Sequence[RegressionCandidate], deadline: Deadline) -> Law:
    answer, symbols, points = ranked[0], target.space.symbols, target.inputs.T
    system = answer.structure
    dof = max(answer.tempering * target.sample_count - system.parameter_count, 1.0)
    named = NamedSystem(system, symbols, target.compute_covariance(answer) / answer.tempering, dof)
    support = classify_support(_build_formula_assessment(target, ranked), deadline.stopped)
    alternatives = select_alternatives(
        system, target.list_alternatives(ranked), 0, target.space.points, has_states=False
    )
    best_by_size = {candidate.structure.parameter_count: candidate.structure for candidate in reversed(ranked)}
    first, *others = (
        (other.build_formula(0, symbols), compute_relative_l2(other.evaluate_equation(0, points), target.values))
        for other in (system, *best_by_size.values())
    )
    listed = [] if support.mark == "supported" else alternatives[:MAX_ALTERNATIVE_COUNT]
    return Law(
        formula=first[0],
        template=named.templates[0],
        constants=named.estimate_constants(named.templates[0]),
        mark=support.mark,
        reason=support.reason,
        rivals=tuple(alternative.system.build_formula(0, symbols) for alternative in listed),
        search=target.proposer.get_source(system, 0),
        relative_error=first[1],
        front=build_front(first, others),
    )


def _build_formula_assessment(target: SampleTarget, ranked: Sequence[RegressionCandidate]) -> Assessment:
    answer = ranked[0]
    assert isinstance(answer.fit, SampleFit)
    predicted = answer.structure.evaluate_equation(0, target.inputs.T)
    values, predicted = map(answer.fit.noise.apply_variance_stabilizer, (target.values, predicted))
    variation = max(np.linalg.norm(values - values.mean()), 1e-5 * np.linalg.norm(values), 1e-300)
    fraction, has_pattern = float(np.linalg.norm(values - predicted) / variation), bool(answer.lack_of_fit[0])
    if fraction > _MAX_NOISE_FRACTION:
        return Assessment("No formula that was tried accounts for much of the variation.")
    if has_pattern and fraction > _MAX_PATTERN_FRACTION:
        return Assessment("The best formula leaves a clear pattern in the residuals.")
    if has_pattern and fraction > _MIN_PATTERN_FRACTION:
        return Assessment(None, True, fraction, f"It misses {fraction:.1%} of the variation.")
    assessment = target.build_equation_assessment(ranked, 0)[0]
    # A flat baseline says little about a peak.
    informative_count = len(values) - np.unique(values, return_counts=True)[1].max()
    if 0 < informative_count <= 2 * answer.structure.parameter_count:
        return replace(assessment, ambiguities=["too few values differ from the rest to test so many constants"])
    return assessment
