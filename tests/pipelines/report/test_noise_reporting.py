"""The report describes noise and scales residuals by the properties of the distribution, whatever its name."""

from types import SimpleNamespace

import numpy as np
import pytest

from dynamics.observation.distributions import DISTRIBUTIONS, LogNormal, NegativeBinomial, Student
from pipelines.report.figures import _compute_scaled_residuals
from pipelines.text.findings import describe_noise

DATA, PREDICTED = np.array([2.0, 30.0]), np.array([0.5, 20.0])


def compute_residuals(kind, scale, data=DATA):
    measurement = SimpleNamespace(data=data, predicted=PREDICTED, noise={"kind": kind, "level": scale})
    return _compute_scaled_residuals(measurement)[0]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("normal", [1.5, 10.0]),
        ("student", [1.5, 10.0]),
        ("lognormal", np.log([4.0, 1.5])),
        ("log-laplace", np.log([4.0, 1.5])),
        ("poisson", [1.5, 10 / np.sqrt(20)]),
        ("negative-binomial", [1.5 / np.sqrt(1.1), 10 / np.sqrt(60)]),
    ],
)
def test_residuals_are_scaled_to_constant_variance(kind, expected):
    assert compute_residuals(kind, 0.1) == pytest.approx(expected)


def test_logarithmic_noise_with_zero_value_has_additive_residuals():
    assert compute_residuals("lognormal", 0.1, np.array([0.0, 30.0])) == pytest.approx([-0.5, 10.0])


@pytest.mark.parametrize("distribution", [LogNormal(), NegativeBinomial(), Student()], ids=lambda value: value.name)
def test_distribution_registered_under_new_name_is_reported_identically(monkeypatch, distribution):
    monkeypatch.setitem(DISTRIBUTIONS, "custom", distribution)
    assert compute_residuals("custom", 0.1) == pytest.approx(compute_residuals(distribution.name, 0.1))
    expected = describe_noise({"kind": distribution.name, "level": 0.1}).replace(distribution.name, "custom")
    assert describe_noise({"kind": "custom", "level": 0.1}) == expected
