"""The [reactions] section of a model file: its notation, and the terms that it adds to the equations."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy as sp

from dynamics.errors import InputError, add_error_prefix
from dynamics.expressions import MAX_EXPONENT, find_names
from dynamics.models import entries

MAX_COEFFICIENT = MAX_EXPONENT  # under mass action, a stoichiometric coefficient is an exponent
_MAX_REACTION_LENGTH = 1000  # characters
_EMPTY_SIDES = ("", "0", "∅")
_QUOTED_NAME = r"`[^`]+`"
_ARROW = re.compile(
    rf"{_QUOTED_NAME}|(?P<reversible><(?:--?|==?)>|[⇌⇋⇄⇆↔⟷⇔])|(?P<forward>(?:--?|==?)>|[→⟶⇒])|(?P<backward><--?|[←⟵])"
)
# A name may hold punctuation, as E.S and Ca(OH)2 do, and may end in a charge, as NAD+ and OH- do.
_BARE_NAME = r"(?:[^\W\d]|\[)[\w'.:*()\[\]⁺⁻-]*(?:\++(?=\s+\+|\s*$))?"
_TERM = re.compile(
    rf"\s*(?:(?P<coefficient>[0-9]+(?:[./][0-9]+)?)\s*(?:[*×·]\s*)?)?(?P<name>{_QUOTED_NAME}|{_BARE_NAME})"
    r"\s*(?:(?P<separator>\+)|$)"
)
_SINGLE_NAME = re.compile(rf"\s*(?:[^\W\d²³][^\W²³]*'*|{_QUOTED_NAME})\s*")


@dataclass(frozen=True)
class ReactionEntry:
    """One direction of an entry of [reactions], with its formula still as text."""

    key: str  # as the user wrote it
    reactants: dict[str, int]  # stoichiometric coefficients, by the user's names
    products: dict[str, int]
    formula: str  # the rate constant if `is_mass_action`, and otherwise the rate
    is_mass_action: bool


@dataclass(frozen=True)
class ReactionLaw:
    """One reaction of a model. The coefficients are keyed by the user's names, and `rate` has safe identifiers."""

    reactants: dict[str, int]
    products: dict[str, int]
    rate: sp.Expr


def quote_species(name: str) -> str:
    """Return `name` as `parse_reaction` reads it, which is in backticks unless it is a valid bare name."""
    return name if re.fullmatch(_BARE_NAME, name) else f"`{name}`"


def parse_reaction(text: str) -> tuple[dict[str, int], dict[str, int], bool]:
    """Return the coefficients of the reactants and of the products in `text`, and whether it is reversible."""
    if len(text) > _MAX_REACTION_LENGTH:
        raise InputError(f"a reaction is limited to {_MAX_REACTION_LENGTH} characters.")
    arrows = [match for match in _ARROW.finditer(text) if match.lastgroup]
    if not arrows:
        raise InputError('there is no arrow. Write "A + B -> C", or "A + B <-> C" for a reversible reaction.')
    if len(arrows) > 1:
        raise InputError(f"there are {len(arrows)} arrows. Write each step as an entry of its own.")
    (arrow,) = arrows
    reactants, products = _parse_side(text[: arrow.start()].strip()), _parse_side(text[arrow.end() :].strip())
    if reactants == products:
        raise InputError("both sides are equal, so no species changes. Correct one side, or remove the reaction.")
    if arrow["backward"]:
        reactants, products = products, reactants
    return reactants, products, bool(arrow["reversible"])


def _parse_side(text: str) -> dict[str, int]:
    coefficients: dict[str, int] = {}
    position, has_next_term = 0, text not in _EMPTY_SIDES
    while has_next_term:
        if not (term := _TERM.match(text, position)):
            raise InputError(
                f"'{text}' is not a sum of species, such as 2 A + B. Put a name in backticks if it has a space or "
                "starts with a digit, and write 0 alone for an empty side."
            )
        name, digits = term["name"].strip("`"), term["coefficient"] or "1"
        if not digits.isdigit() or not 0 < int(digits) <= MAX_COEFFICIENT - coefficients.get(name, 0):
            raise InputError(
                f"the coefficient of '{name}' must be an integer from 1 to {MAX_COEFFICIENT}, not {digits}. For a "
                'fraction, multiply the reaction by its denominator, and give the rate as { rate = "..." }.'
            )
        coefficients[name] = coefficients.get(name, 0) + int(digits)
        position, has_next_term = term.end(), bool(term["separator"])
    return coefficients


