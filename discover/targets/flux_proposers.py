"""The moves that select fluxes for all equations at once: beside the other moves, or alone for a mechanism."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from discover.proposal.fluxes import list_reactions, propose_flux_subsets, split_reaction
from discover.search.candidates import Candidate, Effort, Move
from discover.settings import MAX_SPECIES_COUNT
from discover.symbolic import priors
from discover.symbolic.shapes import is_non_negative
from discover.symbolic.standard_shapes import ARRHENIUS, EXPONENTIAL, get_hill_arguments
from discover.symbolic.system import Flux, TermSystem, normalize_flux
from discover.symbolic.terms import NEW_TAG, CandidateTerm, Constants, Factor, Term, build_unit_powers, combine_powers
from discover.targets.term_proposer import Neighbourhood, Predictions, TermProposer
from discover.trajectories.linearization import SystemLinearization


class SystemProposer(TermProposer):
    """Among amounts, one rate often enters several equations, so mass-action reactions are proposed too."""

    def propose_structures(self, near: Neighbourhood, moves: Sequence[Move]) -> list[Predictions]:
        if moves[0].effort != Effort.SHARE:
            return super().propose_structures(near, moves)
        if not self._flux_lengths:
            return []
        return [self._select_flux_proposals(self._propose_fluxes(near, {}, {}))]

    def _select_flux_proposals(self, predictions: Predictions) -> Predictions:
        """The alternatives to each equation come from the moves of its own slot."""
        return [prediction for prediction in predictions if prediction.score_change < 0]

    @cached_property
    def _flux_lengths(self) -> dict[Flux, float]:
        """The description length of each flux that every SHARE move considers."""
        space = self.space
        species = [
            state for state in space.variables if state < space.state_count and is_non_negative(space.points[state])
        ]
        if not self.plan.builtin or len(self.slots) < space.state_count or not 2 <= len(species) <= MAX_SPECIES_COUNT:
            return {}
        reactions = [flux for flux in list_reactions(species, len(space.points)) if space.allows(flux.term)]
        fluxes = [normalize_flux(flux, 1.0)[0] for flux in reactions if flux.is_shared]
        terms = dict.fromkeys(flux.term for flux in reactions)
        fluxes += [Flux.from_slot(term, slot) for term in terms for slot in self.slots]
        return {flux: self._compute_flux_length(flux) for flux in fluxes}

    def _compute_flux_length(self, flux: Flux) -> float:
        space = self.space
        form_length = min(space.compute_form_length(flux.term, slot) for slot, _ in flux.stoichiometry)
        return form_length + space.term_length + space.compute_tie_length(*flux)

    def _requires_positive_rate(self, flux: Flux) -> bool:
        return flux.is_shared

    def _propose_fluxes(
        self, near: Neighbourhood, extra_lengths: dict[Flux, float], extra_constants: dict[Factor, np.ndarray]
    ) -> Predictions:
        assert isinstance(near.linearization, SystemLinearization)
        system = near.base.structure
        lengths = self._flux_lengths | extra_lengths | {flux: self._compute_flux_length(flux) for flux in system.fluxes}
        subsets = propose_flux_subsets(
            near.linearization.reduce_process_noise().build_joint_regression(),
            system,
            list(lengths),
            {**system.constants, **extra_constants},
            np.array(list(lengths.values())),
            np.array([self._requires_positive_rate(flux) for flux in lengths]),
            near.tempering,
        )
        return [near.predict_score(*subset) for subset in subsets]


class ReactionProposer(SystemProposer):
    """Every flux is a reaction with a positive rate. Mass action comes first, and then rates with one factor."""

    def compute_length(self, system: TermSystem) -> float:
        """It is infinite if `system` is no mechanism."""
        if (system.coefficients <= 0).any():
            return math.inf
        return sum(map(self._compute_flux_length, system.fluxes), 0.0)

    def list_moves(self, base: Candidate[TermSystem, Any], restart_count: int) -> Iterator[Sequence[Move]]:
        yield [Move(Effort.SHARE, context=base.structure.key)]
        yield [Move(Effort.SIMPLIFY, context=base.structure.key)]
        yield [Move(Effort.SCREEN, context=base.structure.key)]

    def propose_structures(self, near: Neighbourhood, moves: Sequence[Move]) -> list[Predictions]:
        if moves[0].effort != Effort.SCREEN:
            groups = super().propose_structures(near, moves)
            return [[item for item in group if self.compute_length(item.structure) < math.inf] for group in groups]
        lengths: dict[Flux, float] = {}
        constants: dict[Factor, np.ndarray] = {}
        system = near.base.structure
        # A reaction whose rate differs by run may be absent from the best mechanism without the input.
        first_order = [flux for flux in self._flux_lengths if sum(flux.term.powers) == 1]
        for flux in dict.fromkeys([*system.fluxes, *first_order]):
            variants = list(self._list_input_variants(flux.term, system.constants))
            if flux in system.fluxes:
                variants += self._list_saturation_variants(flux.term)
            for variant in variants:
                varied = Flux(variant.term, flux.stoichiometry)
                if (length := self._compute_flux_length(varied)) < math.inf:
                    lengths[varied] = length
                    constants.update(variant.constants)
        return [self._propose_fluxes(near, lengths, constants)]

    def _select_flux_proposals(self, predictions: Predictions) -> Predictions:
        return predictions

    def _propose_ties(self, near: Neighbourhood) -> Predictions:
        return []

    def _list_saturation_variants(self, term: Term) -> Iterator[CandidateTerm]:
        """Yield the rate with a reactant that saturates, or with an inhibitor, unless it has such a factor."""
        if any(factor.variables[0] < self.space.state_count for factor in term.factors):
            return
        for factor, constants in self._factor_grid:
            variable, hill_arguments = factor.variables[0], get_hill_arguments(factor.shape)
            if variable >= self.space.state_count or not hill_arguments or hill_arguments[0] != 1:
                continue
            is_rising = hill_arguments[1]
            if is_rising and term.powers[variable]:
                lowered = combine_powers(term.powers, build_unit_powers(len(term.powers), variable), -1)
                yield CandidateTerm(Term(lowered, (*term.factors, factor)), constants)
            if is_rising or not term.powers[variable]:
                yield CandidateTerm(Term(term.powers, (*term.factors, factor)), constants)

    def _list_input_variants(self, term: Term, constants: Constants) -> Iterator[CandidateTerm]:
        """Yield the rate times an input, and with an exponential or Arrhenius factor as its factor in that input."""
        space = self.space
        for variable in (variable for variable in space.variables if variable > space.state_count):
            powers = combine_powers(term.powers, build_unit_powers(len(term.powers), variable))
            yield CandidateTerm(Term(powers, term.factors), {})
            other_factors = tuple(factor for factor in term.factors if factor.variables != (variable,))
            for factor, grid_constants in self._factor_grid:
                if factor.variables == (variable,) and factor.shape in (EXPONENTIAL, ARRHENIUS):
                    yield CandidateTerm(Term(term.powers, (*other_factors, factor)), grid_constants)
            for factor in term.factors:
                # The two shapes differ by less than a grid step, so the slope at the mean input is matched.
                if factor.variables == (variable,) and factor.shape is EXPONENTIAL and space.points[variable].min() > 0:
                    arrhenius = Factor(ARRHENIUS, (variable,), NEW_TAG - len(self._factor_grid) - factor.tag)
                    activation = -constants[factor] * space.points[variable].mean() ** 2
                    yield CandidateTerm(Term(term.powers, (*other_factors, arrhenius)), {arrhenius: activation})

    @cached_property
    def _factor_grid(self) -> list[tuple[Factor, Constants]]:
        """Each factor at each initial value of its constants, with a unique tag."""
        grid: list[tuple[Factor, Constants]] = []
        for index, single in enumerate(self.space.single_factors):
            factor = single.term.factors[0]._replace(tag=NEW_TAG - index)
            grid.append((factor, dict(zip([factor], single.constants.values(), strict=False))))
        return grid

    @cached_property
    def _flux_lengths(self) -> dict[Flux, float]:
        reactions = list_reactions(range(self.space.state_count), len(self.space.points))
        return {flux: self._compute_flux_length(flux) for flux in reactions}

    def _compute_flux_length(self, flux: Flux) -> float:
        if any(ratio < 0 and not _requires_species(flux.term, slot) for slot, ratio in flux.stoichiometry):
            return math.inf
        space, term = self.space, flux.term
        reactants, products = split_reaction(flux, space.state_count)
        if sum(term.powers[: space.state_count]) > 2 or min(term.powers) < 0:
            return math.inf
        length = space.constant_length + priors.CATALYST * len(reactants & products)
        length += priors.REACTANT * reactants.total() + (priors.SECOND_ORDER if reactants.total() > 1 else 0.0)
        for side in (reactants, products):
            length += math.log(space.state_count) * len(side) + priors.REUSE * (side.total() - len(side))
            length += 0.0 if side else priors.EMPTY_SIDE
        inputs = (0,) * space.state_count + term.powers[space.state_count :]
        return length + space.compute_form_length(Term(inputs, term.factors), flux.stoichiometry[0][0])

    def _requires_positive_rate(self, flux: Flux) -> bool:
        return True


def _requires_species(term: Term, species: int) -> bool:
    is_saturating = any(
        factor.variables == (species,) and (get_hill_arguments(factor.shape) or (None, False))[1]
        for factor in term.factors
    )
    return term.powers[species] > 0 or is_saturating
