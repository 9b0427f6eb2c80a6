import numpy as np
import pytest
from scipy import stats

from dynamics.observation.noise_model import NoiseModel
from dynamics.observation.selection import select_noise_model
from dynamics.observation.series import estimate_noise_sd, estimate_quantisation_sd


@pytest.mark.parametrize(
    ("noise", "log_density"),
    [
        (NoiseModel("normal", 2.0), lambda data, mean: stats.norm.logpdf(data, mean, 2)),
        (NoiseModel("student", 2.0), lambda data, mean: stats.t.logpdf(data, 4, mean, 2)),
        (NoiseModel("lognormal", 0.3, 1e-9), lambda data, mean: stats.lognorm.logpdf(data, 0.3, scale=mean)),
        (NoiseModel("poisson", 0.0), stats.poisson.logpmf),
        (NoiseModel("negative-binomial", 0.2), lambda data, mean: stats.nbinom.logpmf(data, 5, 5 / (5 + mean))),
    ],
)
def test_squared_residual_equals_deviance(noise, log_density):
    data, mean = np.array([3.0, 10, 40]), np.array([5.0, 9, 55])
    residuals, derivatives = noise.whiten(mean, data)
    assert residuals**2 == pytest.approx(2 * (log_density(data, data) - log_density(data, mean)))
    assert derivatives == pytest.approx((noise.whiten(mean + 1e-6, data)[0] - residuals) / 1e-6, rel=1e-4)


def test_noise_kind_and_scale_are_estimated_from_data():
    signal, draws = np.geomspace(1, 100, 400), np.random.default_rng(0).normal(size=400)
    assert select_noise_model(signal, signal + draws).kind == "normal"
    proportional = select_noise_model(signal, signal * np.exp(0.05 * draws))
    assert (proportional.kind, proportional.scale) == ("lognormal", pytest.approx(0.05, rel=0.1))
    assert estimate_noise_sd(signal + draws) == pytest.approx(1, rel=0.2)
    assert estimate_quantisation_sd(signal.round(2)) == pytest.approx(0.01 / 12**0.5)
    assert estimate_quantisation_sd(signal) == 0
