"""From a table in space to the record of its equations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp
from threadpoolctl import threadpool_limits

from discover.curves.parameters import distil_curves
from discover.search.loop import StructureSearch, search_structures
from discover.search.support import Assessment, OmittedTermBound, classify_support
from discover.settings import MAX_SCORE_GAP
from discover.targets.fields.boundaries import select_boundaries
from discover.targets.fields.fitting import FieldFitter
from discover.targets.fields.target import SOLVER_ERROR, FieldCandidate, FieldRegression, FieldSystem, FieldTarget
from discover.targets.fields.terms import Coefficients, build_equation, list_field_terms
from discover.targets.fields.weak_form import WINDOWS, WeakForm
from dynamics.expressions import TIME, compile_array_function
from dynamics.models.forms import DX
from dynamics.models.problem import Problem
from dynamics.results.record import Evidence, Parameter, Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from pinn.estimation.refits import is_at_grid_accuracy, is_within_noise
from pinn.inference.summary import summarize_fit

_MAX_RELATIVE_ERROR = 0.1  # of a coefficient, in a `supported` equation


def discover_fields(
    problem: Problem, degree: int | None, extra: Sequence[sp.Expr], seed: int, deadline: Deadline, progress: Progress
) -> Record:
    with threadpool_limits(1), np.errstate(all="ignore"):
        terms = list_field_terms(problem.model.states, degree, extra)
        fitter = FieldFitter(terms, list(problem.model.symbols), deadline)
        progress("Proposing equations", 0.0)
        weak_forms = [WeakForm(problem, terms, window) for window in WINDOWS]
        proposals = [system for weak_form in weak_forms for system in weak_form.propose_systems()]
        target = FieldTarget(fitter, *select_boundaries(fitter, problem, proposals))
        search = search_structures(StructureSearch(target, deadline, progress))
        answer, *others = search.rank_candidates()
        gaps = [(search.compute_gap(other), other.structure.coefficients) for other in others]
        alternatives = [(gap, system) for gap, system in gaps if gap < MAX_SCORE_GAP]
        answer = target.refine_candidate(answer)  # in case the time ran out before that
        # However long they are, the data cannot tell these apart from the answer.
        alternatives += [(0.0, system) for system in _list_substitutes(target, answer, weak_forms[1], deadline)]
        fit = summarize_fit(answer.fit.conclusion, deadline, seed=seed)
        record = distil_curves(fit).to_record(fit)
        return _with_equations(record, fitter, target.linearize(answer), alternatives, deadline)


def _list_substitutes(
    target: FieldTarget, answer: FieldCandidate, weak_form: WeakForm, deadline: Deadline
) -> Iterator[Coefficients]:
    """Yield systems that lack one of the answer's terms, and fit as well."""
    if not (is_within_noise(answer.fit.solution) or is_at_grid_accuracy(answer.fit.solution)):
        return
    for system in weak_form.propose_substitutes(answer.structure.coefficients, target.linearize(answer).terms):
        if deadline.expired:
            return
        (other,) = target.fit_structures([FieldSystem(system)], answer, [math.inf])
        if other and answer.tempering * (other.cost - answer.cost) < MAX_SCORE_GAP:
            yield other.structure.coefficients


def _build_equation_assessment(
    record: Record, state: str, regression: FieldRegression, gaps: Sequence[float], constants: Iterable[Parameter]
) -> Assessment:
    """`gaps` are those of the alternatives."""
    if not record.is_usable:
        return Assessment("With these equations, the model misses the data.")
    measured, compute_size = record.measurements[record.symbols[state]], _build_size_function(record)
    fraction = (measured.errors.rmse or 0.0) / (float(np.nanstd(measured.data)) or 1.0)
    if record.adequacy != "within-noise" and fraction > SOLVER_ERROR:
        return Assessment(None, True, fraction, f"It misses the data by {fraction:.1%} of their variation.")
    equation = {term: value for term, value in regression.present.items() if term.state == state}
    size = compute_size(build_equation(equation, state)) or 1.0
    smallest = min((compute_size(value * term.formula) / size for term, value in equation.items()), default=0.0)
    bounds = regression.compute_omitted_term_bounds(state)
    omitted = max((bound * compute_size(term.formula) / size for term, bound in bounds.items()), default=0.0)
    ambiguities = []
    if [term.formula for term in equation] == [DX(sp.Symbol(state))]:
        ambiguities.append("the profile only travels, as waves of many laws do")
    if any((item.std_error or math.inf) > _MAX_RELATIVE_ERROR * abs(item.value or 0) for item in constants):
        ambiguities.append("they identify its constants only weakly")
    return Assessment(
        alternative_gaps=gaps, ambiguities=ambiguities, omitted_term=OmittedTermBound(omitted, 0.0, smallest)
    )


