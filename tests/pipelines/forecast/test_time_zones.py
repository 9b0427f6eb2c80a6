"""A date with no UTC offset is a local time of the table, and dates are shown in that local time."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pipelines
from dynamics.errors import InputError
from pipelines.storage.saving import encode_result
from pipelines.text.findings import describe_data, format_time
from tests.dynamics.tables.frames import SPRING, build_dated_frame, format_dates

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "faults" / "time-zone"


def load_document(document, directory):
    (directory / "result.json").write_text(json.dumps(document))
    return pipelines.load(directory)


@pytest.fixture(scope="module")
def saved_document():
    return b"".join(
        encode_result(
            pipelines.calibrate(FIXTURE_DIRECTORY / "data.csv", FIXTURE_DIRECTORY / "model.toml", search="builtin")
        )
    )


def test_since_is_local_time_and_output_has_offsets(saved_document, run_cli, tmp_path):
    result = load_document(json.loads(saved_document), tmp_path)
    output = pd.read_csv(io.StringIO(run_cli("simulate", tmp_path, "--since", "2025-03-01 12:00").stdout))
    assert output["x"][0] == pytest.approx(3.7, abs=0.05)
    assert output["time"][0] == "2025-03-01 12:00:00+09:00"
    assert result.to_frame()["time"][0].isoformat() == "2025-03-01T08:00:00+09:00"
    assert format_time(result.data, 0) == "2025-03-01 08:00"
    assert "2025-03-01 08:00:00+09:00" in describe_data(result)
    assert "'2025-03-01T08:00:00+09:00'" in result.export("python")
    assert result.simulate(["2025-03-01T03:00Z", "2025-03-01 14:00"]).times.tolist() == [4 / 24, 6 / 24]


def test_result_without_a_recorded_zone_is_in_utc(saved_document, tmp_path):
    document = json.loads(saved_document)
    del document["data"]["zone"]
    document["data"]["origin"] = "2025-02-28T23:00:00"
    result = load_document(document, tmp_path)
    assert result.simulate(["2025-03-01 12:00+09:00", "2025-03-01 05:00"]).times.tolist() == [4 / 24, 6 / 24]


def test_unknown_zone_name_in_a_saved_result_is_an_input_error(saved_document, tmp_path):
    document = json.loads(saved_document)
    document["data"]["zone"]["name"] = "Nowhere/City"
    with pytest.raises(InputError, match="damaged"):
        load_document(document, tmp_path)


@pytest.mark.parametrize("convert", [format_dates, pd.Series])
def test_holdout_doses_and_inputs_use_local_time_across_daylight_saving_change(convert):
    """x counts the hours elapsed, times the input u."""
    model = {
        "equations": {"x": "k*u"},
        "parameters": {"k": {"guess": 24}},
        "inputs": {"u": "u"},
        "initial": {"t": "2025-03-08 19:00", "x": 0},
        "doses": [{"state": "x", "at": "2025-03-09 04:00", "amount": 100}],
    }
    table = build_dated_frame(convert(SPRING), u=1.0)
    result = pipelines.calibrate(table, model, evaluate=True, search="builtin", holdout="after=2025-03-09 06:00")
    assert_allclose(result.measurements["x"].predicted, [*range(1, 9), 109, 110])
    inputs = pd.DataFrame({"time": ["2025-03-09 01:00", "2025-03-09 05:00"], "u": [2.0, 0.0]})
    times = ["2025-03-08 19:00", "2025-03-09 01:00", "2025-03-09 03:00", "2025-03-09 08:00"]
    simulation = result.simulate(times, inputs=inputs, doses=[("x", "2025-03-09 03:00", 50)])
    assert_allclose(simulation.bands["x"].value, [0, 6, 8, 62], atol=1e-6)
    assert format_dates(simulation.to_frame()["time"])[1:3] == format_dates(SPRING[5:7])
