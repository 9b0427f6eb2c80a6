"""Every integrator finds a pulse, whether it recurs, is smooth or is timed by a state."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sympy as sp

from dynamics.errors import FitError
from dynamics.expressions import parse_formula
from dynamics.formats.mathematics import format_operation
from dynamics.forms.equations import Equations, Rows
from dynamics.forms.fixed_step import build_solver
from dynamics.forms.pulses import prepare_run
from dynamics.models.events import find_events
from dynamics.models.file import load_model
from dynamics.models.problem import Problem
from dynamics.results.system import System, SystemRun, Tabulated
from dynamics.shooting.adaptive import SensitivityIntegrator
from dynamics.simulation import Changes, simulate_system
from dynamics.table import read_table
from tests.pulses import CENTRE, END_TIME, PULSES, WIDTH

CONSTANTS = {"c": CENTRE, "w": WIDTH}


def integrate_by_shooting(slope, tolerance=1e-9, end=END_TIME):
    """Return x(end) and its derivatives by c and w, for x' = slope and a clock z."""
    parameters = {name: {"guess": value} for name, value in CONSTANTS.items()}
    document = {"equations": {"x": slope, "z": 1, "y": "c + w"}, "initial": {"x": 0, "z": 0, "y": 0}}
    table = read_table(pd.DataFrame({"t": [0, end], "x": 1.0}), min_time_count=1)
    integrator = SensitivityIntegrator(
        Problem.from_table(load_model({**document, "parameters": parameters}), table), [], {}
    )
    values = np.array([[CONSTANTS[name] for name in integrator.names]])
    return integrator.integrate(values, np.ones_like(values), tolerance)[-1, 0]


def simulate_state(slope, times, data_end=10.0, variances=(0, 0), changes=None, last=1.0):
    slopes = {"x": parse_formula(slope, ["x", "z", *CONSTANTS]), "z": sp.S.One}
    values = np.array([*CONSTANTS.values(), 0.0, 0.0, last, data_end])
    run = SystemRun("1", 0.0, data_end, values, np.diag([*variances, 0.0, 0.0, 0.0, 0.0]))
    system = System(slopes=slopes, observed={}, constants=tuple(CONSTANTS), courses=(run,))
    return simulate_system(system, run, np.array(times), [sp.Symbol("x")], changes or Changes({"x": 0.0})).bands[0]


@pytest.mark.parametrize("tolerance", [1e-6, 1e-9])
@pytest.mark.parametrize("name", PULSES)
def test_shooting_integrates_pulse(name, tolerance):
    slope, area = PULSES[name]
    assert integrate_by_shooting(slope, tolerance)[0] == pytest.approx(area, rel=1e-2 if tolerance > 1e-7 else 2e-5)


@pytest.mark.parametrize(
    ("name", "expected"), [("fitted Gaussian", [0, np.sqrt(np.pi)]), ("fitted window on a state", [0, 1])]
)
def test_shooting_differentiates_pulse_by_centre_and_width(name, expected):
    assert integrate_by_shooting(PULSES[name][0])[1:] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", PULSES)
def test_simulation_integrates_pulse_beyond_data(name):
    slope, area = PULSES[name]
    assert simulate_state(slope, [0.0, END_TIME]).value[-1] == pytest.approx(area, rel=2e-5)


@pytest.mark.parametrize("slope", ["exp(-((t - c)/w)^2)/sqrt(pi)", "step(z - c)*step(c + w - z)"])
def test_simulation_propagates_error_of_pulse_width(slope):
    band = simulate_state(slope, [0.0, END_TIME], variances=(1e-4, 1e-8))
    assert band.high[-1] - band.value[-1] == pytest.approx(1.96e-4, rel=0.02)


def test_simulation_locates_pulse_after_parameter_change():
    changes = Changes({"x": 0.0}, {"c": 3 * sp.Symbol("c")})
    band = simulate_state(PULSES["fitted Gaussian"][0], [0.0, 2 * CENTRE, 4 * CENTRE], changes=changes)
    assert band.value == pytest.approx([0, 0, WIDTH * np.sqrt(np.pi)], abs=1e-8)


