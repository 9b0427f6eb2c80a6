"""With no guesses, against the reference values that come with the measured data."""

import numpy as np
import pandas as pd
import pytest

import pinn
from tests.simulated import REAL_DIRECTORY, requires_real_data

pytestmark = requires_real_data
INFLUENZA = {"S": "-beta*S*I/763", "I": "beta*S*I/763 - gamma*I"}
IN_BED = {"initial": {"t": "1978-01-21", "S": 762, "I": 1}, "observe": {"I": "in_bed"}}
ABSORPTION = {
    "equations": {"G": "-ka*G", "A": "ka*G - ke*A"},
    "inputs": {"Dose": {"column": "Dose"}},
    "initial": {"G": "Dose", "A": 0},
    "observe": {"A*ke/Cl": "conc"},
    "noise": {"all": "shared"},
}


def fit_constants(file, equations, names, noise="shared", **sections):
    model = {"equations": equations, "parameters": {name: {} for name in names.split()}, "noise": {"all": noise}}
    fit = pinn.fit(REAL_DIRECTORY / file, model | sections)
    assert fit.status == "converged"
    return np.array([(item.value, item.std_error) for item in fit.constants.values()]).T


def test_alpha_pinene():
    slopes = ["-(p1 + p2)*y1", "p1*y1", "p2*y1 - (p3 + p4)*y3 + p5*y5", "p3*y3", "p4*y3 - p5*y5"]
    equations = {f"y{index}": slope for index, slope in enumerate(slopes, 1)}
    start = dict.fromkeys(["t", *equations], 0) | {"y1": 100}
    values, _ = fit_constants("alpha-pinene.csv", equations, "p1 p2 p3 p4 p5", initial=start)
    assert values == pytest.approx([5.9259e-5, 2.9634e-5, 2.0473e-5, 2.7447e-4, 3.9979e-5], rel=5e-4)


def test_gas_oil():
    equations = {"y1": "-(p1 + p3)*y1^2", "y2": "p1*y1^2 - p2*y2"}
    values, _ = fit_constants("gas-oil.csv", equations, "p1 p2 p3", initial={"y1": 1, "y2": 0})
    assert values == pytest.approx([11.8467, 8.3445, 1.0014], rel=5e-4)


def test_lynx_and_hare():
    equations = {"Hare": "(a - b*Lynx)*Hare", "Lynx": "(d*Hare - g)*Lynx"}
    values, _ = fit_constants("lynx-hare.csv", equations, "a b g d", initial={"Hare": 30, "Lynx": 4})
    assert values == pytest.approx([0.5475, 0.02812, 0.8432, 0.02656], rel=5e-4)


@pytest.mark.parametrize(
    ("noise", "reference"),
    [("shared", [1.669, 0.443]), ("poisson", [1.689, 0.476]), ("negative-binomial", [1.727, 0.541])],
)
def test_influenza(noise, reference):
    values, errors = fit_constants("school-influenza-1978.csv", INFLUENZA, "beta gamma", noise, **IN_BED)
    assert values == pytest.approx(reference, abs=1e-3)
    assert noise != "shared" or errors == pytest.approx([0.026, 0.016], rel=0.05)


def test_theophylline_subject_4():
    table = pd.read_csv(REAL_DIRECTORY / "theophylline.csv").query("Subject == 4")
    fit = pinn.fit(table, ABSORPTION | {"parameters": {name: {} for name in ("ke", "ka", "Cl")}})
    slow, fast = sorted([fit.constants["ke"], fit.constants["ka"]], key=lambda item: item.value)
    estimates = (slow, fast, fit.constants["Cl"])
    assert [np.log(item.value) for item in estimates] == pytest.approx([-2.4365, 0.1583, -3.2861], abs=5e-4)
    assert [item.std_error / item.value for item in estimates] == pytest.approx([0.2257, 0.2297, 0.1448], rel=0.05)


@pytest.mark.slow
def test_theophylline_all_subjects_at_once():
    parameters = {name: {"per_run": True, "min": 0} for name in ("ke", "ka", "Cl")}
    fit = pinn.fit(REAL_DIRECTORY / "theophylline.csv", ABSORPTION | {"parameters": parameters}, run="Subject")
    assert fit.status == "converged" and len(fit.constants) == 36
    assert np.log(fit.constants["Cl[4]"].value) == pytest.approx(-3.2861, abs=1e-3)


@pytest.mark.parametrize(
    ("file", "infected", "removed"),
    [
        ("italy-johns-hopkins-2020.csv", "Confirmed - Recovered - Deaths", "Recovered + Deaths"),
        ("italy-civil-protection-2020.csv", "totale_positivi", "dimessi_guariti + deceduti"),
    ],
)
@pytest.mark.slow
def test_italy_falls_below_one_in_spring_and_rises_by_autumn(file, infected, removed):
    rate = {"varying": True, "min": 0}
    model = {
        "equations": {"S": "-beta*S*I/N", "I": "beta*S*I/N - gamma*I", "R": "gamma*I"},
        "parameters": {"N": 59.44e6, "beta": rate, "gamma": rate},
        "initial": {"S": "N - I - R"},
        "observe": {"I": infected, "R": removed},
    }
    fit = pinn.fit(REAL_DIRECTORY / file, model)
    beta, gamma = (
        fit.curves[name].network.at([fit.table.parse_time(f"2020-{day}") for day in ("05-15", "10-15")])[:, 0]
        for name in ("beta", "gamma")
    )
    assert min(curve.dense.value.min() for curve in fit.curves.values()) > 0
    assert beta[0] < gamma[0] and beta[1] > gamma[1]
    assert max(item.errors.relative_l2 for item in fit.measurements.values()) < 0.05
    assert any("goes backwards on 2020-06-24" in note for note in fit.notes)


@pytest.mark.parametrize(
    ("table", "model", "reference"),
    [
        ("theophylline.csv", "theophylline", {"ka": 1.49, "CL": 0.0388, "V": 0.485}),
        ("heaters.txt", "heaters", {"U": 3.35, "alpha1": 0.00578, "alpha2": 0.00301}),
    ],
)
def test_a_nearly_right_model_reaches_its_reference(table, model, reference):
    fit = pinn.fit(REAL_DIRECTORY / table, REAL_DIRECTORY / "models" / f"{model}.toml")
    assert (fit.status, fit.adequacy) == ("converged", "approximate")
    assert {name: fit.constants[name].value for name in reference} == pytest.approx(reference, rel=0.02)
