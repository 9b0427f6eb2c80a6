import numpy as np
import pytest

from dynamics.optimize.gauss_newton import solve_least_squares


def test_least_squares_converges_on_rosenbrock_function():
    result = solve_least_squares(
        lambda p: np.array([10 * (p[1] - p[0] ** 2), 1 - p[0]]),
        lambda p: np.array([[-20 * p[0], 10], [-1, 0]]),
        np.array([-1.2, 1.0]),
        absolute_tolerance=1e-20,
    )
    assert result.converged
    assert result.point == pytest.approx([1, 1], abs=1e-8)
