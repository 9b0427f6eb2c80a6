"""The reactions of a fitted model, as they appear in its `Record`."""

from __future__ import annotations

from collections.abc import Mapping

import sympy as sp

from dynamics.expressions import substitute_values
from dynamics.models.definition import Model
from dynamics.results.record import Parameter, Reaction, format_reaction


def describe_reactions(
    model: Model, constants: Mapping[str, Parameter], curves: Mapping[str, Parameter]
) -> tuple[Reaction, ...]:
    """Return the reactions of `model`, with the fitted values and formulas substituted into each `rate`.

    `constants` is keyed by the user's names, and `curves` by safe identifiers. A per-run constant, and a curve that
    has no formula, remain symbols.
    """
    formulas = {sp.Symbol(name): curve.formula for name, curve in curves.items() if curve.formula is not None}
    reactions = []
    for law in model.reactions:
        rate = model.substitute_known(law.rate)
        names = {symbol: model.get_user_name(symbol.name) for symbol in sorted(rate.free_symbols, key=str)}
        estimates = {symbol: constants[name] for symbol, name in names.items() if name in constants}
        values = {symbol: estimate.value for symbol, estimate in estimates.items() if estimate.value is not None}
        reactions.append(
            Reaction(
                reaction=format_reaction(law.reactants, law.products),
                reactants=law.reactants,
                products=law.products,
                rate=substitute_values(rate, formulas | values),
                template=law.rate,
                constants={names[symbol]: estimate for symbol, estimate in estimates.items()},
            )
        )
    return tuple(reactions)
