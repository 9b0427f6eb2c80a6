"""Separation of a result's right-hand sides into reaction rates and a remainder, for the SBML export."""

from __future__ import annotations

from dataclasses import replace

import sympy as sp

from dynamics.expressions import TIME, make_unused_name
from dynamics.models.reactions import ReactionLaw, compute_net_production
from dynamics.results.record import Record
from pipelines.text.findings import get_identifier


def extract_reaction_rates(result: Record) -> tuple[Record, tuple[ReactionLaw, ...]]:
    """Return an equivalent `result` whose system defines each rate under `known`, and the reactions.

    The `rate` of each returned reaction is the symbol of that definition, and its species are the identifiers of
    states. Each right-hand side is the sum of those symbols' terms and of whatever the reactions do not account for.
    """
    system = result.system
    if system is None or not system.courses or not result.reactions:
        return result, ()
    defined_names = {TIME.name, *system.slopes, *system.constants, *system.known, *system.curves}
    defined_names.update(system.courses[0].inputs)
    symbols, known, states = dict(result.symbols), dict(system.known), set(system.slopes)

    def select_states(side: dict[str, int]) -> dict[str, int]:
        """A species that an input or a term gives is not a state, and appears only in the rate."""
        by_identifier = {get_identifier(result, name): coefficient for name, coefficient in side.items()}
        return {name: coefficient for name, coefficient in by_identifier.items() if name in states}

    laws, named_laws = [], []
    for number, reaction in enumerate(result.reactions, 1):
        is_template_defined = {symbol.name for symbol in reaction.template.free_symbols} <= defined_names
        name = make_unused_name(f"reaction_{number}", {*defined_names, *symbols})
        symbols[name], known[name] = reaction.reaction, reaction.template if is_template_defined else reaction.rate
        laws.append(ReactionLaw(select_states(reaction.reactants), select_states(reaction.products), known[name]))
        named_laws.append(replace(laws[-1], rate=sp.Symbol(name)))
    right_hand_sides = {}
    for state, formula in system.slopes.items():
        remainder = formula - compute_net_production(laws, state)
        remainder = min(remainder, sp.expand_mul(remainder), key=sp.count_ops)  # terms may cancel only when expanded
        right_hand_sides[state] = remainder + compute_net_production(named_laws, state)
    system = replace(system, slopes=right_hand_sides, known=known)
    return replace(result, symbols=symbols, system=system), tuple(named_laws)
