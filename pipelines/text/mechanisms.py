"""Descriptions of a result's reactions and alternative mechanisms, shared by the terminal summary and the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import sympy as sp

from dynamics.results.record import Parameter, Reaction, Record, RivalSystem
from pipelines.text.tables import Table, format_estimate_cells
from pipelines.text.typesetting import format_plain_text


@dataclass(frozen=True)
class MechanismDifference:
    """The reactions that an alternative mechanism adds to the answer's, and those that it removes."""

    added: list[str]
    removed: list[str]
    changed_equation: str = ""  # the first whose form differs

    def describe(self) -> str:
        added, removed = ", ".join(self.added), ", ".join(self.removed)
        if added and removed:
            return f"{added} in place of {removed}"
        if added or removed:
            return f"with {added}" if added else f"without {removed}"
        return f"the same reactions with other rate laws{self.changed_equation and ': '}{self.changed_equation}"


def compare_mechanism(result: Record, alternative: RivalSystem) -> MechanismDifference:
    """Return how the reactions of `alternative` differ from those of `result`."""
    answer = [reaction.reaction for reaction in result.reactions]
    return MechanismDifference(
        added=_find_unmatched_reactions(alternative.reactions, answer),
        removed=_find_unmatched_reactions(answer, alternative.reactions),
        changed_equation=next(
            (
                f"d{name}/dt = {format_plain_text(formula)}"
                for name, formula in alternative.equations.items()
                if _get_term_forms(formula) != _get_term_forms(result.equations[name])
            ),
            "",
        ),
    )


def _get_term_forms(formula: sp.Expr) -> set[sp.Expr]:
    """Return the terms of `formula` without their coefficients, and with one symbol for all other fitted numbers."""
    terms = (term.as_coeff_Mul()[1] for term in sp.Add.make_args(formula))
    return {term.xreplace(dict.fromkeys(term.atoms(sp.Float), sp.Symbol("_constant"))) for term in terms}


def _find_unmatched_reactions(reactions: Iterable[str], subtracted: Iterable[str]) -> list[str]:
    """Return the multiset difference, since one reaction may occur with two rate laws. Species order is ignored."""

    def sort_species(text: str) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(sorted(side.split(" + "))) for side in text.split(" -> "))

    unmatched_counts, difference = Counter(map(sort_species, subtracted)), []
    for text in reactions:
        key = sort_species(text)
        unmatched_counts[key] -= 1
        if unmatched_counts[key] < 0:
            difference.append(text)
    return difference


def list_constant_estimates(reaction: Reaction) -> list[str]:
    """Return text such as "k = 0.500 (0.481 to 0.519)" for each constant of `reaction`."""
    return [f"{name} = {_format_with_interval(constant)}" for name, constant in reaction.constants.items()]


def _format_with_interval(constant: Parameter) -> str:
    cells = format_estimate_cells(constant)
    if cells["95% interval"] or not constant.std_error:
        return f"{cells['Value']} ({cells['95% interval'] or cells['Std. error']})"
    return cells["Value"]


def build_reactions_table(result: Record) -> Table:
    """Return each reaction with its rate law, its constants and any mark. The rows are numbered from 1."""
    rows = {
        str(number): {
            "Reaction": reaction.reaction,
            "Rate": format_plain_text(reaction.template),
            "Constants (95% interval)": "\n".join(list_constant_estimates(reaction)),
            "Mark": reaction.mark or "",
        }
        for number, reaction in enumerate(result.reactions, 1)
    }
    return Table.from_named_rows("", rows)


def list_reaction_remarks(result: Record, max_alternatives: int) -> list[str]:
    """Return a line for each reason of a mark, and for each of the first `max_alternatives` other mechanisms."""
    reactions_by_reason: dict[str, list[str]] = {}
    for reaction in result.reactions:
        if reaction.reason:
            reactions_by_reason.setdefault(reaction.reason, []).append(reaction.reaction)
    lines = [f"{', '.join(reactions)}: {reason}" for reason, reactions in reactions_by_reason.items()]
    differences = (compare_mechanism(result, system) for system in result.rival_systems if system.reactions)
    alternatives = list(dict.fromkeys(difference.describe() for difference in differences))
    lines += [f"Not ruled out: {description}" for description in alternatives[:max_alternatives]]
    if len(alternatives) > max_alternatives:
        lines.append(f"Further mechanisms that are not ruled out: {len(alternatives) - max_alternatives}")
    return lines
