"""A pulse that is timed by a state is located or refused, and a model without one is not stepped from Python."""

from dataclasses import replace

import numpy as np
import pytest
import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import parse_formula
from dynamics.models.file import load_model
from dynamics.results.system import System, SystemRun
from dynamics.simulation import simulate_system

PULSE = "exp(-((z - 41.29)/1e-3)^2)/(1e-3*sqrt(pi))"
TWO_SIGMOIDS = "(tanh((z - 41.29)/1e-3) - tanh((z - 41.295)/1e-3))*100"
CLOSED_ENDS = {"left": {"slope": 0}, "right": {"slope": 0}}
SPACE = {"space": {"r": {"min": 0, "max": 1}}, "boundary": {"z": CLOSED_ENDS}}


@pytest.fixture(autouse=True)
def limit_sample_paths(monkeypatch):
    monkeypatch.setattr("dynamics.simulation.fixed_step.MAX_PATH_COUNT", 10)
    monkeypatch.setattr("dynamics.simulation.fixed_step._MIN_PATH_COUNT", 10)


def simulate_form(source, clock="1", **sections):
    """Return x(100) for x' = source and z' = clock."""
    model = load_model({"equations": {"x": source, "z": clock}, "initial": {"x": 0, "z": 0}, **sections})
    form = replace(model.form, step=2.5, halvings=3)
    run = SystemRun("1", 0.0, 200.0, np.zeros(4), np.zeros((4, 4)))
    system = System(
        slopes=dict(model.equations), observed={}, constants=(), initial=model.initial, courses=(run,), form=form
    )
    positions = np.full(2, 0.5) if form.space else None
    return simulate_system(system, run, np.array([0.0, 100.0]), [sp.Symbol("x")], positions=positions).values[-1, 0]


@pytest.mark.parametrize("source", [PULSE, TWO_SIGMOIDS])
def test_pulse_on_a_noise_free_state_is_located_under_process_noise(source):
    assert simulate_form(source, process_noise={"x": 1e-4}) == pytest.approx(1, rel=0.01)


FORMS = {
    "process noise": ("1", {"process_noise": {"z": 0.01}}),
    "space": ("1 + dx(dx(z))", SPACE),
}


@pytest.mark.parametrize("source", [PULSE, TWO_SIGMOIDS])
@pytest.mark.parametrize("form", FORMS)
def test_narrow_pulse_on_a_random_state_or_a_field_is_rejected(form, source):
    clock, sections = FORMS[form]
    with pytest.raises(InputError, match="narrow pulse that is timed by a state"):
        simulate_form(source, clock, **sections)


def test_narrow_pulse_on_a_delayed_state_is_rejected():
    with pytest.raises(InputError, match="narrow pulse that is timed by a state"):
        simulate_form(PULSE.replace("z", "delay(z, 3)"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [("exp(-((z - 41.3)/2)^2)", 2 * np.sqrt(np.pi)), ("tanh((z - 40)/0.01)", 20), ("abs(z - 40)", 2600)],
)
@pytest.mark.parametrize("form", FORMS)
def test_broad_pulse_threshold_and_kink_are_integrated(form, source, expected):
    clock, sections = FORMS[form]
    assert simulate_form(source, clock, **sections) == pytest.approx(expected, rel=0.02)


def integrate_ode(slopes, start, end):
    run = SystemRun.from_exact_values(np.array([0.0, end]), np.array([*start, *start], float), {})
    formulas = {name: parse_formula(slope, list(slopes)) for name, slope in slopes.items()}
    system = System(slopes=formulas, observed={}, constants=(), courses=(run,))
    return simulate_system(system, run, np.array([0, end])).values[-1]


@pytest.mark.parametrize("force", ["0.1*abs(v)*v", "0.02*sign(v)", "0.1*sign(v)", "0.02*tanh(v/0.05)"])
def test_drag_and_friction_need_no_stepping_from_python(force, monkeypatch):
    monkeypatch.delattr("dynamics.simulation.solver.integrate_with_events")
    assert abs(integrate_ode({"x": "v", "v": f"-x - {force}"}, [1, 0], 20.0)[0]) < 1


def test_single_threshold_that_a_state_grazes_is_located():
    # The height 10 t - t^2 / 2 exceeds 49.995 for 0.2 time units.
    final = integrate_ode({"h": "v", "v": "-1", "x": "step(h - 49.995)"}, [0, 10, 0], 100.0)
    assert final[2] == pytest.approx(0.2, rel=1e-3)