def read_reaction_entries(section: Mapping[str, Any]) -> list[ReactionEntry]:
    """Return the entries of [reactions]. A reversible one with two values becomes two reactions."""
    reactions = []
    for key, value in section.items():
        with add_error_prefix(f"[reactions] {key[:_MAX_REACTION_LENGTH]}"):
            reactants, products, is_reversible = parse_reaction(key)
            if is_reversible and not isinstance(value, dict):
                if not isinstance(value, list) or len(value) != 2:
                    raise InputError(
                        'a reversible reaction needs two rate constants, as in ["kf", "kr"], '
                        'or its net rate, as in { rate = "kf*A - kr*B" }.'
                    )
                reactions.append(_read_entry(key, reactants, products, value[0]))
                reactions.append(_read_entry(key, products, reactants, value[1]))
            elif isinstance(value, list):
                raise InputError('give one rate constant, as in "k", or write <-> for a reversible reaction.')
            else:
                reactions.append(_read_entry(key, reactants, products, value))
    return reactions


def _read_entry(key: str, reactants: dict[str, int], products: dict[str, int], value: Any) -> ReactionEntry:
    if not isinstance(value, dict):
        rate_constant = entries.validate_option("the rate constant", value, entries.RATE_CONSTANT)
        return ReactionEntry(key, reactants, products, str(rate_constant), is_mass_action=True)
    if "rate" not in value:
        raise InputError(
            'write { rate = "V*S/(K + S)" } for a rate law, or "k" for mass action. '
            "The options of a constant go under [parameters]."
        )
    rate = entries.validate_options(value, entries.REACTION)["rate"]
    return ReactionEntry(key, reactants, products, str(rate), is_mass_action=False)


def list_reacting_states(reactions: Iterable[ReactionEntry], sections: Mapping[str, Any]) -> list[str]:
    """Return the species in order of first appearance, except those whose values [inputs] or [terms] give."""
    states: dict[str, None] = {}
    for reaction in reactions:
        with add_error_prefix(f"[reactions] {reaction.key}"):
            for name in (*reaction.reactants, *reaction.products):
                if name == "t":
                    raise InputError("'t' is time. Choose another name for the species.")
                if name in sections["parameters"]:
                    raise InputError(
                        f"'{name}' is both a species and a parameter. Give its initial value under [initial], "
                        "or hold it at a given value by moving it to [terms]."
                    )
                if name not in sections["inputs"] and name not in sections["terms"]:
                    states[name] = None
    return list(states)


def add_rate_constants(
    reactions: Iterable[ReactionEntry], parameters: Mapping[str, Any], other_names: Collection[str]
) -> dict[str, Any]:
    """Return the [parameters] section with a default `min` of 0 for each mass-action constant that is a single name.

    Such a name is added as an unknown constant if it is in neither `parameters` nor `other_names`.
    """
    declared = dict(parameters)
    for reaction in reactions:
        if reaction.is_mass_action and _SINGLE_NAME.fullmatch(reaction.formula):
            (name,) = find_names(reaction.formula)
            entry = declared.get(name, {})
            if name not in (*other_names, "t", "pi") and isinstance(entry, dict):
                declared[name] = {"min": 0} | entry
    return declared


def build_reaction_law(
    reaction: ReactionEntry, values: Mapping[str, sp.Expr], parse_text: Callable[[str], sp.Expr]
) -> ReactionLaw:
    """Return `reaction` with its rate. `values` has the expression of each name, and `parse_text` parses a formula."""
    with add_error_prefix(f"[reactions] {reaction.key}"):
        formula = parse_text(reaction.formula)
        if not reaction.is_mass_action:
            return ReactionLaw(reaction.reactants, reaction.products, formula)
        if formula.is_negative:
            raise InputError(f"the rate constant {reaction.formula} is negative. Reverse the reaction instead.")
        factors = [factor.as_base_exp() for factor in sp.Mul.make_args(formula)]
        numerator_bases = [base for base, exponent in factors if not exponent.is_negative]
        for name in reaction.reactants:
            if values[name].is_Symbol and values[name] in numerator_bases:
                raise InputError(
                    f"mass action would multiply by '{name}' a second time. "
                    f'Give only the rate constant, or write {{ rate = "{reaction.formula}" }}.'
                )
    powers = (values[name] ** coefficient for name, coefficient in reaction.reactants.items())
    return ReactionLaw(reaction.reactants, reaction.products, sp.Mul(formula, *powers))


def compute_net_production(reactions: Iterable[ReactionLaw], species: str) -> sp.Expr:
    """Return the sum of the terms that `reactions` add to the equation of `species`, which is a user's name."""
    return sp.Add(*((law.products.get(species, 0) - law.reactants.get(species, 0)) * law.rate for law in reactions))
