"""`simulate_system` gives every equation class the same curves, drifts, doses and counters."""

from dataclasses import replace

import numpy as np
import pytest
import sympy as sp
from numpy.testing import assert_allclose

from dynamics.errors import InputError
from dynamics.models.forms import DELAY, DX, Edge, EquationClass, Space
from dynamics.results.system import Dose, NudgingData, System, SystemRun, Tabulated
from dynamics.simulation import Changes, simulate_system

K, C, X, U, COUNT = sp.symbols("k c x u count")
TIMES = np.array([0.0, 1.0, 2.5, 4.0, 6.0])
NO_FLUX = Edge("slope", sp.S.Zero)
# Each class with a term that leaves the solution of the ordinary equation unchanged.
EQUATION_CLASSES = {
    "delay": (EquationClass(step=0.05), DELAY(X, 0) - X),
    "order": (EquationClass(orders={"x": sp.S.One}, step=0.05), 0),
    "space": (EquationClass(space=Space("r", "r", 0, 1, edges={"x": (NO_FLUX, NO_FLUX)}), step=0.05), DX(DX(X))),
    "process noise": (EquationClass(forcing={"x": sp.Float(1e-6)}, step=0.05), 0),
}


def build_curve_system():
    """Return x' = -k(t) x + c on [0, 4], with errors in c and in k's knots, and a drift of c."""
    grid = np.linspace(0, 4, 81)
    curve = Tabulated(grid, 0.5 + 0.1 * np.sin(grid), "smooth")
    run = SystemRun("1", 0.0, 4.0, np.array([0.3, 2.0, 0.0]), np.diag([1e-4, 0, 0, 1e-4, 2e-4, 1e-4]))
    fields = {"curves": {"k": curve}, "knots": (0.0, 2.0, 4.0), "drifts": {"c": 0.01}, "initial": {"x": sp.Integer(2)}}
    return System(slopes={"x": C - K * X}, observed={}, constants=("c",), courses=(run,), **fields), run


@pytest.mark.parametrize("name", EQUATION_CLASSES)
def test_curve_and_drift_give_the_bands_of_the_ordinary_equation(name):
    (system, run), (form, term) = build_curve_system(), EQUATION_CLASSES[name]
    changes = Changes(states={"x": 2.0})  # so that no trajectory resumes from the final states
    expected = simulate_system(system, run, TIMES, [X, K, C], changes).bands
    system = replace(system, slopes={"x": system.slopes["x"] + term}, form=form)
    positions = np.full(len(TIMES), 0.5) if form.space else None
    actual = simulate_system(system, run, TIMES, [X, K, C], changes, positions=positions).bands
    for band, ordinary in zip(actual, expected, strict=True):
        assert_allclose(band.value, ordinary.value, rtol=0.02 if form.forcing else 1e-3)
        assert_allclose(band.high - band.low, ordinary.high - ordinary.low, rtol=0.12 if form.forcing else 0.02)


def build_delay_system(**run_fields):
    """Return x' = u and count' = x(t - 1), with x = 0 before a dose of c = 2 at the start and another at t = 2."""
    inputs = {"u": Tabulated(np.zeros(1), np.zeros(1), "hold")}
    values, covariance = np.array([2.0, 2, 0, 4, 0]), 0.01 * np.outer(*[[1, 1, 0, 2, 0]] * 2)
    run = SystemRun(
        "1", 0.0, 4.0, values, covariance, **{"inputs": inputs, "doses": (Dose("x", 2.0, C),), **run_fields}
    )
    system = System(
        slopes={"x": U, "count": DELAY(X, 1)},
        observed={"cases": COUNT},
        constants=("c",),
        doses=(Dose("x", 0.0, C),),
        counters=("count",),
        courses=(run,),
        form=EquationClass(history={"x": sp.S.Zero}, step=0.25),
    )
    return system, run


def test_delay_equation_takes_doses_and_counters():
    state, count = simulate_system(*build_delay_system(), TIMES).bands
    assert_allclose(state.value, [2, 2, 4, 4, 4])
    assert_allclose(count.value, [np.nan, 0, 3, 5, 8], atol=1e-9)
    assert_allclose(count.high - count.value, 1.96 * 0.05 * count.value, rtol=1e-3, atol=1e-6)


def test_nudging_by_counts_leaves_the_increases_unchanged():
    system, run = build_delay_system(guide=NudgingData(TIMES[1:4], np.zeros(3), np.c_[[0.1, 2.8, 5.3]], np.ones(1)))
    system = replace(system, form=replace(system.form, pull=1.0))
    assert_allclose(simulate_system(system, run, TIMES).values[:, 1], [np.nan, 0, 3, 5, 8], atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "begin", "expected"),
    [
        (Changes(doses=(Dose("x", 0.0, sp.Integer(5)),)), 0.0, 5),
        (Changes(doses=(Dose("x", 1.0, sp.Integer(5)),)), 1.0, 7),
        (Changes(formulas={"c": sp.Integer(3)}), 0.0, 6),
        (Changes(formulas={"c": sp.Integer(3)}), 2.0, 5),
        (Changes(inputs={"u": Tabulated(np.zeros(1), np.ones(1), "hold")}), 3.0, 7),
    ],
)
@pytest.mark.parametrize("has_delay", [False, True])
def test_changes_apply_from_the_first_time(changes, begin, expected, has_delay):
    system, run = build_delay_system()
    if not has_delay:
        system = replace(system, slopes={"x": U, "count": X}, form=None)
    assert simulate_system(system, run, np.array([begin, 6.0]), [X], changes).values[-1] == pytest.approx(expected)


def test_doses_under_process_noise_are_rejected():
    system, run = build_curve_system()
    with pytest.raises(InputError, match="Leave out --dose"):
        simulate_system(replace(system, form=EQUATION_CLASSES["process noise"][0]), run, TIMES, None, Changes(doses=()))


@pytest.mark.parametrize("ramp_width", [1e-6, 1e-2])
def test_saved_ramp_width_sets_the_offset_of_a_sliding_state(ramp_width):
    run = SystemRun("1", 0.0, 10.0, np.array([1.0, 0.0]), np.zeros((2, 2)))
    system = System(slopes={"x": 0.5 - sp.sign(X)}, observed={}, constants=(), courses=(run,), ramp_width=ramp_width)
    final = simulate_system(system, run, np.array([0.0, 10.0, 10.0])).values[1:, 0]
    assert_allclose(final, ramp_width * np.arctanh(0.5), rtol=1e-4)
