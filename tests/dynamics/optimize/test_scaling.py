import pytest
import sympy as sp

from dynamics.optimize.scaling import Balance, solve_balances


def test_magnitudes_scale_with_units():
    x, v, k = sp.symbols("x v k")
    magnitudes = solve_balances([v, k], {x: 1e6}, [Balance(x / 50, v * x / (k + x))])
    assert magnitudes == pytest.approx([2e4, 1e6])
