"""Pulses at known times that are not differentiable, or that overflow where they are inactive. Each has area 0.5."""

import numpy as np
import pytest

import ratelaw

TIMES = np.arange(0, 101, 4.0)


@pytest.mark.parametrize(
    "pulse", ["10*max(0, 1 - abs(t - 37.3)/0.05)", "20*step(t - 37.3)*exp(-40*(t - 37.3))"], ids=["triangle", "decay"]
)
def test_fit_and_python_export_recover_non_smooth_pulse(pulse):
    expected = 5 * np.exp(-0.03 * TIMES) + 1.5 * (TIMES > 37.3) * np.exp(-0.03 * (TIMES - 37.3))
    table = {"t": TIMES, "x": expected + np.random.default_rng(0).normal(0, 0.005, len(TIMES))}
    model = {"equations": {"x": f"a*{pulse} - k*x"}, "parameters": {"a": {"min": 0}, "k": {"min": 0}}}
    result, namespace = ratelaw.fit(table, model | {"initial": {"x": 5}}), {}
    assert result.parameters["a"].value == pytest.approx(3, rel=0.01)
    exec(result.export("python"), namespace)
    assert np.ravel(namespace["simulate"](TIMES)) == pytest.approx(expected, abs=0.02)
