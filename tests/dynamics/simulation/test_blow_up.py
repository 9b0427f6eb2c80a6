import numpy as np
import pytest

from dynamics.simulation import SimulationError, integrate


def test_integrate_matches_closed_form_and_raises_at_blow_up():
    times = np.linspace(0, 0.9, 10)
    assert integrate(lambda _, x: x**2, [1.0], times)[:, 0] == pytest.approx(1 / (1 - times), rel=1e-6)
    with pytest.raises(SimulationError, match="t = 1|t = 0.99"):
        integrate(lambda _, x: x**2, [1.0], [0, 2])
