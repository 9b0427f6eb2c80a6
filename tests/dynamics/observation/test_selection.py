import numpy as np

from dynamics.observation.diagnostics import detect_lag_one_correlation
from dynamics.observation.selection import select_noise_model


def test_sparse_counts_are_poisson():
    mean = 3 * np.exp(-0.6 * np.linspace(0.5, 10, 200))
    kinds = [select_noise_model(mean, 1.0 * np.random.default_rng(seed).poisson(mean)).kind for seed in range(20)]
    assert kinds.count("poisson") >= 18


def test_one_large_residual_neither_hides_a_pattern_nor_makes_one():
    assert detect_lag_one_correlation(np.r_[2.0, np.linspace(-0.3, 0.3, 40)]) > 0.5
    draws = np.random.default_rng(0).normal(size=(200, 40))
    assert sum(detect_lag_one_correlation(np.r_[20.0, draw]) > 0 for draw in draws) <= 2
