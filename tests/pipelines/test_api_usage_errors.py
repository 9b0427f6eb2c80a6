"""The Python API accepts unambiguous argument variants, and names the cause of each usage error."""

import numpy as np
import pandas as pd
import pytest

import ratelaw


def test_unknown_keyword_is_named_in_error():
    with pytest.raises(ratelaw.InputError, match="no option 'budjet'"):
        ratelaw.discover({"t": range(9), "x": range(9)}, budjet=3)


def test_inputs_accepts_single_string():
    result = ratelaw.distil({"dose": np.r_[1:20], "x": 2 * np.r_[1:20]}, "x", inputs="dose", search="builtin")
    assert list(result.data.columns) == ["dose", "x"]


def test_batch_rejects_swapped_job_and_data(tmp_path):
    with pytest.raises(ratelaw.InputError, match="The job comes first"):
        ratelaw.batch(["a.csv", "b.csv"], "fit", out=tmp_path)


def test_simulate_rejects_path_as_result():
    with pytest.raises(ratelaw.InputError, match=r"load\(directory\)"):
        ratelaw.simulate("folder", [0, 1])


def test_simulate_accepts_short_column_names():
    t = np.linspace(0, 20, 101)
    level = np.where(t < 10, 2 - np.exp(-t / 2), (2 - np.exp(-5)) * np.exp(5 - t / 2))
    noise = np.random.default_rng(0).normal(0, 0.003, len(t))
    data = pd.DataFrame({"t": t, "Level (m)": level + noise, "Pump (mL/min)": 1.0 * (t < 10)})
    result = ratelaw.discover(data, inputs="pump", search="builtin")
    assert "The input Pump (mL/min) was held from each value to the next." in result.notes
    forecast = result.simulate([0, 30], start={"level": 0}, parameters={"pump": 2})
    assert forecast.bands["Level (m)"].value[-1] == pytest.approx(4, rel=0.02)
