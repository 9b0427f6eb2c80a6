"""A repeated minimum is left-censoring only if it is not a plateau."""

from pathlib import Path

import numpy as np
import pytest

import pinn
from dynamics.observation.series import detect_censored_values

PLATEAU_DIRECTORY = Path(__file__).parents[2] / "faults" / "plateau"
SEED_COUNT = 40
DAYS, DENSE_TIMES = np.arange(30.0), np.linspace(0, 30, 200)
T14, T40, T50 = np.linspace(0, 8, 14), np.linspace(0, 8, 40), np.linspace(0, 12, 50)


def add_noise(rng, values, sigma):
    return values * rng.lognormal(0, sigma, len(values))


def round_to(values, step):
    return np.round(values / step) * step


PLATEAUS = {
    "integers": lambda rng: add_noise(rng, 1 + 40 * np.exp(-0.5 * DAYS), 0.1).round(),
    "large integers": lambda rng: (100 + add_noise(rng, 400 * np.exp(-0.5 * DAYS), 0.2)).round(),
    "Poisson": lambda rng: 1.0 + rng.poisson(40 * np.exp(-0.5 * DAYS)),
    "two decimals": lambda rng: (1 + add_noise(rng, 40 * np.exp(-0.5 * DAYS), 0.1)).round(2),
    "fast decay": lambda rng: (1 + add_noise(rng, 40 * np.exp(-1.5 * DAYS), 0.1)).round(3),
    "dense": lambda rng: (1 + add_noise(rng, 40 * np.exp(-0.5 * DENSE_TIMES), 0.1)).round(2),
    "unrounded": lambda rng: 1 + add_noise(rng, 40 * np.exp(-2.5 * DAYS), 0.1),
    "quarters": lambda rng: round_to(add_noise(rng, 2 + 40 * np.exp(-0.5 * DAYS), 0.02), 0.25),
    "fives": lambda rng: round_to(add_noise(rng, 20 + 400 * np.exp(-0.5 * DAYS), 0.04), 5),
    "noise-free": lambda rng: (1 + 40 * np.exp(-rng.uniform(0.5, 2) * DAYS)).round(2),
    "lag phase": lambda rng: (2 + add_noise(rng, 2e-6 * np.exp(0.6 * DAYS), 0.1)).round(1),
}
LIMITS = {
    "first order": lambda rng: np.maximum(add_noise(rng, np.exp(-0.5 * T40), 0.05), 0.05),
    "second order": lambda rng: np.maximum(add_noise(rng, 2 / (1 + 0.8 * T50), 0.04), 0.3),
    "three decimals": lambda rng: np.maximum(add_noise(rng, 2 / (1 + 0.8 * T50), 0.04), 0.3).round(3),
    "additive noise": lambda rng: np.maximum(rng.normal(100 * np.exp(-0.5 * T40), 3), 10).round(1),
    "sparse integers": lambda rng: np.maximum(add_noise(rng, 1e5 * np.exp(-1.3 * T14), 0.2), 50).round(),
}


def count_censored_series(simulate):
    samples = (simulate(np.random.default_rng(seed)) for seed in range(SEED_COUNT))
    return sum(detect_censored_values(values, np.arange(len(values)) == 0).any() for values in samples)


@pytest.mark.parametrize("name", PLATEAUS)
def test_plateau_is_not_censored(name):
    assert count_censored_series(PLATEAUS[name]) == 0


@pytest.mark.parametrize("name", LIMITS)
def test_detection_limit_is_censored(name):
    assert count_censored_series(LIMITS[name]) >= 0.95 * SEED_COUNT


def test_fit_recovers_integer_plateau():
    fit = pinn.fit(PLATEAU_DIRECTORY / "data.csv", PLATEAU_DIRECTORY / "model.toml")
    assert fit.constants["k"].value == pytest.approx(0.5, rel=0.1)
    assert fit.constants["b"].value == pytest.approx(1, abs=0.2)
    assert not any("detection limit" in note for note in fit.notes)
