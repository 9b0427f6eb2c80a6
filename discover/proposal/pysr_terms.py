"""PySR's formulas as candidate terms for a search."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import sympy as sp

from discover.symbolic import pysr
from discover.symbolic.parsing import extract_front_terms
from discover.symbolic.terms import CandidateTerm
from dynamics.errors import FitError
from dynamics.runtime.deadline import Deadline


@dataclass(frozen=True)
class PysrTerms:
    """The terms of all formulas on PySR's front, or a note on why there are none."""

    candidates: Sequence[CandidateTerm] = ()
    notes: tuple[str, ...] = ()
    has_timed_out: bool = False


def search_with_pysr(
    inputs: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray,
    symbols: Sequence[sp.Symbol],
    variables: Sequence[int],
    seconds: float,
    seed: int,
    deadline: Deadline,
    is_inverted: bool = False,
) -> PysrTerms:
    """Run one search in the `variables` of `inputs` (rows, symbols).

    Evolution finds a sum far sooner than a quotient, so it can pay to search for the reciprocal of a target.
    """
    if deadline.expired:
        return PysrTerms(has_timed_out=True)
    if is_inverted:
        with np.errstate(all="ignore"):
            target, weights = 1 / target, weights * target**4
    timeout = Deadline(deadline.get_remaining_seconds(0.9))
    try:
        front = pysr.propose(
            inputs[:, list(variables)],
            target,
            [symbols[variable] for variable in variables],
            weights=weights,
            seconds=seconds,
            seed=seed,
            limit=timeout.get_remaining_seconds(),
        )
    except FitError as error:
        return PysrTerms((), (f"A PySR search gave no formulas. {error}",), timeout.expired)
    return PysrTerms(extract_front_terms([1 / formula for formula in front] if is_inverted else front, symbols))
