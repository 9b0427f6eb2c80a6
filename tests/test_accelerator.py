"""The options that take a `device`, on a GPU. Skipped without one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import discover
import pinn
from discover.network import LearnedSystem, Recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
TIMES = np.linspace(0, 2, 41)
DECAY = pd.DataFrame({"t": TIMES, "x": 3 * np.exp(-1.5 * TIMES)})


@pytest.mark.parametrize(
    "options",
    [{}, {"weighting": "tangent-kernel"}, {"weighting": "self-adaptive"}, {"residual": "variational", "windows": 2}],
)
@pytest.mark.parametrize("entry", [{}, {"varying": True}])
def test_recipe_on_cuda_matches_cpu(options, entry):
    model = {"equations": {"x": "-k*x"}, "parameters": {"k": entry}}
    recipe = pinn.Recipe(depth=2, width=16, epochs=50, lbfgs_steps=5, **options)
    fits = [pinn.fit(DECAY, model, recipe=replace(recipe, device=device)) for device in ("cpu", "cuda")]
    rates = [fit.curves["k"].network.at([1.0]).item() if entry else fit.constants["k"].value for fit in fits]
    assert rates[1] == pytest.approx(rates[0], rel=1e-4)
    assert rates[1] == pytest.approx(1.5, rel=0.02)


def test_learn_on_cuda_matches_exponential_decay():
    network = discover.learn(DECAY, recipe=Recipe(width=32, epochs=200), device="cuda")
    for system in (network, LearnedSystem.from_dict(network.to_dict())):
        assert system.simulate([3.0], TIMES)[:, 0] == pytest.approx(DECAY.x, abs=0.03)
