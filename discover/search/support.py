"""The one rule that marks a formula, whatever kind of problem it answers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from discover.settings import (
    MAX_ALTERNATIVE_ODDS,
    MAX_EXTRAPOLATION_ERROR,
    MAX_UNEXPLAINED_FRACTION,
    NETWORK_ERROR_OFFSET,
    NETWORK_ERROR_RATIO,
)
from dynamics.results.record import Mark


class Support(NamedTuple):
    mark: Mark
    reason: str


class OmittedTermBound(NamedTuple):
    """At 95%, for the simple term that the data could hide best. All are relative to the equation's values."""

    size: float = 0.0
    effect: float = 0.0  # what remains of it once the other constants have adjusted, at the data or a little beyond
    smallest_term_size: float = 1.0  # of the terms that the equation has


@dataclass(frozen=True)
class Assessment:
    """What is known of one formula. The texts are whole sentences, except for `ambiguities`."""

    rejection: str | None = None  # why it is no law at all, such as being no better than a random walk
    has_lack_of_fit: bool = False
    unexplained_fraction: float = 0.0  # the residuals' root mean square over that of the variation
    error_description: str = ""
    alternative_gaps: Sequence[float] = ()  # in nats, of formulas that really differ
    ambiguities: Sequence[str] = ()  # clauses that follow "It fits the data, but"
    omitted_term: OmittedTermBound = OmittedTermBound()


def classify_support(assessment: Assessment, is_interrupted: bool = False) -> Support:
    """`is_interrupted` says that a timeout or Ctrl-C ended the search."""
    rejection, description = assessment.rejection, assessment.error_description
    if not rejection and assessment.has_lack_of_fit and not assessment.unexplained_fraction < MAX_UNEXPLAINED_FRACTION:
        rejection = "The best formula leaves much of the variation, in a clear pattern."
    if rejection and is_interrupted:
        return Support("unexplained", "The search was cut short before it found a formula. Give it more time.")
    if rejection:
        return Support("unexplained", f"{rejection} {description}".strip())
    if assessment.has_lack_of_fit:
        return Support("approximate", f"The best short law leaves a pattern above the noise. {description}".strip())

    size, effect, smallest_term_size = assessment.omitted_term
    extent = f"of up to {float(f'{100 * size:.2g}'):g}% of its size" if size < 1 else "as large as itself"
    ambiguities = list(assessment.ambiguities)
    if has_probable_alternatives(assessment.alternative_gaps):
        ambiguities.insert(0, "other forms fit about as well for their size")
    if not (size < smallest_term_size and effect < MAX_EXTRAPOLATION_ERROR):
        ambiguities.append(f"they could hide a further term {extent}")
    if is_interrupted:
        ambiguities.append("the search for alternatives was cut short")
    if ambiguities:
        return Support("ambiguous", f"It fits the data, but {ambiguities[0]}. {description}".strip())
    reason = "It fits the data to within their noise, and no other form that was tried comes close."
    return Support("supported", f"{reason} They could hide a further term {extent}." if size else reason)


def has_probable_alternatives(gaps: Sequence[float]) -> bool:
    return sum(math.exp(-max(gap, 0.0)) for gap in gaps) > MAX_ALTERNATIVE_ODDS


def is_network_better(formula_errors: np.ndarray, network_errors: np.ndarray) -> np.ndarray:
    """Both arguments are fractions of each series' variation, on data that neither model has seen."""
    is_clearly_worse = formula_errors > NETWORK_ERROR_RATIO * network_errors + NETWORK_ERROR_OFFSET
    return np.asarray(is_clearly_worse & (network_errors < MAX_UNEXPLAINED_FRACTION))
