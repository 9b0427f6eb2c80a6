"""Exported Python locates pulses, integrates sliding modes and ignores inactive piecewise branches."""

from dataclasses import replace

import numpy as np
import pytest
import sympy as sp

from dynamics.expressions import parse_formula
from dynamics.results.system import System, SystemRun, Tabulated
from tests.pulses import CENTRE, END_TIME, PULSES, WIDTH


def export_simulator(result, right_hand_side, **curves):
    right_hand_sides = {"x": parse_formula(right_hand_side, ["x", "z", "c", "w", *curves]), "z": sp.S.One}
    run = SystemRun("1", 0.0, 10.0, np.array([CENTRE, WIDTH, 0, 0, 1, 10]), np.zeros((6, 6)))
    system = System(slopes=right_hand_sides, observed={}, constants=("c", "w"), curves=curves, courses=(run,))
    namespace = {}
    exec(replace(result, system=system).export("python"), namespace)
    return namespace["simulate"]


@pytest.mark.parametrize("name", PULSES)
def test_export_integrates_pulse_beyond_data(infusion_case, name):
    right_hand_side, area = PULSES[name]
    assert export_simulator(infusion_case.result, right_hand_side)([END_TIME, 0.0])[:, 0] == pytest.approx(
        [area, 0], rel=2e-5
    )


@pytest.mark.parametrize("name", ["fitted Gaussian", "window in time", "fitted window on a state"])
def test_export_locates_pulse_with_overridden_constants(infusion_case, name):
    right_hand_side, area = PULSES[name]
    trajectory = export_simulator(infusion_case.result, right_hand_side)([END_TIME, 1000.0], c=777.7, w=2 * WIDTH)
    assert trajectory[:, 0] == pytest.approx([0, 2 * area], rel=1e-4, abs=1e-9)


def test_export_integrates_pulse_in_tabulated_curve(infusion_case):
    times = np.linspace(0, 100, 2001)
    curve = Tabulated(times, np.exp(-(((times - 71.3) / 0.3) ** 2)), "smooth")
    trajectory = export_simulator(infusion_case.result, "k", k=curve)([99.0])
    assert trajectory[0, 0] == pytest.approx(0.3 * np.sqrt(np.pi), rel=1e-5)


@pytest.mark.parametrize(
    ("right_hand_side", "expected"),
    [("2*step(2.5 - x) - 0.5*x", 2.5), ("step(t - 4)*ln(t - 3)", 7 * np.log(7) - 6), ("step(z - 4)/z", np.log(2.5))],
)
def test_export_handles_sliding_mode_and_guarded_branch(infusion_case, right_hand_side, expected):
    assert export_simulator(infusion_case.result, right_hand_side)([10.0])[0, 0] == pytest.approx(expected, rel=1e-5)
