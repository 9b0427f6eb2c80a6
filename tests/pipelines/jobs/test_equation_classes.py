"""Delays, fractional orders, random forcing and space, from the table to the forecast."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import erfcx

import ratelaw

DATA = Path(__file__).parents[3] / "data"
SCRATCH = Path(__file__).parents[4] / "shared" / "real" / "scratch-assay.csv"
CLOSED = {"left": {"slope": 0}, "right": {"slope": 0}}


def load_example(name):
    return pd.read_csv(DATA / f"{name}.csv", comment="#"), tomllib.loads((DATA / f"{name}.toml").read_text())


def assert_near(result, **truth):
    for name, value in truth.items():
        assert abs(result.parameters[name].value - value) < 3.5 * result.parameters[name].std_error < 0.7 * value


@pytest.fixture(scope="module")
def dye(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dye")
    ratelaw.fit(*load_example("dye"), holdout=0.2, out=directory)
    return directory


def test_lag_is_recovered_and_can_be_changed_in_simulation():
    result = ratelaw.fit(*load_example("boom-bust"), holdout=0.2)
    assert_near(result, r=0.9, K=500, tau=2)
    assert result.adequacy == "within-noise" and result.holdout.measurements["N"].errors.rmse < 13
    calm = result.simulate([30, 200], parameters={"r": 0.3}).bands["N"].value
    assert calm == pytest.approx([result.simulate([30]).bands["N"].value[0], result.parameters["K"].value], rel=1e-3)
    start = {"start": {"N": 100}}  # ten times as fast is the same trajectory, on steps that the fit never needed
    slow, fast = (result.simulate([0, 20 / n], parameters={"r": 0.9 * n, "tau": 2 / n}, **start) for n in (1, 10))
    assert fast.bands["N"].value == pytest.approx(slow.bands["N"].value, rel=0.01)
    for options in ({"parameters": {"tau": 1}}, {"start": {"N": 1}}, {"paths": 3}):
        with pytest.raises(ratelaw.InputError, match="[Ll]eave out --"):
            result.simulate(since=30, **options)
    dosed = result.simulate([30, 35, 35 + 1e-6], doses=[("N", 35, 100)]).bands["N"].value
    assert dosed[2] - dosed[1] == pytest.approx(100, rel=1e-3)
    assert r"N\left(t - \tau\right)" in result.export("latex")
    with pytest.raises(ratelaw.InputError, match="only ordinary equations"):
        result.export("python")


def test_chaotic_delay_equation_is_fitted_and_forecast():
    y = [1.2] * 341
    for _ in range(32_000):  # Heun's method, with 340 steps to a lag
        now, then = (0.2 * past / (1 + past**10) for past in y[-341:-339])
        y.append(y[-1] + 0.025 * (now + then - 0.1 * (2 * y[-1] + 0.05 * (now - 0.1 * y[-1]))))
    table = pd.DataFrame({"t": np.arange(0, 1601, 2), "y": y[340::40] + np.random.default_rng(0).normal(0, 0.002, 801)})
    equation = "b*delay(y, tau)/(1 + delay(y, tau)^10) - 0.1*y"
    model = {"equations": {"y": equation}, "parameters": {"b": {"min": 0}, "tau": {}}}
    result = ratelaw.fit(table, model, holdout="after=1540")
    assert [estimate.value for estimate in result.parameters.values()] == pytest.approx([0.2, 17], rel=2e-3)
    assert_near(result, b=0.2, tau=17)
    assert result.holdout.measurements["y"].errors.rmse < 0.01 and "chaos" in result.notes[0]


def test_fractional_order_is_recovered_and_forecast():
    result = ratelaw.fit(*load_example("relaxation"))
    assert_near(result, k=0.4, alpha=0.5)
    band = result.simulate([2000]).bands["stress"]
    assert band.low[0] < 10 * erfcx(0.4 * 2000**0.5) < band.high[0] < 1.2 * band.low[0]


def test_process_noise_is_separated_from_measurement_noise():
    result = ratelaw.fit(*load_example("trapped-bead"))
    assert_near(result, k=2, s=1.5)
    assert result.measurements["x"].noise["level"] == pytest.approx(0.3, rel=0.15)
    ahead = result.simulate([79.9, 90], paths=2)
    early, late = ahead.bands["x"].high - ahead.bands["x"].low
    assert early < 1.2 and late == pytest.approx(2 * 1.96 * 0.75, rel=0.15) and "x_path2" in ahead.to_frame()


def test_a_field_is_fitted_saved_and_forecast(dye):
    result = ratelaw.load(dye)
    assert_near(result, D=0.1, v=0.8)
    assert result.holdout.measurements["c"].errors.rmse < 0.012
    assert "Fields" in (dye / "report.html").read_text(encoding="utf-8") and "Position" in result.to_frame()
    ahead = result.simulate([12]).to_frame()
    assert np.abs(ahead["c"] - np.exp(-((ahead["Position"] - 14.6) ** 2) / 6.8) / 3.4**0.5).max() < 0.01


def test_a_damaged_grid_is_refused(dye, tmp_path):
    saved = json.loads((dye / "result.json").read_text(encoding="utf-8"))
    saved["system"]["form"]["space"]["cells"] = 1
    (tmp_path / "result.json").write_text(json.dumps(saved))
    with pytest.raises(ratelaw.InputError, match="damaged"):
        ratelaw.load(tmp_path)


def test_sensor_offsets_widen_intervals():
    t, x = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 2, 60), [0.5, 1.2, 2.0, 2.6]))
    u = np.exp(-0.5 * t) * np.sin(x) + np.repeat([0.02, -0.02, 0.02, -0.005], 60)
    table = pd.DataFrame({"x": x, "elapsed": t, "u": u + np.random.default_rng(0).normal(0, 0.005, len(t))})
    model = {"equations": {"u": "D*dx(dx(u))"}, "parameters": {"D": {"min": 0}}, "initial": {"u": "sin(x)"}}
    model |= {"space": {"x": {"min": 0, "max": 2 * np.pi}}, "boundary": {"u": "periodic"}}
    result = ratelaw.fit(table.sort_values("elapsed"), model)
    assert result.adequacy == "approximate" and 0.008 < result.parameters["D"].std_error < 0.1


def test_varying_rate_on_periodic_domain_is_recovered():
    t, x = (axis.ravel() for axis in np.meshgrid(np.linspace(0, 2, 11), np.arange(16) * np.pi / 8))
    u = np.exp(-0.2 * t) * np.sin(x - t - t**2 / 4) + np.random.default_rng(0).normal(0, 0.01, len(t))
    model = {"equations": {"u": "D*dx(dx(u)) - v*dx(u)"}, "space": {"x": {}}, "boundary": {"u": "periodic"}}
    model |= {"parameters": {"D": {"min": 0}, "v": {"varying": True}}, "initial": {"u": "sin(x)"}}
    result = ratelaw.fit(pd.DataFrame({"t": t, "x": x, "u": u}), model)
    curve = result.dense_curves["v"]
    assert result.parameters["v"].verdict == "varying" and result.system.form.space.high == pytest.approx(2 * np.pi)
    expected = 1 + curve.times / 2
    assert np.mean(np.abs(curve.band.value / expected - 1)) < 0.01
    assert np.mean((curve.band.low < expected) & (expected < curve.band.high)) > 0.9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": {"x": {"column": "Place"}}}, "no column 'Place'"),
        ({"space": {"x": {"column": "Position", "max": 5}}}, "hold all positions"),
        ({"space": {"x": {"column": "c"}}}, "is measured"),
        ({"observe": {"2*c": "c"}}, r"start under \[initial\]"),
        ({"inputs": {"w": "Position"}}, "varies with the position"),
    ],
)
def test_table_incompatible_with_space_is_refused(change, message):
    table, model = load_example("dye")
    with pytest.raises(ratelaw.InputError, match=message):
        ratelaw.fit(table, model | change)


def test_an_equation_in_space_is_discovered():
    table, _ = load_example("dye")
    result = ratelaw.discover(table, space="Position")
    terms = {str(term): float(size) for term, size in result.equations["c"].as_coefficients_dict().items()}
    assert terms == pytest.approx({"dx(dx(c))": 0.1, "dx(c)": -0.8}, rel=0.05)
    assert result.evidence["c"].mark == "supported"
    with pytest.raises(ratelaw.InputError, match="together with --input"):
        ratelaw.discover(table, space="Position", inputs=["c"])
    with pytest.raises(ratelaw.InputError, match="never changes"):
        ratelaw.discover(table.assign(c=1.0), space="Position")


@pytest.mark.skipif(not SCRATCH.exists(), reason="needs the shared tables")
def test_the_scratch_assay_gives_its_reference():
    model = {"equations": {"u": "D*dx(dx(u)) + r*u*(1 - u/0.0017)"}, "parameters": {"D": {"min": 0}, "r": {"min": 0}}}
    model |= {"space": {"x": "Position"}, "boundary": {"u": CLOSED}, "observe": {"u": "Density"}}
    result = ratelaw.fit(SCRATCH, model | {"noise": {"all": "shared"}}, where="run=16000")
    assert [estimate.value for estimate in result.parameters.values()] == pytest.approx([586, 0.0486], rel=0.02)
    assert result.adequacy == "approximate"
