"""Formulas for a fit's curves: proposed from the networks, then refitted inside the ODE against the raw data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import sympy as sp
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from discover.curves.substitution import CurveRanking, finalize_formulas, rank_formulas, select_jointly
from discover.search.candidates import Effort
from discover.settings import FIT_MARGIN, FLEXIBLE_COUNT, MAX_COMPOSITE_VARIABLES, MAX_FREE_CURVE_LEAD, PROPOSAL_COUNT
from discover.symbolic import priors
from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import SearchPlan, resolve_search
from discover.targets.curve import CurveTarget, convert_candidate, search_linearized_curve
from discover.targets.curve_formula import CurveFormula, fit_user_form
from discover.targets.regression import RegressionTarget
from dynamics.expressions import TIME, compile_array_function, differentiate
from dynamics.results.record import Parameter, Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress
from dynamics.statistics.estimates import Estimate
from dynamics.statistics.metrics import compute_relative_l2
from pinn.estimation.interfaces import OutputGrid
from pinn.formulas.discrepancy import Alternatives, compute_forecast_errors
from pinn.formulas.refits import FormulaRefitter
from pinn.inference.record import ForecastErrors, build_record
from pinn.result import Fit

TIME_GRAMMAR = Grammar(("polynomial", "rational", "exponential", "trigonometric", "power"), degree=3)
_STATE_GRAMMAR = Grammar(("polynomial", "rational", "hill", "exponential", "power"), degree=2)


@dataclass(frozen=True)
class CurveLaws:
    laws: Mapping[str, Parameter]  # for the curves of a fit
    refit: Fit | None  # the model refitted with the formulas, if any curve has one that is not a number
    constants: Mapping[str, Estimate]  # the ones to report: from the refit when every curve has a formula
    notes: tuple[str, ...] = ()
    errors: ForecastErrors | None = None  # of `refit`, allowing for its formulas being wrong

    def to_record(self, fit: Fit) -> Record:
        """Return the record of `fit`, with these formulas for its curves."""
        names = fit.model.symbols
        record = build_record(fit, self.refit, self.constants, self.laws, self.errors)
        dense = {
            names[safe]: replace(
                record.dense_curves[names[safe]],
                formula=evaluate_along_run(law.formula, self.refit or fit, fit.dense_times),
            )
            for safe, law in self.laws.items()
            if law.formula is not None
        }
        return replace(record, dense_curves=record.dense_curves | dense, notes=(*record.notes, *self.notes))


@threadpool_limits.wrap(1)
@np.errstate(all="ignore")
def distil_curves(
    fit: Fit, *, search: str = "auto", seed: int = 0, budget: float | None = None, progress: Progress = skip_progress
) -> CurveLaws:
    """Find a formula for each curve of `fit`."""
    free = [name for name in fit.curves if name not in fit.constants]
    if not free:
        return CurveLaws(
            _describe_constant_curves(fit, fit.constants), None, fit.constants, tuple(_describe_unused_forms(fit))
        )
    if fit.model.form:  # a refit for each formula would cost too much beyond ordinary equations
        return CurveLaws(
            _describe_constant_curves(fit, fit.constants) | dict.fromkeys(free, Parameter(search="none")),
            None,
            fit.constants,
        )
    refitter, deadline, curves = FormulaRefitter(fit), Deadline(budget), {}
    for index, name in enumerate(free):
        progress("Finding formulas", index / len(free))
        curves[name] = _ParameterSearch(fit, refitter, name, resolve_search(search), seed, deadline)
    rankings = {name: curve.ranking for name, curve in curves.items()}
    chosen = select_jointly(rankings, deadline)
    for name, curve in curves.items():
        curve.ranking = rankings[name]
    refit, forms = finalize_formulas(
        refitter, {name: chosen[name] for name in chosen if not curves[name].is_outscored()}
    )
    if refit is None or refit.status != "converged" or not refit.is_usable:
        refit, forms = None, {}
    constants = fit.constants
    if refit is not None and len(forms) == len(free):
        constants = {name: refit.constants[name] for name in fit.constants}
    laws = _describe_constant_curves(fit, constants) | {
        name: curve.ranking.describe_curve(fit, forms.get(name), refit) for name, curve in curves.items()
    }
    errors = None
    if refit is not None:
        alternatives = {name: curves[name].compute_alternatives(form) for name, form in forms.items()}
        errors = compute_forecast_errors(fit, refit, laws, alternatives)
    progress("Finding formulas", 1.0)
    notes = [note for name, curve in curves.items() for note in (*curve.notes, *curve.list_notes(laws[name]))]
    return CurveLaws(
        laws, refit, constants, (*notes, *_describe_unused_forms(fit), *describe_inexact_formulas(fit, refit)), errors
    )


def describe_inexact_formulas(fit: Fit, refit: Fit | None) -> list[str]:
    """Formulas are compared to five digits, so on exact data a close imitation holds too."""
    if refit is None:
        return []
    observations = fit.solution.problem.observations
    formula_noise, curve_noise = (
        float(observations.compute_relative_noise(item.solution.hyperparameters.noise).max()) for item in (refit, fit)
    )
    if formula_noise < 10 * curve_noise:
        return []
    return [
        f"The formulas follow the data to {formula_noise:.0e} of their size, and the free curves to {curve_noise:.0e}. "
        "Unless the data carry an error that large, as from an ODE solver, the formulas are close imitations and not "
        "the law."
    ]


def _describe_constant_curves(fit: Fit, constants: Mapping[str, Estimate]) -> dict[str, Parameter]:
    values = {name: constants[name].value for name, curve in fit.curves.items() if curve.verdict == "constant"}
    return {
        name: Parameter(
            formula=sp.Float(value),
            search="builtin",
            relative_error=compute_relative_l2(value, fit.curves[name].dense.value),
        )
        for name, value in values.items()
    }


def evaluate_along_run(formula: sp.Expr, refit: Fit, times: np.ndarray) -> np.ndarray:
    """Return the formula's values along the first run, the only one if it uses a state or an input."""
    if formula.free_symbols <= {TIME}:
        return compile_array_function([TIME], [formula])(times)[0]
    grid = OutputGrid(times, np.r_[0, np.full(len(refit.runs), len(times))])
    arguments = [
        times,
        *refit.solution.evaluate_states(grid).T,
        *(signal.at(times) for signal in refit.solution.problem.source.runs[0].inputs),
    ]
    variables = [TIME, *map(sp.Symbol, (*refit.model.states, *refit.model.inputs))]
    return compile_array_function(variables, [formula])(*arguments)[0]


