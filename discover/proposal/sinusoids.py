"""Sinusoids of any frequency, found by a scan, since a fixed grid of frequencies covers only a few cycles."""

from __future__ import annotations

import numpy as np

from discover.proposal.batch import BLOCK_SIZE
from discover.proposal.regression import Regression
from discover.settings import MAX_SINUSOID_CYCLES
from discover.symbolic.standard_shapes import SINUSOID
from discover.symbolic.terms import NEW_TAG, CandidateTerm, Constants, Equation, Factor, Term, TermEvaluator


def scan_sinusoids(
    regression: Regression, variable: int, equation: Equation, constants: Constants
) -> list[CandidateTerm]:
    """Return the strongest sinusoids in one variable: alone, or modulating one of the first terms of `equation`."""
    angles, evaluator = regression.points[variable], TermEvaluator(regression.points, constants)
    max_cycles = min(min(len(np.unique(angles)), regression.sample_count) / 2.5, MAX_SINUSOID_CYCLES)
    frequencies = np.arange(1, max_cycles, 0.25) * 2 * np.pi / np.ptp(angles)  # so that one lies within each peak
    if not len(frequencies):
        return []
    offset = Term((0,) * len(regression.points))
    terms = list(dict.fromkeys([offset, *equation]))
    carriers = [term for term in terms if all(factor.shape is not SINUSOID for factor in term.factors)][:4]

    def build_basis(base_terms: list[Term]) -> np.ndarray:
        return np.asarray(np.linalg.qr(np.nan_to_num(regression.whiten(evaluator.evaluate(base_terms))))[0])

    full_basis = build_basis(terms)
    cases = [(carrier, full_basis) for carrier in carriers]
    if len(terms) > 1:
        cases.append((offset, build_basis([offset])))
    # The frequencies are evenly spaced, so each block's sinusoids are the first block's, rotated.
    block_length = max(BLOCK_SIZE // (4 * len(angles)), 1)
    rotations = np.exp(1j * np.outer(frequencies[:block_length] - frequencies[0], angles))
    scans: list[list[np.ndarray]] = [[] for _ in cases]
    for start in range(0, len(frequencies), block_length):
        phasors = rotations[: len(frequencies) - start] * np.exp(1j * frequencies[start] * angles)
        sinusoids = np.concatenate([phasors.imag, phasors.real])
        for carrier, amplitudes in zip(carriers, evaluator.evaluate(carriers), strict=True):
            pair = regression.whiten(amplitudes * sinusoids).T.reshape(2, len(phasors), -1)
            for (case_carrier, basis), blocks in zip(cases, scans, strict=True):
                if case_carrier == carrier:
                    blocks.append(_scan_frequencies(regression.target, basis, pair))
    candidates, factor = [], Factor(SINUSOID, (variable,), NEW_TAG)
    for (carrier, _), blocks in zip(cases, scans, strict=True):
        gains, phases = np.hstack(blocks)
        values = np.array([phases[gains.argmax()], frequencies[gains.argmax()]])
        term = Term(carrier.powers, (*carrier.factors, factor))
        candidates.append(CandidateTerm.from_term(term, {**constants, factor: values}))
    return candidates


def _scan_frequencies(target: np.ndarray, basis: np.ndarray, pair: np.ndarray) -> np.ndarray:
    """Return each frequency's reduction of the sum of squares beside `basis`, and its phase.

    `pair` holds the whitened sines and cosines, shaped (2, frequencies, rows).
    """
    products = pair @ np.column_stack([basis, target - basis @ (target @ basis)])
    projections, moments = products[..., :-1], products[..., -1].T
    grams = np.nan_to_num(np.vecdot(pair[:, None], pair) - np.vecdot(projections[:, None], projections)).T
    traces = grams[:, 0, 0] + grams[:, 1, 1]
    is_regular = np.linalg.det(grams) > 1e-8 * traces**2
    weights = np.empty_like(moments)
    weights[is_regular] = np.linalg.solve(grams[is_regular], moments[is_regular, :, None])[..., 0]
    if not is_regular.all():  # the pseudo-inverse is several times slower
        inverses = np.linalg.pinv(grams[~is_regular], hermitian=True)
        weights[~is_regular] = np.vecdot(inverses, moments[~is_regular, None])
    return np.nan_to_num([(weights * moments).sum(axis=1), np.arctan2(weights[:, 1], weights[:, 0])])
