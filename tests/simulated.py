"""Tables from SciPy's solver, which shares no code with the engines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

REAL_DIRECTORY = Path(__file__).parents[2] / "shared" / "real"
requires_real_data = pytest.mark.skipif(
    not REAL_DIRECTORY.is_dir(), reason="the measured data are not part of the project"
)


def simulate_table(right_hand_side, initial_state, times, noise=0.0, seed=0):
    """Integrate `right_hand_side(t, *states)` from `initial_state`, which maps names to values, and return a table.

    The sd of the added Gaussian noise is `noise` times each state's standard deviation.
    """
    span = (times[0], times[-1])
    values = list(initial_state.values())
    states = solve_ivp(lambda t, y: right_hand_side(t, *y), span, values, "LSODA", times, rtol=1e-11, atol=1e-13).y.T
    states = states + noise * states.std(axis=0) * np.random.default_rng(seed).normal(size=states.shape)
    return pd.DataFrame({"t": times, **dict(zip(initial_state, states.T, strict=True))})


def simulate_chain(k1, k2=lambda t: 0.7, rows=81, **options):
    """Simulate A → B → ∅ on [0, 1]. The rates `k1` and `k2` are functions of time."""

    def evaluate_derivatives(t, a, b):
        return -k1(t) * a, k1(t) * a - k2(t) * b

    return simulate_table(evaluate_derivatives, {"A": 1.0, "B": 0.0}, np.linspace(0, 1, rows), **options)


def build_chain_model(**parameters):
    equations = {"A": "-k1*A", "B": "k1*A - k2*B"}
    return {"equations": equations, "parameters": {"k1": {"varying": True}, "k2": {}} | parameters}