def _describe_unused_forms(fit: Fit) -> list[str]:
    return [
        f"A constant suffices for {fit.model.symbols[name]}, so the data do not support the form given for it."
        for name, curve in fit.curves.items()
        if curve.verdict == "constant" and fit.model.parameters[name].form is not None
    ]


class _ParameterSearch:
    """The formulas for one curve: the user's form if it holds, and otherwise formulas in time and in each state."""

    def __init__(self, fit: Fit, refitter: FormulaRefitter, name: str, plan: SearchPlan, seed: int, deadline: Deadline):
        self.fit, self.refitter, self.name, self.seed, self.deadline = fit, refitter, name, seed, deadline
        self.curve = refitter.linearize_term(name)
        self.rejected: CurveFormula | None = None
        self.notes: list[str] = []
        times = self.curve.points[TIME]
        # Times far from zero, such as years, count from the start. An exact origin costs no constant.
        self.origin = math.floor(times.min()) if abs(times.min()) > 2 * np.ptp(times) else 0
        self.ranking = CurveRanking(self._build_target([], []), [])
        if (given := fit.model.parameters[name].form) is not None:
            forms = [self._fit_user_form(given, origin) for origin in dict.fromkeys([self.origin, 0])]
            ranking = rank_formulas(self._build_target(forms, []), Deadline())
            if ranking.ranked and not ranking.ranked[0].lack_of_fit.any():
                self.ranking = replace(ranking, ranked=ranking.ranked[:1])
                return
            self.rejected = ranking.ranked[0].structure if ranking.ranked else forms[0]
        # Beside a confounded curve that is left free, any formula would hold.
        if fit.curves[name].verdict == "varying" and not deadline.expired:
            self.ranking = rank_formulas(self._propose_formulas(plan), deadline)

    def _build_target(self, seeds: list[CurveFormula], proposals: list[CurveFormula]) -> CurveTarget:
        return CurveTarget(self.refitter, self.name, self.curve, seeds, proposals, {})

    def _fit_user_form(self, form: sp.Expr, origin: int) -> CurveFormula:
        curve = replace(self.curve, points={**self.curve.points, TIME: self.curve.points[TIME] - origin})
        formula = fit_user_form(self.fit.model.substitute_known(form), curve, np.random.default_rng(self.seed))
        return replace(formula, origin=origin, length=priors.SHIFTED_ORIGIN if origin else 0.0)

    def _propose_formulas(self, plan: SearchPlan) -> CurveTarget:
        """A formula with more powers and factors than these would pass for any smooth curve."""
        points = self.curve.points
        times = {TIME: points[TIME] - self.origin}
        scored = self._search_variable(times, TIME_GRAMMAR, plan, FLEXIBLE_COUNT, FLEXIBLE_COUNT - 1, Effort.PYSR)
        for state in self._list_correlated_states() if plan.builtin else ():
            for score, formula in self._search_variable(
                {state: points[state]}, _STATE_GRAMMAR, plan, 2, 2, Effort.SCREEN
            )[:2]:
                if penalty := (priors.STATE_IN_CURVE + math.log(len(points))) * formula.body.count(state):
                    scored.append((score + penalty, replace(formula, length=formula.length + penalty, origin=0)))
        formulas = [formula for _, formula in sorted(scored, key=lambda item: item[0])]
        # The second-order model holds only near the free curve, so the best shorter formulas are refitted too.
        best_by_size = {len(formula.values): formula for formula in reversed(formulas)}
        shorter = [best_by_size[size] for size in sorted(best_by_size) if size < len(formulas[0].values)]
        return self._build_target([formulas[0], *shorter[-2:]], formulas)

    def _search_variable(
        self,
        points: Mapping[sp.Symbol, np.ndarray],
        grammar: Grammar,
        plan: SearchPlan,
        max_term_count: int,
        max_shape_count: int,
        max_effort: Effort,
    ) -> list[tuple[float, CurveFormula]]:
        """Return the best short formulas with their predicted scores, and the best of each smaller size."""
        sample_count = self.refitter.effective_sample_size
        search = search_linearized_curve(
            self.curve,
            points,
            grammar,
            plan,
            sample_count,
            self.seed,
            self.deadline,
            max_term_count,
            max_shape_count,
            max_effort,
        )
        assert isinstance(target := search.target, RegressionTarget)
        self.notes += target.proposer.notes
        ranked = [
            item for item in search.rank_candidates() if item.structure.parameter_count and item.length < math.inf
        ]
        close = [item for item in ranked[:PROPOSAL_COUNT] if search.compute_gap(item) < FIT_MARGIN]
        best_by_size = {item.structure.parameter_count: item for item in reversed(ranked)}
        shorter = [item for size, item in best_by_size.items() if size < ranked[0].structure.parameter_count]
        selected = dict.fromkeys([*close, *shorter])
        return [(item.compute_score(1.0), convert_candidate(target, item, self.origin)) for item in selected]

    def _list_correlated_states(self) -> list[sp.Symbol]:
        """With several runs, a state has no one value at a time, and the curve's points hold none."""
        correlations = {
            symbol: abs(np.corrcoef(values, self.curve.free_values)[0, 1])
            for symbol, values in self.curve.points.items()
            if symbol != TIME and np.ptp(values)
        }
        return sorted(correlations, key=correlations.__getitem__, reverse=True)[: MAX_COMPOSITE_VARIABLES // 2]

    def is_outscored(self) -> bool:
        """Return whether a searched formula is so much longer than the free curve that it only imitates it."""
        if self.fit.model.parameters[self.name].form is not None and self.rejected is None:
            return False
        free_score, answer_score = self._compute_scores()
        return answer_score > free_score + MAX_FREE_CURVE_LEAD

    def _compute_scores(self) -> tuple[float, float]:
        """Return the scores of the free curve and of the best formula, in nats.

        Each is scored by half its χ² plus its description length. As in BIC, the free curve's length is that of one
        constant for each degree of freedom, and no formula's length is less than that of its constants.
        """
        refitter, best = self.refitter, self.ranking.ranked[0]
        constant_length = 0.5 * math.log(max(refitter.effective_sample_size, 8.0))
        # A formula's χ² is net of the free curve's penalty, whose expected value is 1 for each degree of freedom.
        free_score = (constant_length - 0.5) * refitter.count_curve_dof(self.name)
        prior = refitter.solution.hyperparameters.curve_priors[self.name]
        if prior.frequency and _has_sinusoid(best.structure):
            # The two share a structure and a frequency, so neither may gain by them.
            free_score += priors.SINUSOID + constant_length
        return free_score, best.cost + max(best.length, constant_length * len(best.structure.values))

    def compute_alternatives(self, answer: CurveFormula) -> Alternatives:
        """Return the posterior probabilities of the free curve and of the alternatives to `answer`."""
        others = self.ranking.target.select_alternatives(self.ranking.ranked)
        scores = [*self._compute_scores(), *(other.compute_score(1.0) for other in others)]
        probabilities = softmax(-np.array(scores)).tolist()
        free_probability, in_time = probabilities[0], {}
        for other, probability in zip(others, probabilities[2:], strict=True):
            if answer.variables | other.structure.variables <= {TIME}:
                in_time[other.structure.formula] = probability
            else:  # their difference depends on the trajectory, so the free curve stands in for it
                free_probability += probability
        return Alternatives(free_probability, in_time)

    def list_notes(self, law: Parameter) -> list[str]:
        names = self.fit.model.symbols
        name, notes = names[self.name], []
        if self.rejected is not None:
            values = ", ".join(f"{symbol} = {value:.4g}" for symbol, value in self.rejected.values.items())
            error = self.ranking.compute_relative_error(self.rejected)
            notes.append(
                f"The data do not support the form given for {name}. At its best ({values}), it is {error:.2%} "
                "from the curve, which is more than noise can explain."
                + "".join(
                    f" In it, {names[symbol.name]} is the model's own, not a new constant."
                    for symbol in sorted(self.rejected.variables - {TIME}, key=str)
                )
            )
        if law.formula is None and self.deadline.expired:
            notes.append(f"The time ran out before the search for a formula for {name} had finished.")
        elif law.formula is not None and (states := law.formula.free_symbols - {TIME}):
            notes.append(
                f"{name} is explained better by {names[states.pop().name]} than by time. The equations may lack a "
                "term, such as a saturation: consider writing this formula into them."
            )
        elif states := next(filter(None, (rival.free_symbols - {TIME} for rival in law.rivals)), None):
            notes.append(
                f"{name} is explained about as well by {names[states.pop().name]} as by time: see its rivals. "
                "A run from another start would tell them apart."
            )
        return notes


def _has_sinusoid(form: CurveFormula) -> bool:
    """Return whether `form` has a sine or cosine in time whose frequency is constant."""
    frequencies = (differentiate(sinusoid.args[0], TIME) for sinusoid in form.body.atoms(sp.sin, sp.cos))
    return any(frequency != 0 and not frequency.has(TIME) for frequency in frequencies)
