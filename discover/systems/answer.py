"""The outcome of a search for a system, and the mark of each of its equations and reactions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from discover.search.assessment import TOO_FEW_SAMPLES, Alternative, has_too_few_samples, select_alternatives
from discover.search.support import Assessment, OmittedTermBound, Support, classify_support
from discover.settings import (
    FLEXIBLE_COUNT,
    MAX_SCORE_GAP,
    MAX_SHORT_CONSTANT_COUNT,
    MAX_UNEXPLAINED_FRACTION,
)
from discover.symbolic.system import Flux, TermSystem
from discover.symbolic.terms import TermForm, count_constants, count_terms_with_factors
from discover.targets.integrated import IntegratedFit, IntegratedTarget
from discover.targets.variables import Spline, SystemCandidate, SystemTargetBase
from discover.trajectories.fitting import SystemFit
from discover.trajectories.mesh import Mesh
from dynamics.results.record import MARKS

_MISSING_VARIABLE_HINT = "A state or an input may be missing: a model file can say so."
_UNSUPPORTED_FACTOR = "it shares a factor with an equation that the data do not single out"
_SUPPORTED_REACTION = "The probable mechanisms all have this reaction, with this rate law."
_MAX_RATE_CONSTANT_ERROR = 0.25  # relative standard error; the 95% interval then spans a factor of three


@dataclass(frozen=True, eq=False)
class Answer:
    """`fit` is that of the first of `ranked`, after its last refit."""

    target: SystemTargetBase
    ranked: Sequence[SystemCandidate]
    fit: SystemFit
    full_spline: Spline  # through the whole table, less any outliers
    is_network_better: np.ndarray  # for each measured state

    @cached_property
    def alternatives(self) -> list[Alternative]:
        return self.target.list_alternatives(self.ranked)

    def mark_equations(self) -> list[tuple[Support, list[Alternative]]]:
        """Return each equation's mark, with its alternatives unless it is `supported`."""
        system, is_interrupted = self.fit.system, self.target.deadline.stopped
        supports = [classify_support(assessment, is_interrupted) for assessment, _ in self._assessments]
        # The form of a shared factor may have been decided by an equation that is not supported.
        unsupported_factors = {
            factor
            for equation, support in zip(system.equations, supports, strict=True)
            if support.mark != "supported"
            for term in equation
            for factor in term.factors
            if len(system.constants.get(factor, ()))
        }
        marks = []
        for slot, (support, (_, alternatives)) in enumerate(zip(supports, self._assessments, strict=True)):
            candidates = [support]
            if any(unsupported_factors.intersection(term.factors) for term in system.equations[slot]):
                candidates.append(classify_support(Assessment(ambiguities=[_UNSUPPORTED_FACTOR])))
            if self.target.variables.data.has_reactions:
                candidates += [self.reaction_marks[position] for position in np.flatnonzero(system.ratios[slot])]
            worst = _get_worst_support(candidates)
            marks.append((worst, [] if worst.mark == "supported" else alternatives))
        for slot, (support, _) in enumerate(marks):
            if (parent := self._get_measured_state(slot)) != slot:  # the two equations form one law
                marks[parent] = (Support(support.mark, "It has the mark of the state that drives it."), [])
        return marks

    @cached_property
    def reaction_marks(self) -> list[Support]:
        """The mark of each flux: whether it occurs, with this rate law. Further reactions affect only equations' marks.

        A mark is no better than `approximate` if one of the reaction's species lacks fit.
        """
        system, supports = self.fit.system, []
        alternatives = [alternative for alternative in self.alternatives if alternative.gap < MAX_SCORE_GAP]
        relative_errors = np.sqrt(np.abs(self.fit.covariance.diagonal()[: len(system.fluxes)])) / system.coefficients
        for flux, relative_error in zip(system.fluxes, relative_errors, strict=True):
            rate_law = _get_rate_law(system, flux)
            gaps = [item.gap for item in alternatives if _get_rate_law(item.system, flux) != rate_law]
            ambiguities = []
            if has_too_few_samples(system, self.target.measurement_count):
                ambiguities.append(TOO_FEW_SAMPLES)
            if relative_error > _MAX_RATE_CONSTANT_ERROR:
                ambiguities.append("they identify its rate constant only weakly")
            if self.fit.lack_of_fit.any() or isinstance(self.fit, IntegratedFit):
                ambiguities.append("they do not single out the whole mechanism")
            assessments = (
                replace(
                    self._assessments[slot][0],
                    alternative_gaps=gaps,
                    ambiguities=ambiguities,
                    omitted_term=OmittedTermBound(),
                )
                for slot, _ in flux.stoichiometry
            )
            support = _get_worst_support(classify_support(item, self.target.deadline.stopped) for item in assessments)
            supports.append(Support("supported", _SUPPORTED_REACTION) if support.mark == "supported" else support)
        return supports

    @cached_property
    def _assessments(self) -> list[tuple[Assessment, list[Alternative]]]:
        return [self._build_equation_assessment(slot) for slot in range(self.fit.system.equation_count)]

    def _get_measured_state(self, slot: int) -> int:
        """Return `slot` itself, or the parent of a hidden state."""
        links = self.fit.trajectory.mesh.links
        return next((parent for parent, flux in links.items() if parent != slot and flux.term.uses(slot)), slot)

    def _build_equation_assessment(self, slot: int) -> tuple[Assessment, list[Alternative]]:
        fit = self.fit
        if isinstance(fit, IntegratedFit):
            alternatives = select_alternatives(fit.system, self.alternatives, slot, fit.trajectory.points)
            return self._build_approximation_assessment(fit, slot), alternatives
        state, is_empty = self._get_measured_state(slot), not fit.system.equations[slot]
        if is_empty and fit.noise.is_noise_free[state]:
            return Assessment(), []
        assessment, alternatives = self.target.build_equation_assessment(self.ranked, slot)
        runs = fit.trajectory.mesh.split_by_run(fit.trajectory.nodes[:, state])
        variance = np.mean(np.concatenate([run - run.mean() for run in runs]) ** 2)
        if variance < fit.noise.measurement_variances[:, state].mean():
            assessment = Assessment("It changes by no more than its noise, so the data show no law.")
        elif is_empty:
            assessment = Assessment(f"No formula that was tried accounts for its changes. {_MISSING_VARIABLE_HINT}")
        elif fit.lack_of_fit[slot]:
            fraction = fit.compute_unexplained_fraction(slot)
            assessment = Assessment(
                f"From one row to the next, it misses {fraction:.0%} of the rate of change. {_MISSING_VARIABLE_HINT}"
            )
        elif fit.lack_of_fit.any():
            assessment = replace(assessment, ambiguities=[*assessment.ambiguities, "beside an equation that does not"])
        return assessment, alternatives

    def _build_approximation_assessment(self, fit: IntegratedFit, slot: int) -> Assessment:
        state, equation, rejection = self._get_measured_state(slot), fit.system.equations[slot], None
        fraction, has_pattern = float(fit.unexplained_fractions[state]), bool(fit.has_pattern[state])
        if not equation and is_constant_in_runs(self.full_spline[0].mesh, state):
            return Assessment()
        is_long = (
            count_terms_with_factors(equation) >= FLEXIBLE_COUNT
            or count_constants(equation) > MAX_SHORT_CONSTANT_COUNT + 1
        )
        if not equation or (not fraction < MAX_UNEXPLAINED_FRACTION and (has_pattern or self._matches_random_walk)):
            rejection = f"It does not account for the variation. {_MISSING_VARIABLE_HINT}"
        elif is_long:
            rejection = "It takes too many terms to follow the data."
        elif self.is_network_better[state]:
            rejection = "The network predicts the data clearly better."
        elif has_pattern and self._matches_random_walk:
            rejection = "A random walk would account for the variation as well."
        description = (
            f"Integrated, it misses the data by {fit.rmses[state]:.3g} (root mean square), "
            f"or {fraction:.1%} of their variation."
        )
        return Assessment(rejection, has_pattern, fraction, description, ambiguities=["they do not single it out"])

    @cached_property
    def _matches_random_walk(self) -> bool:
        return isinstance(self.target, IntegratedTarget) and self.target.matches_random_walk(self.ranked[0])


def _get_worst_support(supports: Iterable[Support]) -> Support:
    return max(supports, key=lambda support: MARKS.index(support.mark))


def _get_rate_law(system: TermSystem, flux: Flux) -> set[TermForm]:
    """Return the forms of all terms of `system` with the stoichiometry of `flux`."""
    return {other.term.form for other in system.fluxes if other.stoichiometry == flux.stoichiometry}


def is_constant_in_runs(mesh: Mesh, state: int) -> bool:
    """Return whether all measurements of `state` are equal within each run."""
    return all(len(np.unique(run[~np.isnan(run)])) <= 1 for run in mesh.split_by_run(mesh.values[:, state]))
