"""Detection of run columns and replicates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from dynamics.errors import InputError
from dynamics.table import read_table
from tests.dynamics.tables.frames import (
    ROW_ORDERS,
    build_factorial_design,
    parametrize_row_order,
)


@pytest.mark.parametrize(
    ("column_name", "labels"),
    [("Subject", "1,1,1,2,2,2"), ("flask", "a,a,a,b,b,b"), ("dose", "5,5,5,10,10,10"), ("run", "a,,,b,,")],
)
def test_run_column_is_detected(read_text, column_name, labels):
    rows = [f"{label},{index % 3},{index}.5" for index, label in enumerate(labels.split(","))]
    table = read_text("\n".join([f"{column_name},t,x", *rows]))
    assert (table.run_name, table.names) == (column_name, ("x",))
    assert_array_equal(table.run_index, [0, 0, 0, 1, 1, 1])
    assert_array_equal(table.column("x"), np.arange(6) + 0.5)


@pytest.mark.parametrize("order", ["in blocks", "newest first"])
@pytest.mark.parametrize(("name", "labels"), [("Drop #", [1, 2]), ("flask", "ab"), ("dose", [0.5, 5, 50])])
def test_runs_are_detected_with_unequal_sample_times(name, labels, order):
    table = read_table(ROW_ORDERS[order](build_factorial_design(0.01, **{name: labels})))
    assert (table.run_name, len(table.run_names)) == (name, len(labels))


@pytest.mark.parametrize("order", ["by time", "shuffled"])
@pytest.mark.parametrize("labels", ["ab", [0.5, 5]])
def test_interleaved_rows_with_unequal_times_require_run_option(labels, order):
    frame = ROW_ORDERS[order](build_factorial_design(0.01, flask=labels))
    with pytest.raises(InputError, match='--run "flask".*--where.*--run none'):
        read_table(frame)
    assert len(read_table(frame, run="flask").run_names) == 2
    assert len(read_table(frame, run="none").run_names) == 1


@parametrize_row_order
@pytest.mark.parametrize("factor_name", ["replicate", "plate"])
def test_multiple_run_columns_are_combined(factor_name, order):
    table = read_table(order(build_factorial_design(strain="TD", **{factor_name: [1, 2]}, conc=[0, 0.5, 2])))
    assert (table.run_name, len(table.run_names), table.names) == (f"strain/{factor_name}/conc", 12, ("x",))
    assert "T/2/0.5" in table.run_names


@parametrize_row_order
def test_replicates_are_pooled_and_reported(order):
    rng = np.random.default_rng(1)
    t = np.tile(np.arange(20), 3)
    table = read_table(order(pd.DataFrame({"t": t, "x": rng.poisson(3, 60), "y": t + rng.normal(size=60)})))
    assert (table.run_names, table.steps) == (("1",), ("rows at the same time pooled as replicates",))


@parametrize_row_order
def test_phase_input_and_note_columns_are_not_run_columns(order):
    t = np.r_[0:60]
    weather = np.random.default_rng(2).choice(["sun", "rain"], 60)
    frame = pd.DataFrame({"t": t, "x": np.sin(t / 9), "heater": t // 10 % 2, "phase": np.where(t < 30, "up", "down")})
    assert read_table(order(frame.assign(weather=weather))).run_names == ("1",)


def test_simultaneous_dose_and_sample_do_not_split_subject():
    samples = build_factorial_design(subject=[1, 2]).assign(event="sample")
    frame = pd.concat([samples[samples.t == 0].assign(event="dose", x=np.nan), samples]).sort_values(["subject", "t"])
    assert read_table(frame).run_name == "subject"


def test_run_option_overrides_detection():
    frame = build_factorial_design(strain="TD", conc=[1, 2])
    assert read_table(frame, run=["conc", "strain"]).run_names == ("1/T", "2/T", "1/D", "2/D")
    assert "pooled as replicates" in read_table(frame, run="conc").steps[0]


@pytest.mark.parametrize("order", ["in blocks", "by time"])
def test_every_restarts_at_zero_per_run(order):
    frame = ROW_ORDERS[order](build_factorial_design(flask="ab")).drop(columns="t")
    assert_array_equal(read_table(frame, every=2, run="flask").times, np.tile(np.arange(0, 40, 2), 2))
    assert_array_equal(read_table(frame, every=2, where="flask=b", run="flask", since=34).times, [34, 36, 38])
    with pytest.raises(InputError, match='--run "flask"'):
        read_table(frame, every=2)


@pytest.mark.parametrize("order", ["in blocks", "by time"])
def test_every_does_not_concatenate_runs_with_numeric_labels(order):
    with pytest.raises(InputError, match='--run "flask"'):
        read_table(ROW_ORDERS[order](build_factorial_design(flask=[1, 2])).drop(columns="t"), every=1)
    stepped = {"u": [0] * 9 + [1] * 9, "x": np.r_[0:18]}
    assert read_table(stepped, every=1, requested_names=("u", "x")).times[-1] == 17
    assert read_table(stepped | {"u": ["NA"] * 4 + ["1"] * 14}, every=1).times[-1] == 17


@pytest.mark.parametrize("order", ["in blocks", "newest first"])
@pytest.mark.parametrize("jitter", [0, 0.01])
@pytest.mark.parametrize("row_count", [26, 40])
def test_unlabelled_time_restart_is_rejected(order, jitter, row_count):
    frame = ROW_ORDERS[order](build_factorial_design(jitter, flask="ab")[:row_count].drop(columns="flask"))
    with pytest.raises(InputError, match="row (21|7): the time starts over.*--run none"):
        read_table(frame)
    assert len(read_table(frame, run="none").times) == row_count


@parametrize_row_order
def test_replicates_with_row_numbers_and_unequal_times_are_pooled(order):
    rng = np.random.default_rng(0)
    t = np.tile(np.r_[0:20], 3) + 0.01 * rng.random(60)
    frame = pd.DataFrame({"sample": range(60), "t": t, "x": np.exp(-t / 9) + 0.01 * rng.normal(size=60)})
    assert read_table(order(frame).assign(sample=range(60))).run_names == ("1",)
