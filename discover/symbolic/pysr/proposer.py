"""One PySR search: numbers in, SymPy formulas out. No name of the user's reaches Julia."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from discover.symbolic.pysr import client
from dynamics.errors import InputError

if TYPE_CHECKING:
    import sympy as sp

_MAX_ROW_COUNT = 250
_EVALUATIONS_A_SECOND = 20_000
_START_SECONDS = 1800.0
_GRACE_SECONDS = 120.0  # PySR looks at its clock only between cycles


def propose(
    inputs: ArrayLike,
    target: ArrayLike,
    symbols: Sequence[sp.Symbol],
    *,
    weights: ArrayLike | None = None,
    seconds: float,
    seed: int,
    limit: float | None = None,
) -> list[sp.Expr]:
    """PySR's front for `target` (n,) as a function of `inputs` (n, symbols), smallest first. Refit its constants.

    `weights` multiply the squared errors. `seconds` buys a fixed amount of work, so that a seed repeats the search
    unless a slow machine reaches `seconds` first. Julia's start comes on top; `limit` bounds both together, and when it
    passes the worker is killed and `FitError` is raised.
    """
    deadline = time.monotonic() + (np.inf if limit is None else limit)
    target = np.asarray(target, float)
    inputs = np.asarray(inputs, float).reshape(len(target), len(symbols))
    weights = np.ones(len(target)) if weights is None else np.asarray(weights, float)
    rows = np.flatnonzero(np.isfinite(inputs.sum(axis=1) + target + weights) & (weights > 0))
    if len(rows) < 2:
        raise InputError("PySR needs at least two rows of finite numbers with positive weights.")
    if len(rows) > _MAX_ROW_COUNT:
        rows = np.sort(np.random.default_rng(seed).choice(rows, _MAX_ROW_COUNT, replace=False))
    input_units, target_unit = np.array([_select_unit(column) for column in inputs[rows].T]), _select_unit(target[rows])
    if len(symbols) == 1:
        input_units[0] = _find_radian_length(inputs[rows, 0], target[rows]) or input_units[0]
    with client.turn:
        worker = client.start()
        worker.wait_until_ready(min(_START_SECONDS, deadline - time.monotonic()))
        remaining_seconds = deadline - time.monotonic()
        job = {
            "inputs": (inputs[rows] / input_units).tolist(),
            "target": (target[rows] / target_unit).tolist(),
            "weights": (weights[rows] / weights[rows].mean()).tolist(),
            "settings": {
                "random_state": int(seed) % 2**32,
                "max_evals": max(int(seconds * _EVALUATIONS_A_SECOND), 1),
                "timeout_in_seconds": float(min(seconds, 0.8 * remaining_seconds)),
            },
        }
        front = worker.search(job, min(2 * seconds + _GRACE_SECONDS, remaining_seconds))
    units = zip(symbols, input_units.tolist(), strict=True)
    texts = [member["equation"] for member in sorted(front, key=lambda member: member["complexity"])]
    forms = parse_front(texts, [symbol if unit == 1 else symbol / unit for symbol, unit in units])
    fitted = (with_coefficients(form, symbols, inputs[rows], target[rows], weights[rows]) for form in forms)
    return list(dict.fromkeys(formula for formula in fitted if formula is not None))


def with_coefficients(
    form: sp.Expr, symbols: Sequence[sp.Symbol], inputs: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> sp.Expr | None:
    """The terms of `form`, each with the coefficient that the worker's loss gave it. None if one is undefined."""
    import sympy as sp

    from dynamics.expressions import compile_array_function

    terms = [term.as_coeff_Mul()[1] for term in sp.Add.make_args(form)]
    columns = (compile_array_function(symbols, terms)(*inputs.T) * np.sqrt(weights)).T
    lengths = np.linalg.norm(columns, axis=0) + 1e-300
    if not np.isfinite(lengths).all():
        return None
    coefficients = np.linalg.lstsq(columns / lengths, target * np.sqrt(weights), rcond=1e-9)[0]
    is_relevant = np.abs(coefficients) > 1e-9 * np.abs(coefficients).max()
    return sp.Add(
        *(float(value) * term for value, term in zip(coefficients / lengths * is_relevant, terms, strict=True) if value)
    )


def parse_front(texts: Sequence[str], substitutions: Sequence[sp.Expr]) -> list[sp.Expr]:
    """The distinct formulas, with `substitutions` for x0, x1, ... Any that cannot be parsed are left out."""
    from dynamics.expressions import parse_formula  # here, so that checking the options does not wait for SymPy

    names = {f"x{index}": substitution for index, substitution in enumerate(substitutions)}
    formulas = []
    for text in texts:
        with contextlib.suppress(InputError):
            formulas.append(parse_formula(text, names))
    return list(dict.fromkeys(formulas))


def _select_unit(values: np.ndarray) -> float:
    """Return a power of ten for values far from 1, where PySR draws its constants. Otherwise 1, for a short sin(x)."""
    size = float(np.sqrt(np.mean(values**2)))
    return 1.0 if size == 0 or 0.2 < size < 20 else 10.0 ** round(np.log10(size))


def _find_radian_length(positions: np.ndarray, values: np.ndarray) -> float | None:
    """Return the length in which a curve's strongest oscillation has frequency 1, if it has one.

    Evolution finds a frequency only when it starts within a fraction of a cycle over the whole span.
    """
    from scipy.signal import lombscargle

    span, offsets = np.ptp(positions), positions - positions.min()
    if len(positions) < 8 or not span:
        return None
    detrended = values - np.polynomial.Polynomial.fit(offsets, values, 1)(offsets)
    cycles = np.arange(0.5, len(positions) / 3, 0.05)
    strongest = cycles[lombscargle(offsets / span, detrended, 2 * np.pi * cycles).argmax()]
    return float(span / (2 * np.pi * strongest)) if strongest > 1.4 else None
