"""Which terms the built-in search may use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import sympy as sp

from dynamics.errors import InputError, suggest_name
from dynamics.expressions import format_formula, parse_formula

FAMILIES = (
    "polynomial",
    "rational",
    "hill",
    "exponential",
    "arrhenius",
    "trigonometric",
    "root",
    "power",
    "logarithm",
    "absolute",
)
MAX_FACTOR_COUNT = 2  # in a term
MAX_SUMMAND_COUNT = 4  # inside a factor
MAX_DEGREE_BESIDE_FACTOR = 3


@dataclass(frozen=True)
class Grammar:
    """The search space: monomials up to `degree`, times factors of the named `families`.

    `extra` adds terms as formulas in the columns' names; their decimals are initial values of fitted constants.
    `time` says when time itself may appear: "auto" admits it only if nothing autonomous fits.
    """

    families: tuple[str, ...] = FAMILIES
    degree: int | None = None
    extra: tuple[str, ...] = ()
    time: Literal["auto", "always", "never"] = "auto"

    def with_safe_names(self, symbols: Mapping[str, sp.Symbol]) -> Grammar:
        """Return the grammar with `extra` rewritten from the user's names to their safe identifiers."""
        return replace(self, extra=tuple(format_formula(parse_formula(text, symbols)) for text in self.extra))

    def __post_init__(self) -> None:
        for name in ("families", "extra"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for family in self.families:
            if family not in FAMILIES:
                hint = suggest_name(family, FAMILIES) or f" Choose from {', '.join(FAMILIES)}."
                raise InputError(f"'{family}' is not a family of terms.{hint}")
        if self.degree is not None and not 1 <= self.degree <= 9:
            raise InputError(f"The degree is {self.degree}, but must be from 1 to 9.")
        if self.time not in ("auto", "always", "never"):
            raise InputError(f"time is '{self.time}', but must be 'auto', 'always' or 'never'.")
