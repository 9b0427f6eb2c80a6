"""The banded QR factorisation against dense linear algebra."""

import numpy as np
import pytest

from dynamics.linalg.banded import Block, EliminationPlan
from dynamics.linalg.givens import insert_rows_by_givens


@pytest.mark.parametrize("seed", range(5))
def test_banded_factorization_matches_dense_least_squares(seed):
    rng = np.random.default_rng(seed)
    step_count, bandwidth = rng.integers(2, 9), rng.integers(2, 5)
    size = step_count + bandwidth + 1
    band_columns = np.arange(step_count)[:, None] + np.arange(bandwidth)
    columns = np.c_[band_columns, np.tile([size - 2, size - 1], (step_count, 1))]
    values, ridge = rng.normal(size=(step_count, 4, bandwidth + 3)), rng.uniform(0.1, 1, size)
    dense = np.zeros((step_count, 4, size))
    np.put_along_axis(dense, np.broadcast_to(columns[:, None], values[:, :, :-1].shape), values[:, :, :-1], axis=2)
    matrix, right_hand_side = np.vstack([*dense, np.diag(ridge)]), np.r_[values[:, :, -1].ravel(), np.zeros(size)]

    factor = EliminationPlan([Block(columns, np.arange(step_count))], size).factorize([values], ridge)
    solution, cost, *_ = np.linalg.lstsq(matrix, -right_hand_side)
    covariance = np.linalg.inv(matrix.T @ matrix)
    assert factor.solve() == pytest.approx(solution)
    assert (factor.cost, factor.log_determinant) == pytest.approx((cost[0], -np.linalg.slogdet(covariance)[1]))
    for block_columns, root in zip(columns, factor.compute_block_covariance_roots(), strict=True):
        assert root.T @ root == pytest.approx(covariance[np.ix_(block_columns, block_columns)])


def test_update_of_singular_factorization_matches_direct_factorization():
    rng, size = np.random.default_rng(0), 9
    columns = np.arange(7)[:, None] + np.arange(3)
    plan = EliminationPlan([Block(columns, np.arange(7))] * 2, size)
    fixed, changing = rng.normal(size=(7, 1, 4)), rng.normal(size=(7, 21, 4))  # `fixed` has fewer rows than columns

    direct = plan.factorize([fixed, changing])
    updated = plan.factorize([None, changing], base=plan.factorize([fixed, None]))
    assert updated.solve() == pytest.approx(direct.solve())
    assert (updated.cost, updated.log_determinant) == pytest.approx((direct.cost, direct.log_determinant))


@pytest.mark.parametrize("row_count", [5, 8, 11])
def test_givens_rotations_keep_light_rows_beside_heavy_rows(row_count):
    rng = np.random.default_rng(0)
    matrix, solution = rng.normal(size=(row_count, 4)), rng.normal(size=4)
    weights = np.where(np.arange(row_count) % 4 == 3, 1e12, 1.0)  # the heavy rows alone do not determine the solution
    triangle = np.zeros((5, 5))
    insert_rows_by_givens(triangle, weights[:, None] * np.c_[matrix, matrix @ solution], row_count, 5)
    assert np.linalg.solve(triangle[:4, :4], triangle[:4, 4]) == pytest.approx(solution, rel=1e-10)
