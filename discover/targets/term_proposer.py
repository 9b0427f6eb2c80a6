"""The moves of every search over systems of terms."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Protocol

import numpy as np

from discover.proposal import edits
from discover.proposal.equations import SlotProposals, propose_equations
from discover.proposal.library import Catalogue, Library, ValueTables
from discover.proposal.pysr_terms import PysrTerms
from discover.proposal.regression import Regression
from discover.proposal.sinusoids import scan_sinusoids
from discover.search.candidates import Candidate, Effort, Move, Prediction
from discover.settings import (
    CATALOGUE_SIZE,
    FLEXIBLE_COUNT,
    MAX_SCORE_GAP,
    MAX_TERM_COUNT,
    MIN_SCORE_IMPROVEMENT,
    PROPOSAL_COUNT,
    RESTART_GAIN,
)
from discover.symbolic.pysr import SearchPlan
from discover.symbolic.system import TermSystem
from discover.symbolic.term_space import TermSpace
from discover.symbolic.terms import CandidateTerm, Term, count_terms_with_factors, get_form, is_quadratic
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.workers import WorkerPool

Predictions = list[Prediction[TermSystem]]


class Linearization(Protocol):
    """A likelihood to second order about a fitted system. It can be pickled."""

    @property
    def points(self) -> np.ndarray: ...

    def build_regression(self, slot: int, is_screened: bool = False) -> Regression: ...


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """A candidate from which moves start, with what its target knows about it."""

    base: Candidate[TermSystem, Any]
    linearization: Linearization
    covariance: np.ndarray
    tempering: float
    compute_length: Callable[[TermSystem], float]

    @cached_property
    def _base_length(self) -> float:
        return self.compute_length(self.base.structure)

    def predict_score(self, system: TermSystem, cost_change: float) -> Prediction[TermSystem]:
        """`cost_change` is the predicted change in the negative log-likelihood, before tempering."""
        return Prediction(system, self.tempering * cost_change + self.compute_length(system) - self._base_length)


class Catalogues:
    """The terms that each equation may draw on. Unless it `is_builtin`, there is only the constant."""

    def __init__(self, space: TermSpace, is_builtin: bool):
        self.space, self.is_builtin = space, is_builtin
        self._catalogues: dict[tuple[int, bool], Catalogue] = {}
        self._tables: ValueTables | None = None

    def get_catalogue(self, slot: int, has_factors: bool) -> Catalogue:
        if (slot, has_factors) not in self._catalogues:
            space = self.space
            size = CATALOGUE_SIZE * min(max(len(space.variables), 2), 4) if self.is_builtin else 1
            products = space.factor_products if has_factors else [CandidateTerm(Term(space.unit_powers), {})]
            self._catalogues[slot, has_factors] = Catalogue(space, slot, products, size)
        return self._catalogues[slot, has_factors]

    def get_tables(self, points: np.ndarray) -> ValueTables:
        if self._tables is None or self._tables.points is not points:
            self._tables = ValueTables(self.space, points)
        return self._tables

    def __reduce__(self) -> tuple[Callable[[bytes], Catalogues], tuple[bytes]]:
        """It goes with every task, so it is serialised once, and a worker caches it with its catalogues."""
        return _deserialize_catalogues, (self._serialized,)

    @cached_property
    def _serialized(self) -> bytes:
        return pickle.dumps((self.space, self.is_builtin))


@lru_cache(maxsize=1)
def _deserialize_catalogues(serialized: bytes) -> Catalogues:
    return Catalogues(*pickle.loads(serialized))


@dataclass(frozen=True, eq=False)
class _SlotTask:
    """The proposals for one equation, which a worker can compute."""

    catalogues: Catalogues
    linearization: Linearization
    system: TermSystem
    tempering: float
    has_lack_of_fit: bool
    slot: int
    effort: Effort
    extra_terms: Sequence[CandidateTerm]
    sinusoid_variables: Sequence[int]
    max_term_count: int

    def __call__(self) -> SlotProposals:
        system, slot, screens = self.system, self.slot, self.effort >= Effort.SCREEN
        regression = replace(self.linearization.build_regression(slot, screens), tempering=self.tempering)
        extra_terms = list(self.extra_terms)
        for variable in self.sinusoid_variables if screens else ():
            extra_terms += scan_sinusoids(regression, variable, system.equations[slot], system.constants)
        catalogue = self.catalogues.get_catalogue(slot, screens)
        return propose_equations(
            Library(self.catalogues.get_tables(regression.points), catalogue, system, slot, extra_terms),
            regression,
            system.evaluate_equation(slot, regression.points),
            self.max_term_count,
            screens=screens,
            composes=self.effort >= Effort.COMPOSE,
            has_lack_of_fit=self.has_lack_of_fit,
        )


class TermProposer:
    """It remembers the best terms of earlier moves, so that cheap moves can recombine them.

    The equations at `fixed_slots` keep their form. Sinusoids of any frequency are sought in `sinusoid_variables`.
    """

    def __init__(
        self,
        space: TermSpace,
        plan: SearchPlan,
        workers: WorkerPool | None = None,
        *,
        fixed_slots: Container[int] = (),
        sinusoid_variables: Sequence[int] = (),
        max_term_count: int = MAX_TERM_COUNT,
    ):
        self.space, self.plan, self.workers, self.fixed_slots = space, plan, workers or WorkerPool(), fixed_slots
        self.slots = [slot for slot in range(max(space.state_count, 1)) if slot not in fixed_slots]
        self.notes: list[str] = []
        self.external_terms: list[CandidateTerm] = []  # from PySR
        self._catalogues, self._max_term_count = Catalogues(space, plan.builtin), max_term_count
        has_sinusoids = plan.builtin and "trigonometric" in space.grammar.families
        self._sinusoid_variables = sinusoid_variables if has_sinusoids else ()
        self._known_terms: dict[int, dict[object, CandidateTerm]] = {slot: {} for slot in self.slots}
        self._efforts: dict[int, Effort] = {}  # of the last screen of each slot
        self._forms_before_pysr: dict[int, object] = {}
        self.latest_predictions: dict[int, Predictions] = {}  # by slot, best first

    def compute_length(self, system: TermSystem) -> float:
        return self.space.compute_length(system)

    def get_source(self, system: TermSystem, slot: int) -> str:
        """Return "builtin" or "pysr", for the proposer to which one equation of `system` is due."""
        form = get_form(system.equations[slot])
        has_changed = self._forms_before_pysr.get(slot, form) != form
        has_external_term = any(term.factors and term.form in form for term, _ in self.external_terms)
        return "pysr" if not self.plan.builtin or (has_changed and has_external_term) else "builtin"

    def list_moves(self, base: Candidate[TermSystem, Any], restart_count: int) -> Iterator[Sequence[Move]]:
        """While the fit is poor, a move is repeated only after a large gain. Later, cheap ones always are."""
        system, is_poor = base.structure, bool(base.lack_of_fit.any())
        forms = {slot: get_form(system.equations[slot]) for slot in self.slots}
        if not self.plan.builtin:
            yield [Move(Effort.PYSR, slot, "first") for slot in self.slots]
        simplification = [Move(Effort.SIMPLIFY, context=system.key)]
        if not is_poor or any(edits.list_reshaped_pairs(system)):
            yield simplification
        # With many more fluxes than states, it is a series expansion and no mechanism.
        if all(map(is_quadratic, system.terms)) and len(system.fluxes) <= 2 * len(self.slots) + 2:
            yield [Move(Effort.SHARE, context=restart_count if is_poor else system.key)]
        poor_slots = [slot for slot in self.slots if base.lack_of_fit[slot]]
        unscreened = [slot for slot in self.slots if slot not in self._efforts]
        first_screens = [Move(Effort.SCREEN, slot) for slot in unscreened if slot in poor_slots]
        # A polynomial that has grown so long is probably the series expansion of a factor.
        if expansions := [slot for slot in unscreened if len(forms[slot]) > FLEXIBLE_COUNT]:
            yield first_screens
            yield [Move(Effort.COMPOSE, slot, forms[slot]) for slot in expansions]
        # Recombining would patch a factor that is nearly right, before a search inside it could correct it.
        uncomposed = [slot for slot in poor_slots if self._efforts.get(slot) == Effort.SCREEN]
        yield [Move(Effort.COMPOSE, slot, (forms[slot], restart_count)) for slot in uncomposed]
        yield [
            Move(Effort.RECOMBINE, slot, (forms[slot], restart_count) if is_poor else system.key) for slot in self.slots
        ]
        yield simplification
        yield first_screens
        # An equation with so many factors that still lacks fit would only gain more.
        growing = [slot for slot in poor_slots if count_terms_with_factors(system.equations[slot]) < FLEXIBLE_COUNT]
        yield [Move(Effort.COMPOSE, slot, (forms[slot], restart_count)) for slot in growing]
        yield [Move(Effort.COMPOSE, slot, forms[slot]) for slot in self.slots if slot not in poor_slots]
        if self.plan.pysr:
            yield [Move(Effort.PYSR, slot) for slot in self.slots]

    def propose_structures(self, near: Neighbourhood, moves: Sequence[Move]) -> list[Predictions]:
        if moves[0].effort == Effort.SIMPLIFY:
            return self._propose_simplifications(near)
        if moves[0].effort == Effort.SHARE:
            return []
        slots = [move.slot for move in moves if move.slot is not None]
        results = self.propose_slots(near, slots, moves[0].effort)
        groups = [self._predict_slot_scores(near, slot, result) for slot, result in zip(slots, results, strict=True)]
        return [_combine_slots(near, slots, results, groups), *groups]

    def run_pysr(self, system: TermSystem, searches: Sequence[Callable[[], PysrTerms]], deadline: Deadline) -> None:
        """Add the terms of `searches`, which later moves try in every equation."""
        self._forms_before_pysr = {slot: get_form(system.equations[slot]) for slot in self.slots}
        for result in self.workers.run_in_order(searches):
            self.external_terms += result.candidates
            self.notes += result.notes
            deadline.stopped |= result.has_timed_out

    def propose_slots(self, near: Neighbourhood, slots: Sequence[int], effort: Effort) -> list[SlotProposals]:
        if effort >= Effort.SCREEN:
            self._efforts.update(dict.fromkeys(slots, effort))
        base = near.base
        create_task = partial(_SlotTask, self._catalogues, near.linearization, base.structure, near.tempering)
        tasks = [
            create_task(
                bool(base.lack_of_fit[slot]),
                slot,
                effort,
                [*self.space.extra_terms, *self.external_terms, *self._known_terms[slot].values()],
                self._sinusoid_variables,
                self._max_term_count,
            )
            for slot in slots
        ]
        return list(self.workers.run_in_order(tasks))

    def _predict_slot_scores(self, near: Neighbourhood, slot: int, result: SlotProposals) -> Predictions:
        system, refitted = near.base.structure, result.refitted
        # If the equation gains from coefficients of its own, then its ties are wrong.
        keeps_ties = refitted is None or result.present_cost - refitted.cost < MAX_SCORE_GAP / 2
        reference_cost = refitted.cost if refitted and keeps_ties else result.present_cost
        scored, predictions = [], []
        for proposal in result.proposals:
            cost_change = (proposal.cost - reference_cost) / near.tempering
            changed = system.replace_equation(slot, proposal.equation, proposal.constants, keeps_ties)
            predictions.append(near.predict_score(changed, cost_change))
            scored.append((predictions[-1].score_change, proposal))
            if everywhere := edits.replace_shared_terms(system, slot, proposal):
                predictions.append(near.predict_score(everywhere, cost_change))
        known = self._known_terms[slot]
        for _, proposal in sorted(scored, key=lambda item: item[0])[PROPOSAL_COUNT // 2 :: -1]:
            for term in (term for term in proposal.equation if term.factors):
                known.pop(term.form, None)
                known[term.form] = CandidateTerm.from_term(term, proposal.constants)
        self._known_terms[slot] = dict(list(known.items())[-2 * PROPOSAL_COUNT :])
        self.latest_predictions[slot] = sorted(predictions, key=lambda prediction: prediction.score_change)
        return predictions

    def _propose_simplifications(self, near: Neighbourhood) -> list[Predictions]:
        system, points = near.base.structure, near.linearization.points
        dropped = edits.list_dropped_terms(system, near.covariance, 2 * RESTART_GAIN / near.tempering)
        predictions = [near.predict_score(*edit) for edit in dropped]
        predictions += self._propose_ties(near)
        max_cost_change = self.space.term_length / near.tempering
        predictions.append(
            near.predict_score(*edits.drop_insignificant_terms(system, near.covariance, max_cost_change))
        )
        values = system.evaluate(points)
        # No test predicts these, since they leave the range in which the linearisation holds.
        specializations = [
            Prediction(special.match_coefficients(points, values), -MIN_SCORE_IMPROVEMENT)
            for special in (
                *edits.list_reshaped_pairs(system),
                *edits.list_specializations(system, near.covariance / near.tempering),
            )
        ]
        return [predictions, specializations]

    def _propose_ties(self, near: Neighbourhood) -> Predictions:
        system = near.base.structure
        ties = edits.list_ties(system, near.covariance, self.fixed_slots)
        ties = [tie for tie in ties if near.tempering * tie.cost_change < MAX_SCORE_GAP]
        singles = [near.predict_score(*edits.apply_ties(system, [tie])) for tie in ties]
        favourable = [tie for tie, single in zip(ties, singles, strict=True) if single.score_change < 0]
        # A tie that does not pay is no alternative, since it leaves every equation its form.
        predictions = [single for single in singles if single.score_change < 0]
        return [*predictions, near.predict_score(*edits.apply_ties(system, favourable))] if favourable else []


def _combine_slots(
    near: Neighbourhood, slots: Sequence[int], results: Sequence[SlotProposals], groups: Sequence[Predictions]
) -> Predictions:
    """Return the system with the best proposal for every slot at once, if any promises a gain."""
    base = system = near.base.structure
    improvements = []
    for slot, result, predictions in zip(slots, results, groups, strict=True):
        best = min(predictions, key=lambda prediction: prediction.score_change, default=None)
        if best and best.score_change < -MIN_SCORE_IMPROVEMENT and best.structure.key != base.key:
            improvements.append(best)
            form = get_form(best.structure.equations[slot])
            proposal = next(item for item in result.proposals if get_form(item.equation) == form)
            system = edits.merge_equation(system, base, slot, proposal)
    if len(improvements) < 2:
        return improvements
    return [Prediction(system, sum(improvement.score_change for improvement in improvements))]
