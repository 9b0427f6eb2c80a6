"""Infusions with a given rate follow any changed `factor`, in `simulate` and in the exports."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pipelines
from dynamics.errors import InputError
from tests.pipelines.forecast.test_dose_scenarios import save_and_load, simulate_python, simulate_sbml, simulate_state

K = 0.3
DOSE_TIMES = 2.0 * np.arange(8)
AMOUNTS = np.array([5.0, 5, 8, 4, 5, 5, 9, 3])
RATES = np.array([5.0, 5, 8, 2.5, 5, 5, 6, 3])
TIMES = np.arange(0.5, 40, 3)


def compute_amounts(times, factors):
    elapsed = np.subtract.outer(times, DOSE_TIMES).clip(min=0)
    infused = np.minimum(elapsed, factors * AMOUNTS / RATES)
    return (RATES / K * (1 - np.exp(-K * infused)) * np.exp(-K * (elapsed - infused))).sum(axis=1)


@pytest.fixture(scope="module", params=[{"min": 0, "max": 1, "guess": 0.5}, 0.5], ids=["fitted", "known"])
def result(request, tmp_path_factory):
    doses = pd.DataFrame({"TIME": DOSE_TIMES, "AMT": AMOUNTS, "RATE": RATES})
    samples = pd.DataFrame({"TIME": TIMES, "A": compute_amounts(TIMES, 0.5) + 0.01 * np.cos(TIMES**2)})
    model = {
        "equations": {"A": "-k*A"},
        "parameters": {"k": {"guess": K}, "F": request.param},
        "initial": {"t": 0, "A": 0},
        "doses": [{"state": "A", "factor": "F", "column": "AMT"}],
    }
    evaluated = pipelines.calibrate(pd.concat([doses, samples]).sort_values("TIME"), model, evaluate=True)
    return save_and_load(evaluated, tmp_path_factory.mktemp("result"))


@pytest.mark.parametrize("factor", [0.0, 0.5, 3, 20])
def test_simulation_and_python_export_follow_all_overlapping_infusions(result, factor):
    times = np.r_[0, TIMES]
    expected = compute_amounts(times, factor)
    assert_allclose(simulate_state(result, "A", times, parameters={"F": factor}), expected, atol=1e-6)
    assert_allclose(simulate_python(result, times, F=factor)[:, 0], expected, atol=1e-6)


def test_sbml_export_follows_all_overlapping_infusions(result):
    assert_allclose(simulate_sbml(result, 19.0, F=20), compute_amounts(np.array([19.0]), 20), rtol=1e-4)


def test_torch_export_sums_all_overlapping_infusions(result):
    import torch

    namespace = {}
    exec(result.export("torch"), namespace)
    module = namespace["Model"]()
    module.constants.data[list(namespace["CONSTANTS"]).index("F")] = 20
    assert module(15.0, torch.zeros(1, dtype=torch.float64)).item() == pytest.approx(RATES.sum())


def test_infusion_that_ended_before_the_change_does_not_restart(result):
    times = np.arange(6.5, 40, 3)
    expected = compute_amounts(times, np.where(DOSE_TIMES < 6, 0.5, 20))
    assert_allclose(simulate_state(result, "A", times, parameters={"F": 20}), expected, atol=1e-6)


def test_new_doses_replace_infusions_under_a_changed_factor(result):
    amounts = simulate_state(result, "A", [0, 30], parameters={"F": 20}, doses=[("A", 1, 2)])
    assert amounts[1] == pytest.approx(40 * np.exp(-29 * K), rel=1e-6)


@pytest.mark.parametrize("factor", ["1 + t", -1])
def test_factor_that_varies_or_is_negative_is_rejected(result, factor):
    with pytest.raises(InputError, match="must be a constant that is not negative"):
        result.simulate([0, 30], parameters={"F": factor})
