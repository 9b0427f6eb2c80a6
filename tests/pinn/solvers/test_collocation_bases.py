"""The bases of collocation: the windowed networks, the splines and their priors."""

import numpy as np
import pytest
import torch

from pinn.estimation.curve_prior import CurvePrior, get_row_columns
from pinn.estimation.splines import SplineBasis, refine_coefficients
from pinn.solvers.collocation.nodes import DIFFERENTIATION_MATRIX, NODES
from pinn.solvers.collocation.outputs import Weights


@pytest.mark.parametrize(("order", "frequency"), [(1, 0), (2, 0), (4, 0), (4, 15.0)])
def test_curve_prior_is_stationary_with_given_amplitude(order, frequency):
    cells = SplineBasis(0, 1, 30)
    rows, log_determinant = CurvePrior(1.7, 0.3, order, frequency).build_rows(cells)
    whitening = np.zeros((cells.coefficient_count, cells.coefficient_count))
    np.put_along_axis(whitening, get_row_columns(cells), rows, axis=1)
    root = np.linalg.inv(whitening)
    covariance = root @ root.T
    assert covariance.diagonal() == pytest.approx(1.7**2)
    assert covariance.diagonal(3) == pytest.approx(covariance[0, 3])
    assert log_determinant == pytest.approx(2 * np.linalg.slogdet(whitening)[1])
    assert (covariance[0, 6] < 0) == bool(frequency)  # at a lag of half a period


def test_subdivision_preserves_curve():
    coefficients, times = np.random.default_rng(0).normal(size=12), np.linspace(0, 1, 50)
    coarse = SplineBasis(0, 1, 7).build_design(times) @ coefficients
    assert SplineBasis(0, 1, 14).build_design(times) @ refine_coefficients(coefficients) == pytest.approx(
        coarse, abs=1e-5
    )


def test_windowed_network_has_high_order_values_and_derivatives():
    times, errors = np.linspace(0, 12, 400), []
    for count in (3, 6):
        edges = np.linspace(0, 12, count + 1)
        nodes = np.sin(edges[:-1, None] + (NODES + 1) / 2 * (12 / count))
        weights = Weights(edges, nodes[:, :, None])
        network = weights.to_torch()
        assert weights.at(times) == pytest.approx(network.at(times), abs=1e-9)
        errors.append(np.abs(network.at(times)[:, 0] - np.sin(times)).max())
    assert errors[1] < min(errors[0] / 200, 1e-8)
    t = torch.tensor([2.5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(network(t).sum(), t)[0].item() == pytest.approx(np.cos(2.5), abs=1e-6)
    assert DIFFERENTIATION_MATRIX @ np.sin(NODES) == pytest.approx(np.cos(NODES), abs=1e-6)
