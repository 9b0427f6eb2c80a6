"""A formula in place of one free curve of a fit, scored by refitting it inside the equations."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import sympy as sp

from discover.proposal.regression import Regression
from discover.search.candidates import Candidate, Effort, Move, Prediction, SearchTarget, compute_gap
from discover.search.loop import StructureSearch
from discover.settings import MAX_ALTERNATIVE_COUNT, MAX_SCORE_GAP, MAX_TERM_COUNT
from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import SearchPlan
from discover.targets.curve_formula import CurveFormula
from discover.targets.regression import RegressionCandidate, RegressionTarget, build_formula_proposer
from dynamics.errors import FitError
from dynamics.expressions import TIME
from dynamics.runtime.deadline import Deadline
from dynamics.statistics.metrics import compute_relative_l2
from pinn.estimation.interfaces import TermRegression
from pinn.formulas.refits import FormulaRefitter, FormulaTrial

CurveCandidate = Candidate[CurveFormula, float]
"""Its `fit` is its chi-square less that of the free curves."""


def refit_formulas(
    refitter: FormulaRefitter, formulas: Mapping[str, CurveFormula]
) -> tuple[FormulaTrial | None, dict[str, CurveFormula]]:
    """Return the refit with all these formulas in place of their curves, and the formulas with its constants.

    A formula that crosses a bound of its parameter within the data is clipped there.
    """
    names = {curve: {symbol: f"_{symbol}_{curve}" for symbol in item.values} for curve, item in formulas.items()}
    trial = refitter.try_formulas(
        {curve: item.rename_constants(names[curve]).template for curve, item in formulas.items()},
        {names[curve][symbol]: value for curve, item in formulas.items() for symbol, value in item.values.items()},
    )
    if trial is None:
        return None, dict(formulas)
    values, fitted, clipped = trial.values, {}, {}
    for curve, item in formulas.items():
        fitted[curve] = replace(item, values={symbol: values[name] for symbol, name in names[curve].items()})
        fitted[curve] = fitted[curve].normalize_sinusoids()
        clipped[curve] = fitted[curve].add_bounds(refitter.find_crossed_bounds(curve, fitted[curve].formula, trial))
    return (trial, fitted) if clipped == fitted else refit_formulas(refitter, clipped)


def compute_acceptance_threshold(refitter: FormulaRefitter, *curves: str) -> float:
    """Return the rise in chi-square that chance could leave when these curves follow their true formulas."""
    return 6 + 3 * math.sqrt(2 * sum(map(refitter.count_curve_dof, curves)))


def search_linearized_curve(
    curve: TermRegression,
    points: Mapping[sp.Symbol, np.ndarray],
    grammar: Grammar,
    plan: SearchPlan,
    sample_count: float,
    seed: int,
    deadline: Deadline,
    max_term_count: int = MAX_TERM_COUNT,
    max_shape_count: float = math.inf,
    max_effort: Effort = Effort.PYSR,
) -> StructureSearch:
    """Search for `curve` as a function of these variables, under the second-order model of its likelihood."""
    inputs = np.array(list(points.values()))
    regression = Regression(inputs, curve.whiten, curve.target, 1.0, len(curve.target))
    proposer = build_formula_proposer(inputs, list(points), grammar, plan, sample_count, max_term_count)
    weights = np.sum(np.atleast_2d(curve.weights) ** 2, axis=0)
    target = RegressionTarget(proposer, regression, curve.free_values, weights, seed, deadline, max_shape_count)
    search = StructureSearch(target, Deadline())
    search.run(Effort.SCREEN if deadline.expired and plan.builtin else max_effort)
    if proposer.notes and not (plan.builtin or deadline.stopped):
        raise FitError(proposer.notes[0])
    return search


def convert_candidate(target: RegressionTarget, candidate: RegressionCandidate, origin: int = 0) -> CurveFormula:
    system = candidate.structure
    source, length = target.proposer.get_source(system, 0), target.space.compute_length(system)
    return CurveFormula.from_system(system, list(target.space.symbols), source, length, origin)


class CurveTarget(SearchTarget[CurveFormula, float]):
    """The curve `name` takes each formula in turn, while the others are free or have their `fixed` formulas.

    The search starts from `seeds`, and its one move refits the best `proposals`.
    """

    adapts_noise = False

    def __init__(
        self,
        refitter: FormulaRefitter,
        name: str,
        curve: TermRegression,
        seeds: Sequence[CurveFormula],
        proposals: Sequence[CurveFormula],
        fixed: Mapping[str, CurveFormula],
    ):
        self.refitter, self.name, self.curve = refitter, name, curve
        self.seeds, self.proposals, self.fixed = seeds, proposals, fixed
        self.known: Mapping[Hashable, CurveCandidate] = {}  # refits that need not be repeated
        self._prediction_offset: float | None = None  # a refit's chi-square less the predicted one

    def list_initial_candidates(self) -> Sequence[CurveCandidate]:
        """If no seed can be integrated, the first has an infinite cost."""
        candidates = list(filter(None, map(self.fit_formula, self.seeds)))
        return candidates or [self.build_candidate(self.seeds[0], math.inf)]

    def list_moves(self, base: CurveCandidate, restart_count: int) -> Iterator[Sequence[Move]]:
        yield [Move(Effort.RECOMBINE, context=restart_count)]

    def propose_structures(
        self, base: CurveCandidate, moves: Sequence[Move], tempering: float
    ) -> Sequence[Sequence[Prediction[CurveFormula]]]:
        reference = self._predict_score(base.structure, tempering)
        scores = (self._predict_score(formula, tempering) - reference for formula in self.proposals)
        return [[Prediction(*pair) for pair in zip(self.proposals, scores, strict=True)]]

    def _predict_score(self, formula: CurveFormula, tempering: float) -> float:
        chi_square = self.curve.compute_delta_chi_square(formula.formula)
        return float(np.nan_to_num(self.build_candidate(formula, chi_square).compute_score(tempering), nan=1e300))

    def compute_length(self, structure: CurveFormula) -> float:
        return structure.length

    def fit_structures(
        self, structures: Sequence[CurveFormula], warm_start: CurveCandidate, max_costs: Sequence[float]
    ) -> Iterator[CurveCandidate | None]:
        return map(self.fit_formula, structures)

    def fit_formula(self, formula: CurveFormula) -> CurveCandidate | None:
        if known := self.known.get(formula.key):
            return self.build_candidate(known.structure, known.fit)
        # Clips that the data do not reach are left out, since SymPy is slow to build Min and Max.
        formula = formula.add_bounds(self.refitter.find_crossed_bounds(self.name, formula.formula, None))
        is_predictable = self.refitter.is_costly and formula.variables <= {TIME}
        predicted = self.curve.compute_delta_chi_square(formula.formula) if is_predictable else math.nan
        if is_predictable and self._prediction_offset is not None:
            return self.build_candidate(formula, predicted + self._prediction_offset)
        trial, fitted = refit_formulas(self.refitter, {**self.fixed, self.name: formula})
        if trial is None:
            return None
        # Once a costly refit has confirmed a prediction, the others are trusted.
        if abs(offset := trial.delta_chi_square - predicted) < 5 * compute_acceptance_threshold(
            self.refitter, self.name
        ):
            self._prediction_offset = offset
        return self.build_candidate(fitted[self.name], trial.delta_chi_square)

    def build_candidate(self, formula: CurveFormula, delta_chi_square: float) -> CurveCandidate:
        has_lack_of_fit = not delta_chi_square < compute_acceptance_threshold(self.refitter, self.name, *self.fixed)
        length = self.compute_length(formula)
        return Candidate(formula, delta_chi_square, delta_chi_square / 2, length, np.array([has_lack_of_fit]))

    def select_alternatives(self, ranked: Sequence[CurveCandidate]) -> list[CurveCandidate]:
        """Return those close to the first of `ranked`, unless they equal a better one to five digits."""
        seen, alternatives = [self.curve.evaluate(ranked[0].structure.formula)], []
        for other in (candidate for candidate in ranked[1:] if compute_gap(candidate, ranked[0]) < MAX_SCORE_GAP):
            values = self.curve.evaluate(other.structure.formula)
            if other.structure.variables and min(compute_relative_l2(values, known) for known in seen) > 1e-5:
                seen.append(values)
                alternatives.append(other)
        return alternatives[:MAX_ALTERNATIVE_COUNT]
