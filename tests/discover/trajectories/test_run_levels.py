"""Discovery weights each run by its own noise level, and only where the levels differ."""

import numpy as np
import pandas as pd
import pytest
import sympy as sp

import discover
from discover.trajectories.mesh import Mesh
from discover.trajectories.run_levels import smooth_with_run_levels


def simulate_decay(initial_states, noise_sds, seed=0, is_proportional=False):
    rng, times = np.random.default_rng(seed), np.linspace(0, 2, 30)
    runs = []
    for run, (initial_state, noise_sd) in enumerate(zip(initial_states, noise_sds, strict=True)):
        x = initial_state * np.exp(-0.5 * times)
        noise = rng.normal(0, noise_sd, len(times)) * (x if is_proportional else 1)
        runs.append(pd.DataFrame({"run": run, "t": times, "x": x + noise}))
    return pd.concat(runs, ignore_index=True)


def estimate_run_scales(data):
    mesh = Mesh.from_table(data["t"].to_numpy(), data["run"].to_numpy(), data.drop(columns=["run", "t"]).to_numpy())
    with np.errstate(all="ignore"):
        return smooth_with_run_levels(mesh)[0].mesh.run_scales


def test_noisy_run_adds_no_spurious_term():
    data = simulate_decay([1, -1, 0.5, -0.5, 2, -2, 4, -4, -6, 6], [0.01] * 9 + [0.2])
    discovery = discover.equations(data, search="builtin")
    assert float(discovery.equations["x"] / sp.Symbol("x")) == pytest.approx(-0.5, rel=0.003)
    assert discovery.laws["x"].mark == "supported"
    assert any("differs between runs" in note and "in run 9" in note for note in discovery.notes)


def test_noisy_run_with_hidden_velocity():
    rng, times = np.random.default_rng(0), np.linspace(0, 8, 80)
    runs = [
        pd.DataFrame({"run": run, "t": times, "x": amplitude * np.cos(2 * times) + rng.normal(0, noise_sd, len(times))})
        for run, (amplitude, noise_sd) in enumerate([(1, 0.005), (2, 0.2)])
    ]
    discovery = discover.equations(pd.concat(runs), search="builtin")
    assert float(discovery.equations["x'"] / sp.Symbol("x")) == pytest.approx(-4, rel=0.002)
    assert any("differs between runs" in note for note in discovery.notes)


@pytest.mark.parametrize("is_proportional", [False, True])
def test_scales_match_noise_ratio_in_affected_state_only(is_proportional):
    data = simulate_decay([1, 3, 2], [0.01, 0.01, 0.15], is_proportional=is_proportional)
    data["y"] = simulate_decay([1, 3, 2], [0.01] * 3, seed=1)["x"]
    scales = estimate_run_scales(data)
    assert scales[2, 0] / scales[:2, 0] == pytest.approx([15, 15], rel=0.4)
    assert (scales[:, 1] == 1).all()


@pytest.mark.parametrize(("noise_sd", "is_proportional"), [(0.0, False), (0.01, False), (0.05, True)])
def test_equal_noise_gives_no_scales(noise_sd, is_proportional):
    for seed in range(5):
        assert estimate_run_scales(simulate_decay([0.1, 1, 30], [noise_sd] * 3, seed, is_proportional)) is None


def test_outlier_or_constant_run_gives_no_scales():
    data = simulate_decay([1, 2, 0], [0.01, 0.01, 0])
    assert estimate_run_scales(data) is None
    data.loc[12, "x"] += 1
    assert estimate_run_scales(data) is None
