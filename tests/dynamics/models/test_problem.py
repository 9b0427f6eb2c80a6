"""Inputs: detection of piecewise constant signals, and invariance of an input under row selection."""

import numpy as np
import pandas as pd
import pytest

from dynamics.errors import InputError
from dynamics.models.file import load_model
from dynamics.models.problem import Problem, open_model
from dynamics.table import read_table

TIMES = np.r_[0:100.0]
STEPS = np.repeat([0, 2, 0.5, 3, 1], 20)
SPARSE_STEPS = np.where(TIMES % 20 == 0, STEPS, np.nan)
MODEL = {"equations": {"x": "u - k*x"}, "parameters": {"k": {}}, "inputs": {"u": "u"}}
INPUTS = {
    "steps": (STEPS, "hold"),
    "noisy steps": (STEPS + 1e-2 * np.random.default_rng(0).normal(size=100), "hold"),
    "steps with blank cells": (SPARSE_STEPS, "hold"),
    "frequent steps with blank cells": (np.where(TIMES % 5 == 0, TIMES % 2, np.nan), "hold"),
    "sine": (np.sin(TIMES / 5), "linear"),
    "subsampled sine": (np.where(TIMES % 4 == 0, np.sin(TIMES / 9), np.nan), "linear"),
    "pulse": (np.exp(-((TIMES / 5 - 9) ** 2)), "linear"),
    "ramp between plateaus": (TIMES.clip(40, 60), "linear"),
}


def build_frame(u):
    return pd.DataFrame({"t": TIMES, "x": np.cos(TIMES / 9), "u": u})


@pytest.mark.parametrize(("u", "between"), INPUTS.values(), ids=INPUTS)
def test_only_piecewise_constant_input_uses_zero_order_hold(u, between):
    for data in (build_frame(u), [build_frame(u), build_frame(u + 50)], pd.concat([build_frame(u)] * 2)):
        assert open_model(read_table(data), None, "u").inputs["u"].between == between


def test_time_column_is_rejected_as_input():
    with pytest.raises(InputError, match="'t' is the time of the table"):
        open_model(read_table(build_frame(STEPS)), None, "t")


@pytest.mark.parametrize(("options", "row"), [({"since": 30}, 31), ({"where": "ok=True"}, 22)])
def test_row_filter_that_drops_held_input_value_is_rejected(options, row):
    data = build_frame(SPARSE_STEPS).assign(ok=TIMES != 20)
    for tables in (data, [build_frame(STEPS).assign(ok=True), data]):
        with pytest.raises(InputError, match=f"row {row}: the input 'u' is blank.*Write its value"):
            Problem.from_table(load_model(MODEL), read_table(tables, **options))
    assert Problem.from_table(load_model(MODEL), read_table(data, since=40)).runs[0].inputs[0].at(45) == 0.5


def test_start_time_before_selected_rows_requires_constant_input():
    model = load_model(MODEL | {"initial": {"t": 0, "x": 1}})
    with pytest.raises(InputError, match="t = 0.* needs the input 'u'"):
        Problem.from_table(model, read_table(build_frame(STEPS), since=30))
    assert Problem.from_table(model, read_table(build_frame(2.0), since=30)).runs[0].start == 0
