"""Stepwise regression on a Gram matrix."""

from __future__ import annotations

import numpy as np

RIDGE = 1e-11  # relative to a column's own square: what a Gram matrix can still resolve
_PATIENCE = 4  # additions past the best: a saturating term can take that many units to pay
_FINEST_FIT = 2e-4  # relative error at which further columns would only fit the quadrature


def stepwise(
    gram: np.ndarray, rows: float, costs: np.ndarray, start: np.ndarray, most: int
) -> tuple[float, np.ndarray]:
    """Minimise rows * log(squared error) + costs over sets of at most `most` columns, by adding and dropping one.

    The last row and column of `gram` belong to the target. Columns can be useless alone and decisive together, so the
    search goes on for a few additions past its best. Returns the least score, and its columns.
    """
    floor = _FINEST_FIT**2 * gram[-1, -1] + 1e-300
    squares = gram.diagonal()
    chosen, best, since_best, just_added = list(start), (np.inf, start[:0]), 0, False
    for _ in range(4 * most + len(start)):
        block = gram[chosen]
        inverse_root = np.linalg.inv(np.linalg.cholesky(block[:, chosen]))
        explained = inverse_root @ block[:, -1]
        error = max(squares[-1] - explained @ explained, 0.0) + floor
        score = rows * np.log(error) + costs[chosen].sum()
        if score < best[0] - 1e-6 and len(chosen) <= most:
            best, since_best = (score, np.array(chosen, dtype=int)), 0
        if chosen:
            losses = (explained @ inverse_root) ** 2 / (inverse_root**2).sum(axis=0)
            changes = rows * np.log1p(losses / error) - costs[chosen]
            if just_added:
                changes[-1] = np.inf
            worst = int(changes.argmin())
            if len(chosen) > most or score + changes[worst] < best[0] - 1e-6:
                del chosen[worst]
                just_added = False
                continue
        if since_best == _PATIENCE:
            break
        projections = inverse_root @ block[:, :-1]
        left = np.maximum(squares[:-1] - np.einsum("ij,ij->j", projections, projections), RIDGE * squares[:-1])
        gains = (gram[-1, :-1] - explained @ projections) ** 2 / left
        changes = rows * np.log(np.maximum(error - gains, floor)) + costs
        changes[chosen] = np.inf
        chosen.append(int(changes.argmin()))
        since_best, just_added = since_best + 1, True
    return best
