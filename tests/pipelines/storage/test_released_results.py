"""Results that 0.3.0 saved load completely, and forecast as 0.3.0 did. The fixtures are never regenerated."""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest

import ratelaw

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "format-1" / "0.3.0"
FORECASTS = json.loads((FIXTURE_DIRECTORY / "forecasts.json").read_text())


def load_fixture(name, directory):
    directory.mkdir(exist_ok=True)
    (directory / "result.json").write_bytes(lzma.decompress((FIXTURE_DIRECTORY / f"{name}.json.xz").read_bytes()))
    return ratelaw.load(directory)


def iter_numbers(value, path=()):
    """Yield each number in a JSON value, with its path."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_numbers(item, (*path, key))
    elif isinstance(value, int | float):
        yield path, value


@pytest.mark.parametrize("name", FORECASTS)
def test_forecast_matches_released_version(name, tmp_path):
    result = load_fixture(name, tmp_path)
    for expected in FORECASTS[name]:
        simulation = result.simulate(**expected["options"])
        for quantity, rows in expected["bands"].items():
            band, rows = simulation.bands[quantity], np.array(rows)
            actual = np.array([band.value, band.low, band.high])[:, :: expected["stride"]]
            if quantity in result.system.drifts:
                # In 0.3.0 this band jumped at the end of the data. It now widens before that.
                is_inside = simulation.times[:: expected["stride"]] <= result.select_run()[1].end
                actual[1:, is_inside] = np.clip(actual[1:, is_inside], rows[1, is_inside], rows[2, is_inside])
            np.testing.assert_allclose(actual, rows, rtol=1e-4, atol=1e-5 * np.abs(rows).max(), err_msg=quantity)


@pytest.mark.parametrize("name", ["population", "dated", "space"])
def test_load_and_save_preserve_every_number(name, tmp_path):
    ratelaw.save(load_fixture(name, tmp_path / "old"), tmp_path / "new")
    old, new = (dict(iter_numbers(json.loads((tmp_path / key / "result.json").read_bytes()))) for key in ("old", "new"))
    assert {path: new.get(path) for path in old} == old


def test_compare_rejects_released_result_when_noise_is_autocorrelated(tmp_path):
    released = load_fixture("bounded-curve", tmp_path)
    table = {"t": released.data.times, "x": released.measurements["x"].data}
    constant = ratelaw.fit(table, {"equations": {"x": "-k*x"}, "parameters": {"k": {}}})
    with pytest.raises(ratelaw.InputError, match="saved by ratelaw 0.3.0 or earlier.*Fit it again"):
        ratelaw.compare(released, constant)
