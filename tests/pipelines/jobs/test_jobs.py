import json

import numpy as np
import pandas as pd
import pytest
import sympy as sp
from numpy.testing import assert_allclose

import pipelines
from pipelines.cli.examples import DATA_DIRECTORY


def read_result_json(directory):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((directory / "result.json").read_text(encoding="utf-8"), parse_constant=reject_constant)


def parse_saved_formula(saved, formula):
    return sp.sympify(formula, locals={name: sp.Symbol(name) for name in saved["symbols"]})


def test_fit_recovers_sinusoid_and_prints_formula_first(fit_output):
    output_directory, stdout = fit_output
    saved = read_result_json(output_directory)
    k1, k2 = saved["parameters"]["k1"], saved["parameters"]["k2"]
    t = np.linspace(0, 1.5, 50)
    assert (saved["format"], saved["status"], k1["verdict"]) == (1, "converged", "varying")
    assert_allclose(
        sp.lambdify("t", parse_saved_formula(saved, k1["formula"]))(t), 2 + 0.8 * np.sin(9 * t + 0.5), atol=0.05
    )
    assert set(k2) == {"value", "std_error", "interval", "confounded_with"}
    assert abs(k2["value"] - 0.7) < 3 * k2["std_error"] < 0.01
    assert "value" not in k1
    assert stdout.startswith("k1(t) = ")
    assert "PySR" in stdout  # the note that PySR was not used


def test_truth_errors_are_computed_over_all_rows(fit_output):
    curves, truth = pd.read_csv(fit_output[0] / "curves.csv"), read_result_json(fit_output[0])["truth"]
    expected = 2 + 0.8 * np.sin(9 * curves["t"] + 0.5)
    assert truth["k1"]["network_error"] == pytest.approx(
        np.linalg.norm(curves["k1"] - expected) / np.linalg.norm(expected)
    )
    assert truth["k2"]["formula_error"] == pytest.approx(abs(curves["k2"][0] / 0.7 - 1))


def test_curves_csv_has_bands_at_measurement_times(fit_output):
    curves = pd.read_csv(fit_output[0] / "curves.csv")
    assert_allclose(curves["t"], pd.read_csv(DATA_DIRECTORY / "chain-sine.csv", comment="#")["t"])
    for name in ("A", "B", "k1", "k2"):
        assert (curves[f"{name}_low"] <= curves[name]).all()
        assert (curves[name] <= curves[f"{name}_high"]).all()


def test_constant_curve_and_per_run_constant_keep_user_names():
    t = np.linspace(0, 3, 16)
    runs = [pd.DataFrame({"t": t, "x": np.exp(-0.8 * t), "y": np.exp(-rate * t)}) for rate in (0.5, 1.5)]
    model = {
        "equations": {"x": "-lambda*x", "y": "-in*y"},
        "parameters": {"lambda": {"varying": True}, "in": {"per_run": True}},
    }
    result = pipelines.calibrate(runs, model)
    rate = result.parameters["lambda"]
    assert (rate.verdict, float(rate.formula), result.symbols["lambda_"]) == ("constant", rate.value, "lambda")
    assert rate.value == pytest.approx(0.8, rel=1e-5)
    assert_allclose(result.to_frame().groupby("run")["in"].mean(), [0.5, 1.5], rtol=1e-5)


def test_discover_finds_logistic_growth(discover_output):
    output_directory, stdout, name = discover_output
    saved = read_result_json(output_directory)
    formula = parse_saved_formula(saved, saved["equations"][name])
    (symbol,) = formula.free_symbols
    assert saved["symbols"][symbol.name] == name
    assert_allclose(np.array(sp.Poly(formula).all_coeffs(), float), [-0.15, 0.3, 0], atol=0.003)
    assert saved["evidence"][name]["search"] == "builtin"
    assert saved["truth"][name]["formula_error"] < 0.02
    assert saved["measurements"][name]["errors"]["relative_l2"] < 0.01
    assert "2 runs by 'run', t in days from 2024-03-01" in stdout


def test_output_keeps_dates_omits_unused_columns_and_escapes_spreadsheet_formulas(discover_output):
    output_directory, _, name = discover_output
    curves = pd.read_csv(output_directory / "curves.csv")
    assert list(curves.columns[:4]) == ["run", "date", "t", f"'{name}"]
    assert list(curves.iloc[1, :3]) == ["'@a", "2024-03-02", 1.0]
    assert "private" not in (output_directory / "result.json").read_text(encoding="utf-8")


def test_distil_saves_formula_under_target_name(distil_output):
    saved = read_result_json(distil_output[0])
    dose = np.geomspace(0.1, 30, 20)
    actual = sp.lambdify("dose", parse_saved_formula(saved, saved["equations"]["response"]))(dose)
    assert_allclose(actual, 80 * dose**2 / (2.5**2 + dose**2), atol=1)


def test_distil_converts_dates_to_days_and_skips_blank_rows():
    data = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=20), "y": 3 + 0.25 * np.arange(20)})
    data.loc[4, "y"] = np.nan
    result = pipelines.distil(data, "y", truth={"equations": {"y": "3 + t/4"}})
    assert result.truth["y"].formula_error < 1e-9
    assert list(result.to_frame().columns) == ["day", "t", "y", "y_data"]
    assert len(result.to_frame()) == 19
