"""Formulas for the terms that a model leaves open with `unknown(...)`.

Each term is first learnt as a network in time, which assumes nothing about its form. Discovery's proposers then look
for it as a function of its arguments, and each proposal is refitted inside the ODE with the model's own constants.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import sympy as sp
from threadpoolctl import threadpool_limits

from discover.curves.parameters import describe_inexact_formulas, distil_curves, evaluate_along_run
from discover.curves.substitution import CurveRanking, finalize_formulas, is_consistent, rank_formulas, select_jointly
from discover.search.loop import StructureSearch, search_structures
from discover.search.support import Assessment, Support, classify_support, is_network_better
from discover.settings import MAX_UNEXPLAINED_FRACTION, MIN_TRUSTED_SAMPLE_COUNT
from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import resolve_search
from discover.targets.curve import search_linearized_curve
from discover.targets.open_term import OpenTermTarget
from dynamics.errors import FitError
from dynamics.expressions import TIME, differentiate, substitute_values
from dynamics.results.record import MARKS, DenseCurve, Evidence, Parameter, Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from pinn.formulas.refits import FormulaRefitter
from pinn.inference.record import export_networks
from pinn.result import Fit


@threadpool_limits.wrap(1)
@np.errstate(all="ignore")
def discover_open_terms(
    fit: Fit, grammar: Grammar, search: str, seed: int, deadline: Deadline, progress: Progress
) -> Record:
    """Return the model refitted with the best formula for each open term of `fit`, and the evidence for each."""
    if not fit.is_usable:
        raise FitError(f"Even with its open terms left free, the model does not follow the data. {fit.message}")
    refitter, targets = FormulaRefitter(fit), {}
    for index, name in enumerate(fit.model.open_terms):
        progress("Finding formulas", index / len(fit.model.open_terms))
        targets[name] = _build_target(fit, refitter, name, grammar, search, seed, deadline)
    chosen, rankings = {}, {}
    if len(targets) > 1:  # each is ranked first with the others free
        rankings = {name: rank_formulas(target, deadline) for name, target in targets.items()}
        select_jointly(rankings, deadline)
        chosen = {name: ranking.ranked[0].structure for name, ranking in rankings.items() if ranking.ranked}
    for name, target in targets.items():
        target.fixed = {other: formula for other, formula in chosen.items() if other != name}
        rankings[name] = CurveRanking.from_search(search_structures(StructureSearch(target, deadline)))
        if not rankings[name].ranked:
            raise FitError(f"No formula for {fit.model.symbols[name]} could be integrated. Give it more arguments.")
        chosen[name] = rankings[name].ranked[0].structure
    holding = list(chosen)
    if not is_consistent(refitter, chosen):
        holding = [name for name in chosen if len(chosen) > 1 and is_consistent(refitter, {name: chosen[name]})]
    refit, forms = finalize_formulas(refitter, chosen)
    if refit is None:
        raise FitError("The formulas found for the open terms cannot be integrated together. Leave less open.")
    progress("Finding formulas", 1.0)
    supports = {
        name: classify_support(_build_term_assessment(fit, refit, ranking, name in holding), deadline.stopped)
        for name, ranking in rankings.items()
    }
    laws = {name: ranking.describe_curve(fit, forms[name], refit) for name, ranking in rankings.items()}
    # A confounded curve is no reference for an error.
    laws |= {name: replace(laws[name], relative_error=None) for name in laws if fit.curves[name].confounded_with}
    laws |= {name: replace(laws[name], rivals=()) for name, support in supports.items() if support.mark == "supported"}
    curves = distil_curves(refit, search=search, seed=seed, budget=deadline.get_remaining_seconds())
    constants = {name: curves.constants[name] for name in fit.constants}
    notes = [
        *(note for target in targets.values() for note in target.regression_target.proposer.notes),
        *describe_inexact_formulas(fit, refit),
    ]
    record = replace(curves, constants=constants, notes=(*curves.notes, *notes)).to_record(refit)
    record = replace(record, status="out-of-budget") if deadline.stopped else record
    numbers = {sp.Symbol(name): sp.Float(estimate.value) for name, estimate in constants.items()}
    return _with_terms(record, fit, refit, laws, supports, numbers)


def _build_target(
    fit: Fit, refitter: FormulaRefitter, name: str, grammar: Grammar, search: str, seed: int, deadline: Deadline
) -> OpenTermTarget:
    curve, points = refitter.linearize_term(name), {}
    for symbol in map(sp.Symbol, fit.model.open_terms[name]):
        values = curve.points[symbol]
        # A state that only noise takes below zero must not rule out roots and saturations.
        points[symbol] = np.maximum(values, 1e-9 * values.max()) if values.min() > -0.01 * values.max() else values
    curve, sample_count = replace(curve, points=points), refitter.effective_sample_size
    linearized = search_linearized_curve(curve, points, grammar, resolve_search(search), sample_count, seed, deadline)
    return OpenTermTarget(refitter, name, curve, linearized, {}, len(fit.runs))


def _build_term_assessment(fit: Fit, refit: Fit, ranking: CurveRanking, is_within_noise: bool) -> Assessment:
    assert isinstance(target := ranking.target, OpenTermTarget)
    if not refit.is_usable:
        return Assessment("With it, the model misses the data. The term may need more arguments.")
    if not is_within_noise:
        return _build_misfit_assessment(fit, refit, target)
    if confounded := _list_confounded_parameters(fit, target.name):
        return Assessment(ambiguities=[f"the open term could take over the part of {', '.join(confounded)}"])
    if _is_collinear(np.array(list(target.curve.points.values()))):
        return Assessment(
            ambiguities=["its arguments are collinear, so other forms are equivalent"],
            error_description="Add a run from another initial state.",
        )
    return target.build_formula_assessment(ranking.ranked)


def _build_misfit_assessment(fit: Fit, refit: Fit, target: OpenTermTarget) -> Assessment:
    formula_errors, free_errors = (
        np.array([series.errors.rmse / (np.nanstd(series.data) + 1e-300) for series in item.measurements.values()])
        for item in (refit, fit)
    )
    sample_count, fraction = target.refitter.effective_sample_size, float(formula_errors.max())
    description = f"It misses {fraction:.1%} of the data's variation."
    # The free curve's errors are inflated to what they would be on rows that it had not seen.
    free_errors /= 1 - min(target.refitter.count_curve_dof(target.name) / sample_count, 0.9)
    if sample_count >= MIN_TRUSTED_SAMPLE_COUNT:
        if is_network_better(formula_errors, free_errors).any():
            return Assessment(
                "A free curve follows the data clearly better than any short law.", True, fraction, description
            )
    elif fraction < MAX_UNEXPLAINED_FRACTION and refit.adequacy == "within-noise":  # the curve interpolates
        return Assessment(error_description=description, ambiguities=["they are too few to test it"])
    return Assessment(None, True, fraction, description)


def _list_confounded_parameters(fit: Fit, name: str) -> list[str]:
    """Return the parameters whose effect a function of the arguments of the open term `name` could have as well."""
    model, confounded = fit.model, []
    excluded = {TIME, *map(sp.Symbol, (*model.states, *model.inputs))} - set(map(sp.Symbol, model.open_terms[name]))
    for other in model.parameters.keys() - {name}:
        pairs = [[differentiate(formula, sp.Symbol(symbol)) for symbol in (other, name)] for formula in model.slopes]
        ratios = {
            sp.cancel(by_other / by_term) if by_term != 0 else sp.nan
            for by_other, by_term in pairs
            if by_other != 0 or by_term != 0
        }
        arguments = map(sp.Symbol, model.open_terms.get(other, ()))
        if len(ratios) == 1 and (ratio := ratios.pop()) != 0 and not sp.Tuple(ratio, *arguments).has(sp.nan, *excluded):
            confounded.append(model.symbols[other])
    return sorted(confounded)


def _is_collinear(points: np.ndarray) -> bool:
    """Return whether some weighted sum of the variables stays constant, as a conserved total does."""
    if np.any(points.std(axis=1) <= 1e-9 * np.abs(points).max(axis=1)):
        return True
    return bool(np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(points)))[0] < 1e-5)


def _with_terms(
    record: Record,
    fit: Fit,
    refit: Fit,
    laws: Mapping[str, Parameter],
    supports: Mapping[str, Support],
    numbers: Mapping[sp.Symbol, sp.Expr],
) -> Record:
    """Return the `record` of the `refit` as a discovery, with whole equations and the terms' free curves."""
    model, names = fit.model, fit.model.symbols

    def substitute_formulas(state: str, **formulas: sp.Expr) -> sp.Expr:
        chosen = {sp.Symbol(safe): formulas.get(safe, law.formula) for safe, law in laws.items()}
        return substitute_values(model.substitute_known(model.equations[state]), {**numbers, **chosen})

    evidence = {}
    for state, right_hand_side in model.equations.items():
        used = [safe for safe in laws if right_hand_side.has(sp.Symbol(safe))]
        if used and state not in model.counters:
            worst = max(used, key=lambda safe: MARKS.index(supports[safe].mark))
            evidence[names[state]] = Evidence(
                mark=supports[worst].mark,
                rivals=tuple(
                    substitute_formulas(state, **{safe: other}) for safe in used for other in laws[safe].rivals
                ),
                search=str(laws[worst].search),
                relative_error=laws[worst].relative_error,
                reason=supports[worst].reason,
                template=model.substitute_known(right_hand_side).xreplace(
                    {sp.Symbol(safe): laws[safe].template for safe in used}
                ),
                constants={name: value for safe in used for name, value in laws[safe].constants.items()},
                front=laws[worst].front,
            )
    times = fit.dense_times
    dense = {
        names[safe]: DenseCurve(times, fit.curves[safe].dense, evaluate_along_run(law.formula, refit, times))
        for safe, law in laws.items()
        if len(fit.runs) == 1
    }
    return replace(
        record,
        kind="discover",
        status="out-of-budget" if "out-of-budget" in (fit.status, record.status) else "converged",
        message="",
        adequacy=None,  # the marks say how well each equation does
        equations={names[state]: substitute_formulas(state) for state in model.states},
        evidence=evidence,
        parameters=record.parameters | {names[safe]: law for safe, law in laws.items()},
        known={name: formula for name, formula in record.known.items() if name not in map(names.get, laws)},
        curves=record.curves | {names[safe]: fit.curves[safe].band for safe in laws},
        dense_curves=record.dense_curves | dense,
        networks=export_networks(fit) | record.networks,
    )
