"""Outliers in tables that are too long to be searched row by row."""

import numpy as np
import pytest
import sympy as sp

import discover

NOISE_SD = 0.01


def get_outlier_notes(discovery):
    return [note for note in discovery.notes if "outlier" in note]


@pytest.mark.parametrize(("measured_every", "outlier_row"), [(1, 1201), pytest.param(5, 1205, marks=pytest.mark.slow)])
def test_outlier_in_averaged_rows_is_removed(measured_every, outlier_row):
    rng, times = np.random.default_rng(0), np.arange(2500) / 250
    x = 3 * np.exp(-0.4 * times)
    data = {"t": times, "x": x + rng.normal(0, NOISE_SD, len(times))}
    if measured_every > 1:
        data["y"] = 3 - x + rng.normal(0, NOISE_SD, len(times))
        data["y"][np.arange(len(times)) % measured_every > 0] = np.nan
    name = list(data)[-1]
    data[name][outlier_row] += 3
    discovery = discover.equations(data, search="builtin")
    assert get_outlier_notes(discovery) == [
        f"1 outlier(s) were left out, such as {name} at time {times[outlier_row]:g} of run 1."
    ]
    assert discovery.noise[name].additive == pytest.approx(NOISE_SD, rel=0.1)
    assert discovery.noise[name].proportional < 0.003
    assert float(discovery.equations["x"] / sp.Symbol("x")) == pytest.approx(-0.4, rel=0.002)


@pytest.mark.slow
def test_outliers_outside_searched_subsample_are_removed():
    rng, times = np.random.default_rng(0), 0.3 * np.arange(6000)
    x, y = np.array([np.cos(times), np.sin(times)]) + rng.normal(0, NOISE_SD, (2, len(times)))
    x[[700, 2100, 3333, 4100, 5200]] += 30
    discovery = discover.equations({"t": times, "x": x, "y": y}, search="builtin")
    (note,) = get_outlier_notes(discovery)
    assert note.startswith("5 outlier(s)")
    assert discovery.noise["x"].additive == pytest.approx(NOISE_SD, rel=0.1)
