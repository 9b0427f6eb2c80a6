"""What a model file says of a series' noise."""

from __future__ import annotations

from dataclasses import dataclass

import sympy as sp

from dynamics.observation.distributions import DISTRIBUTIONS, Distribution, get_distribution

# Beside the distributions, a kind may be selected from the data, proportional above a fitted floor, or shared.
KINDS = ("auto", *DISTRIBUTIONS, "combined", "shared")
STATED_KINDS = tuple(name for name, distribution in DISTRIBUTIONS.items() if not distribution.is_count)


def normalize_kind(text: str) -> str:
    """Return the spelling in `KINDS` of a kind of noise, such as "Log normal" or "negative_binomial"."""
    return text.lower().replace("_", "-").replace(" ", "-").replace("log-normal", "lognormal")


@dataclass(frozen=True)
class NoiseChoice:
    kind: str = "auto"
    sd: float | str | None = None  # a number, a column or a formula of columns
    stated: sp.Expr | None = None  # the scale as a formula of the model's names, and of `columns`
    columns: tuple[tuple[str, str], ...] = ()  # safe name, column

    @property
    def distribution(self) -> Distribution:
        """The one that a fit starts from."""
        return get_distribution(self.kind)

    @property
    def is_selectable(self) -> bool:
        return self.kind == "auto"

    @property
    def is_combined(self) -> bool:
        return self.kind == "combined"

    @property
    def may_fit_floor(self) -> bool:
        return self.is_selectable or self.is_combined

    @property
    def is_shared(self) -> bool:
        """Whether it has one scale with the other such series, as in plain least squares."""
        return self.kind == "shared"

    @property
    def is_additive_gaussian(self) -> bool:
        """Whether it is, or starts as, normal noise of one unknown scale."""
        return self.kind in ("auto", "normal", "shared") and not self.sd and self.stated is None

    def to_additive_gaussian(self) -> NoiseChoice:
        """Return the choice with normal noise in place of any selection."""
        return NoiseChoice("normal") if self.is_selectable else self
