"""The formulas for several curves of one fit: selected together, and refitted into a whole fit."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import count

import sympy as sp

from discover.search.front import build_front
from discover.search.loop import StructureSearch
from discover.settings import FIT_MARGIN
from discover.targets.curve import CurveCandidate, CurveTarget, compute_acceptance_threshold, refit_formulas
from discover.targets.curve_formula import CurveFormula
from dynamics.expressions import TIME
from dynamics.results.record import Parameter, to_finite_or_none
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.metrics import compute_relative_l2
from pinn.formulas.refits import FormulaRefitter, finalize_trial
from pinn.inference.record import describe_constants
from pinn.result import Fit


@dataclass(frozen=True, eq=False)
class CurveRanking:
    """The formulas that were refitted for one curve, best first. It is empty if none could be integrated."""

    target: CurveTarget
    ranked: Sequence[CurveCandidate]

    @staticmethod
    def from_search(search: StructureSearch) -> CurveRanking:
        assert isinstance(search.target, CurveTarget)
        return CurveRanking(search.target, [item for item in search.rank_candidates() if math.isfinite(item.cost)])

    def compute_relative_error(self, formula: CurveFormula) -> float:
        """Return it against the free curve."""
        curve = self.target.curve
        return compute_relative_l2(curve.evaluate(formula.formula), curve.free_values)

    def _clip_formula(self, candidate: CurveCandidate) -> sp.Expr:
        return _add_reachable_bounds(self.target.refitter, self.target.name, candidate.structure).formula

    def describe_curve(self, fit: Fit, answer: CurveFormula | None, refit: Fit | None) -> Parameter:
        """Return `answer` with the constants of its `refit`. If no short formula holds, there is only the front."""
        tried = [(self._clip_formula(item), self.compute_relative_error(item.structure)) for item in self.ranked]
        if answer is None or refit is None:
            return Parameter(front=build_front(tried[0], tried[1:]) if tried else ())
        error = self.compute_relative_error(answer)
        return Parameter(
            formula=answer.formula,
            rivals=tuple(map(self._clip_formula, self.target.select_alternatives(self.ranked))),
            template=answer.template,
            constants=describe_constants(
                fit.model, {symbol.name: refit.constants[symbol.name] for symbol in answer.values}
            ),
            search=answer.search,
            relative_error=to_finite_or_none(error),
            front=build_front((answer.formula, error), tried[1:]),
        )


def rank_formulas(target: CurveTarget, deadline: Deadline) -> CurveRanking:
    search = StructureSearch(target, deadline)
    with deadline.stop_on_timeout():
        search.run()
    return CurveRanking.from_search(search)


def select_jointly(rankings: dict[str, CurveRanking], deadline: Deadline) -> dict[str, CurveFormula]:
    """Return the best formulas that hold together, and update `rankings` to those beside the other formulas."""
    chi_squares = {
        name: ranking.ranked[0].fit / compute_acceptance_threshold(ranking.target.refitter, name)
        for name, ranking in rankings.items()
        if ranking.ranked and not ranking.ranked[0].lack_of_fit.any()
    }
    chosen = {name: rankings[name].ranked[0].structure for name in chi_squares}
    while len(chosen) > 1:
        for name in chosen:
            target, (best, *others) = copy(rankings[name].target), rankings[name].ranked
            close = [other for other in others if other.compute_score(1.0) < best.compute_score(1.0) + FIT_MARGIN]
            target.fixed = {other: formula for other, formula in chosen.items() if other != name}
            target.seeds, target.proposals = [item.structure for item in (best, *close)], []
            if (ranking := CurveRanking.from_search(StructureSearch(target, deadline))).ranked:
                rankings[name], chosen[name] = ranking, ranking.ranked[0].structure
        if is_consistent(target.refitter, chosen):
            break
        # Each holds only while another curve is free to compensate for it, so the worst has to go.
        del chosen[max(chosen, key=chi_squares.__getitem__)]
    return chosen


def is_consistent(refitter: FormulaRefitter, formulas: Mapping[str, CurveFormula]) -> bool:
    """Return whether `formulas` fit to within the noise, with any other curves free."""
    trial = refit_formulas(refitter, formulas)[0]
    return trial is not None and trial.delta_chi_square < compute_acceptance_threshold(refitter, *formulas)


def finalize_formulas(
    refitter: FormulaRefitter, chosen: Mapping[str, CurveFormula]
) -> tuple[Fit | None, dict[str, CurveFormula]]:
    """Return the whole fit with the `chosen` formulas, and those with the names that their constants have in it."""
    formulas = _assign_public_names(chosen, refitter.problem.model.symbols)
    formulas = {name: _add_reachable_bounds(refitter, name, formula) for name, formula in formulas.items()}
    while formulas:
        values = {symbol.name: value for formula in formulas.values() for symbol, value in formula.values.items()}
        trial = refitter.try_formulas({name: formula.template for name, formula in formulas.items()}, values)
        if trial is None or (refit := finalize_trial(trial)) is None:
            break
        fitted = {
            name: replace(formula, values={symbol: refit.constants[symbol.name].value for symbol in formula.values})
            for name, formula in formulas.items()
        }
        # The final fit moves the constants again, which can bring another bound within reach.
        formulas = {name: _add_reachable_bounds(refitter, name, formula) for name, formula in fitted.items()}
        if formulas == fitted:
            return refit, formulas
    return None, formulas


def _add_reachable_bounds(refitter: FormulaRefitter, name: str, formula: CurveFormula) -> CurveFormula:
    """Return `formula`, also clipped at each bound of parameter `name` that it can cross within or after the data."""
    return formula.add_bounds(refitter.find_reachable_bounds(name, formula.formula))


def _assign_public_names(formulas: Mapping[str, CurveFormula], taken: Iterable[str]) -> dict[str, CurveFormula]:
    """Return `formulas` with constants named c1, c2, ... throughout, except where the user has named them."""
    used, result = {TIME.name, *taken}, {}
    counts = Counter(symbol.name for formula in formulas.values() for symbol in formula.values)
    unused_names = (name for index in count(1) if (name := f"c{index}") not in used and name not in counts)
    for curve, formula in formulas.items():
        names = {symbol: next(unused_names) if symbol.name[0] == "_" else symbol.name for symbol in formula.values}
        for symbol in names:
            while counts[names[symbol]] > 1 or names[symbol] in used:  # two forms that both say `a` mean two constants
                names[symbol] += f"_{curve}"
            used.add(names[symbol])
        result[curve] = formula.rename_constants(names)
    return result
