"""Collocation rejects a narrow pulse whose timing is fitted, and shooting fits it."""

import numpy as np
import pytest
import sympy as sp

import pinn
import pipelines
from dynamics.errors import InputError
from dynamics.expressions import TIME
from dynamics.models.narrow_pulses import has_narrow_pulse
from tests.pipelines.jobs.test_pulse_fits import build_model, build_table, compute_gaussian_response

GAUSSIAN = "a*exp(-((t - c)/w)^2)/(w*sqrt(pi))"
NARROW_TABLE = build_table(compute_gaussian_response(41.3, 0.01, 2))


@pytest.mark.parametrize("source", [GAUSSIAN, "a/w*step(t - c)*step(c + w - t)"])
@pytest.mark.parametrize("centre", [{"guess": 40.5}, {"guess": 40}, {}], ids=["between rows", "on a row", "no guess"])
def test_direct_collocation_rejects_narrow_pulse_at_fitted_time(source, centre):
    with pytest.raises(InputError, match="narrow pulse whose timing is fitted.*Leave out --solver"):
        pinn.fit(NARROW_TABLE, build_model(source, c=centre, w=0.01), solver="collocation")


@pytest.mark.slow
def test_narrow_pulse_at_fitted_time_combines_with_a_varying_parameter():
    model = build_model(GAUSSIAN, c={"guess": 45}, w=0.3, k={"varying": True})
    result = pipelines.calibrate(NARROW_TABLE, model, search="builtin")
    assert result.solver == "shooting" and 40 < result.parameters["c"].value < 42.5


def test_collocation_rejects_narrow_pulse_on_a_fitted_state():
    model = build_model(GAUSSIAN.replace("(t - c)", "(z - c)"), c={"guess": 41}, w=0.3)
    with pytest.raises(InputError, match="narrow pulse whose timing is fitted"):
        pinn.fit(NARROW_TABLE, model, solver="collocation")


@pytest.mark.slow
def test_fitted_width_that_turns_out_narrow_falls_back_to_shooting():
    model = build_model(GAUSSIAN, c={"guess": 45}, w={"min": 0})
    with pytest.raises(InputError, match="narrow pulse whose timing is fitted"):
        pinn.fit(NARROW_TABLE, model, solver="collocation")
    result = pipelines.calibrate(NARROW_TABLE, model)
    assert 40 < result.parameters["c"].value < 42.5
    assert result.measurements["x"].errors.rmse < 0.003


@pytest.mark.parametrize(("width", "entry"), [(8, {"min": 0}), (1.25, 1.25)])
def test_collocation_fits_timing_of_broad_pulse(width, entry):
    fit = pinn.fit(
        build_table(compute_gaussian_response(41.3, width, 2)), build_model(GAUSSIAN, c={"guess": 45}, w=entry)
    )
    assert fit.constants["c"].value == pytest.approx(41.3, abs=0.03)


@pytest.mark.parametrize("formula", ["sign(v)", "sign(v) + Heaviside(x - 0.5)", "v*Abs(v) + sign(v)"])
def test_brief_crossing_of_single_threshold_is_not_a_pulse(formula):
    position, velocity = sp.symbols("x v")
    times = np.linspace(0, 1, 200)
    trajectory = {TIME: times, position: times, velocity: np.abs(times - times[80]) - 1e-5}
    assert not has_narrow_pulse(sp.sympify(formula), trajectory, {}, [position, velocity])