def test_simulation_integrates_pulse_in_tabulated_curve():
    times = np.linspace(0, 100, 2001)
    curve = Tabulated(times, np.exp(-(((times - 71.3) / 0.3) ** 2)), "smooth")
    run = SystemRun("1", 0.0, 100.0, np.zeros(2), np.zeros((4, 4)))
    system = System(
        slopes={"x": sp.Symbol("k")}, observed={}, constants=(), curves={"k": curve}, knots=(0, 100), courses=(run,)
    )
    (band,) = simulate_system(system, run, np.array([0.0, 99.0])).bands
    assert band.value[-1] == pytest.approx(0.3 * np.sqrt(np.pi), rel=1e-5)


def test_simulation_refuses_too_many_pulses(monkeypatch):
    monkeypatch.setattr("dynamics.models.event_location.MAX_INTERVAL_COUNT", 1000)
    with pytest.raises(FitError, match="too many pulses"):
        simulate_state("step(sin(1e6*t) - 0.99)", [0.0, END_TIME])


@pytest.mark.parametrize(
    ("slope", "expected"),
    [
        ("2*step(2.5 - x) - 0.5*x", lambda t: np.minimum(4 * (1 - np.exp(-t / 2)), 2.5)),
        ("-sign(x - 1 - z/2)", lambda t: np.minimum(t, 1 + t / 2)),
        ("1 - 3*max(sign(x^2 - 4), 0)", lambda t: np.minimum(t, 2)),
    ],
)
def test_state_slides_along_threshold(slope, expected):
    times = np.linspace(0, 50, 101)
    band = simulate_state(slope, times, variances=(1e-4, 1e-6), last=float(expected(10.0)))
    assert band.value == pytest.approx(expected(times), rel=1e-5)


@pytest.mark.parametrize("clock", ["t", "z"])
@pytest.mark.parametrize(
    ("piece", "area"),
    [("ln({0} - 3)", 7 * np.log(7) - 6), ("1/{0}", np.log(2.5)), ("sqrt({0} - 4)", 4 * np.sqrt(6))],
)
def test_simulation_ignores_undefined_piece_that_is_not_chosen(piece, area, clock):
    slope = format_operation("piecewise", [piece.format(clock), format_operation("gt", [clock, "4"]), "0"])
    assert simulate_state(slope, [0.0, 10.0]).value[-1] == pytest.approx(area, rel=1e-5)


def test_simulation_reports_undefined_piece_that_is_chosen():
    with pytest.raises(FitError, match="undefined"):
        simulate_state("step(t - 2)*sqrt(t - 3)", [0.0, 10.0])


@pytest.mark.parametrize("slope", ["-c*x + w*z^2", "c*x/(w + x)", "x^c/(w^c + x^c)", "exp(-c/x)*z", "-sin(x)"])
def test_ordinary_rate_laws_have_no_events(slope):
    assert not find_events([parse_formula(slope, ["x", "z", *CONSTANTS])], sp.symbols("x z")).formulas


def integrate_with_fixed_steps(document, halvings):
    model = load_model({**document, "parameters": {name: {} for name in CONSTANTS}})
    slopes = dict(zip(model.states, model.slopes, strict=True))
    form = replace(model.form, step=END_TIME / 32, halvings=halvings)
    equations = Equations(form, slopes, model.initial, list(CONSTANTS), [], [sp.Symbol(model.states[0])])
    rows = Rows(0.0, [], np.array([END_TIME]), np.array([0.5]), np.full((1, 1), np.nan))
    return prepare_run(build_solver(equations), rows)(np.array(list(CONSTANTS.values())))[0, 0]


@pytest.mark.parametrize(
    "name", [name for name, (slope, _) in PULSES.items() if not ("step" in slope and "z" in slope)]
)
def test_delay_equation_integrates_pulse(name):
    slope, area = PULSES[name]
    document = {"equations": {"x": slope, "z": 1, "y": "c + w - delay(y, 1)/1e3"}, "initial": {"x": 0, "z": 0, "y": 0}}
    assert integrate_with_fixed_steps(document, halvings=3) == pytest.approx(area, rel=5e-3)


@pytest.mark.parametrize("name", ["daily", "fitted Gaussian", "window in time"])
def test_equation_in_space_integrates_pulse(name):
    slope, area = PULSES[name]
    document = {
        "equations": {"u": f"{slope} + c*w*dx(dx(u))"},
        "space": {"x": {"min": 0, "max": 1}},
        "boundary": {"u": {"left": {"slope": 0}, "right": {"slope": 0}}},
        "initial": {"u": 0},
    }
    assert integrate_with_fixed_steps(document, halvings=1) == pytest.approx(area, rel=5e-3)
