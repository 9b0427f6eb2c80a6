"""Samples at one time whose inputs differ are separate runs, or the two sides of a step."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from dynamics.errors import InputError
from dynamics.models.file import load_model
from dynamics.models.problem import Problem, read_model_table
from dynamics.table import read_table
from tests.simulated import REAL_DIRECTORY, requires_real_data


def build_model(between="hold", observed="x", **sections):
    document = {"equations": {"x": "-k*u*x"}, "parameters": {"k": {}}, "observe": {observed: "x"}}
    return load_model({**document, "inputs": {"u": {"between": between}}, **sections})


def build_design(values=(1, 2, 4)):
    """Return rows sorted by time, in which each value of the input u has its own sample times."""
    rng = np.random.default_rng(1)
    rows = [(t, u, rng.random()) for t in range(12) for u in values if t in (3, 8) or rng.random() < 0.5]
    return pd.DataFrame(rows, columns=["t", "u", "x"])


def test_concurrent_input_values_become_runs():
    frame = build_design()
    _, table = read_model_table(build_model(), frame)
    assert sorted(table.run_names) == ["1", "2", "4"]
    for index, name in enumerate(table.run_names):
        assert_allclose(table.column("x")[table.run_index == index], frame.x[frame.u == int(name)])
    assert not table.steps


def test_input_splits_labelled_runs_further():
    frame = pd.concat([build_design().assign(batch=batch) for batch in "ab"])
    _, table = read_model_table(build_model(), frame, run="batch")
    assert (table.run_name, len(table.run_names)) == ("batch/u", 6)


def test_problem_rejects_table_that_pools_input_values():
    with pytest.raises(InputError, match='not replicates.*--run "u"'):
        Problem.from_table(build_model(), read_table(build_design(), run="none"))


def test_input_that_differs_in_every_row_is_ambiguous():
    frame = build_design()
    frame["u"] += np.linspace(0, 0.1, len(frame))
    with pytest.raises(InputError, match="'u' differs between samples.*--run none"):
        read_model_table(build_model(), frame)
    assert read_model_table(build_model(), frame, run="none")[1].run_names == ("1",)


STEPS = pd.DataFrame({"t": [0, 1, 2, 2, 3, 4, 4, 5, 6], "u": [0, 0, 0, 1, 1, 1, 0, 0, 0], "x": np.arange(9.0)})


@pytest.mark.parametrize("between", ["hold", "linear"])
def test_repeated_time_defines_step_in_input(between):
    (run,) = Problem.from_table(*read_model_table(build_model(between), STEPS)).runs
    assert_allclose(run.inputs[0].at(np.array([1.5, 2.5, 3.5, 4.5])), [0, 1, 1, 0])


def test_step_in_linear_input_preserves_other_breakpoints():
    frame = pd.DataFrame({"t": [0, 1, 2, 2, 3, 4, 5, 6, 7], "u": [0, 0, 0, 1, 1, 1.01, 1, 1, 1], "x": np.arange(9.0)})
    (run,) = Problem.from_table(*read_model_table(build_model("linear"), frame)).runs
    assert_allclose(run.breaks, [0, 2, 2, 3, 4, 5, 7])


def test_observation_uses_input_from_same_row():
    problem = Problem.from_table(*read_model_table(build_model(observed="x + u"), STEPS))
    assert_allclose(problem.runs[0].inputs[0].at(problem.table.times), STEPS.u)


def test_dose_row_with_other_input_value_does_not_split_run():
    frame = pd.DataFrame({"t": [0, 0, 1, 1, 2, 2], "u": [0, 7] * 3, "AMT": [5, 0] * 3, "x": [0, 3, 0, 2, 0, 1]})
    model = build_model(doses=[{"state": "x", "column": "AMT"}])
    _, table = read_model_table(model, frame)
    assert (table.run_names, table.steps) == (("1",), ())


@requires_real_data
def test_antigen_temperatures_are_separate_runs():
    model, options = (
        load_model(REAL_DIRECTORY / "models" / "antigen-stability.toml"),
        {"where": "validA=0", "time": "time"},
    )
    _, table = read_model_table(model, REAL_DIRECTORY / "antigen-stability.csv", **options)
    expected = read_table(REAL_DIRECTORY / "antigen-stability.csv", run="Celsius", **options)
    assert_allclose([table.run_index, table.column("conc")], [expected.run_index, expected.column("conc")])


def build_replicates(levels, scatter, seed=0, decimals=1, effect=0.0, drift=0.0):
    """Return a decay sampled at 10 times, once for each of `levels` of u. `effect` is the slope of log x on u."""
    rng = np.random.default_rng(seed)
    t, u = np.repeat(np.arange(10.0), len(levels)), np.tile(levels, 10)
    x = 10 * np.exp(-0.3 * t + effect * (u - u.mean())) * rng.lognormal(0, 0.02, len(t))
    return pd.DataFrame({"t": t, "x": x, "u": np.round(u + drift * t + rng.normal(0, scatter, len(t)), decimals)})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("replicate_count", "scatter", "options"), [(3, 0.15, {}), (3, 0.3, {"decimals": 2}), (2, 0.1, {"drift": 0.5})]
)
def test_input_with_scatter_is_averaged_over_replicates(replicate_count, scatter, options, seed):
    frame = build_replicates([25.0] * replicate_count, scatter, seed, **options)
    problem = Problem.from_table(*read_model_table(build_model(), frame))
    (run,) = problem.runs
    assert_allclose(run.inputs[0].at(np.arange(10.0)), frame.groupby("t").u.mean())
    assert_allclose(problem.data[:, 0], frame.x)
    assert problem.table.steps[-1] == "the input 'u' averaged over the replicates at each time"


@pytest.mark.parametrize(("levels", "fraction"), [((298.0, 303.0, 308.0), 0.7), ((7.2, 7.3, 7.4), 1.0)])
def test_close_levels_are_runs(levels, fraction):
    frame = build_replicates(levels, 0).sample(frac=fraction, random_state=0).sort_index()
    assert len(read_model_table(build_model(), frame, run="none")[1].run_names) == 3


@pytest.mark.parametrize("options", [{}, {"drift": 2, "effect": 0.02}])
def test_measured_levels_are_not_averaged(options):
    with pytest.raises(InputError, match="'u' differs between samples"):
        read_model_table(build_model(), build_replicates([298.0, 303.0, 308.0], 0.1, decimals=2, **options))