def _with_equations(
    record: Record,
    fitter: FieldFitter,
    regression: FieldRegression,
    alternatives: Sequence[tuple[float, Coefficients]],
    deadline: Deadline,
) -> Record:
    """Return the record of a fit as that of a discovery."""
    assert record.system and record.system.form and (space := record.system.form.space)
    equations, evidence, names = {}, {}, [fitter.names[term] for term in regression.present]
    for state in record.system.slopes:
        symbols = {term: sp.Symbol(fitter.names[term]) for term in regression.present if term.state == state}
        others = [item for item in alternatives if {term for term in item[1] if term.state == state} != set(symbols)]
        constants = {symbol.name: record.parameters[symbol.name] for symbol in symbols.values()}
        assessment = _build_equation_assessment(
            record, state, regression, [gap for gap, _ in others], constants.values()
        )
        mark, reason = classify_support(assessment, deadline.expired)
        listed = () if mark == "supported" else tuple(build_equation(system, state) for _, system in others)
        name, template = record.symbols[state], build_equation(symbols, state)
        equations[name] = build_equation(regression.present, state)
        evidence[name] = Evidence(mark, listed, "builtin", None, reason, template, constants, ())
    descriptions = {"slope": "no slope", "value": "a fitted value"}
    ends = zip(next(iter(space.edges.values()), ()), ("left", "right"), strict=False)
    boundaries = [f"{descriptions[edge.kind]} on the {side}" for edge, side in ends] or ["a ring"]
    return replace(
        record,
        kind="discover",
        status="out-of-budget" if deadline.expired else record.status,
        symbols=record.symbols | dict(zip(names, names, strict=True)),
        equations=equations,
        evidence=evidence,
        parameters={name: parameter for name, parameter in record.parameters.items() if name not in names},
        correlations={},
        minima=(),
        model=None,
        notes=(*record.notes, f"At the ends, the data are best suited by {' and '.join(boundaries)}."),
    )


def _build_size_function(record: Record) -> Callable[[sp.Expr], float]:
    """Return the function that gives a formula's root mean square over the fitted fields."""
    assert record.system and record.system.form and record.system.form.space
    states, position = list(record.system.slopes), sp.Symbol(record.system.form.space.name)

    def evaluate_formula(formula: sp.Expr, grids: dict[sp.Expr, np.ndarray]) -> np.ndarray:
        for derivative in sorted(formula.atoms(DX), key=sp.count_ops):
            if derivative not in grids:
                grids[derivative] = np.gradient(evaluate_formula(derivative.args[0], grids), grids[position][0], axis=1)
        symbols = {part: sp.Dummy() for part in grids if formula.has(part)}
        function = compile_array_function(list(symbols.values()), [formula.xreplace(symbols)])
        return np.asarray(function(*map(grids.get, symbols))[0] + 0 * grids[TIME])

    runs = []
    for run in record.runs:
        columns = {TIME: run.times, position: np.asarray(run.positions)}
        columns |= {sp.Symbol(state): run.states[record.symbols[state]] for state in states}
        runs.append({symbol: column.reshape(len(np.unique(run.times)), -1) for symbol, column in columns.items()})
    return lambda formula: float(np.sqrt(np.mean([np.mean(evaluate_formula(formula, grids) ** 2) for grids in runs])))
