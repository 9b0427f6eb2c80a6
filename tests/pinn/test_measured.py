"""What measured data bring: other noises, faults of sensors, poor minima and models that are only nearly right."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pinn
import ratelaw

TIMES = np.linspace(0, 8, 40)
TRUE_STATES = 100 * np.exp(-0.5 * TIMES)
RATE, CURVE = {"min": 0}, {"varying": True, "min": 0}


def build_decay_model(k=RATE, **sections):
    return {"equations": {"x": "-k*x"}, "parameters": {"k": k}, **sections}


def draw_noise(count=40, seed=1, correlation=0.0):
    noise = np.random.default_rng(seed).normal(size=count)
    for row in range(1, count):
        noise[row] = correlation * noise[row - 1] + np.sqrt(1 - correlation**2) * noise[row]
    return noise


COUNTS = np.random.default_rng(0).negative_binomial(8, 8 / (8 + 20 * TRUE_STATES))
SDS = 0.5 + TIMES / 4


@pytest.mark.parametrize(
    ("noise", "data", "log_density"),
    [
        ("normal", TRUE_STATES + draw_noise(), lambda x, mean, level: stats.norm.logpdf(x, mean, level)),
        ("shared", TRUE_STATES + draw_noise(), lambda x, mean, level: stats.norm.logpdf(x, mean, level)),
        ("student", TRUE_STATES + draw_noise() ** 3, lambda x, mean, level: stats.t.logpdf(x, 4, mean, level)),
        (
            "lognormal",
            TRUE_STATES * np.exp(0.1 * draw_noise()),
            lambda x, mean, level: stats.lognorm.logpdf(x, level, scale=mean),
        ),
        ("poisson", COUNTS, lambda x, mean, _: stats.poisson.logpmf(x, mean)),
        ("negative-binomial", COUNTS, lambda x, mean, a: stats.nbinom.logpmf(x, 1 / a, 1 / (1 + a * mean))),
        ({"sd": 2}, TRUE_STATES + 2 * draw_noise(), lambda x, mean, _: stats.norm.logpdf(x, mean, 2)),
        ({"sd": "error"}, TRUE_STATES + SDS * draw_noise(), lambda x, mean, _: stats.norm.logpdf(x, mean, SDS)),
    ],
)
def test_the_log_likelihood_is_scipys(noise, data, log_density):
    result = ratelaw.fit({"t": TIMES, "x": data, "error": SDS}, build_decay_model(noise={"x": noise}))
    measured = result.measurements["x"]
    level = measured.noise["level"]
    optimum = optimize.minimize_scalar(
        lambda factor: -log_density(data, measured.predicted, factor * level).sum(), bounds=(0.8, 1.1)
    )
    expected, parameter_count = -optimum.fun, 2 + (noise != "poisson" and isinstance(noise, str))
    assert result.log_likelihood == pytest.approx(expected, abs=1e-3)
    assert (result.aic, result.bic) == pytest.approx(
        np.array([2, np.log(40)]) * parameter_count - 2 * expected, abs=3e-3
    )


def test_combined_noise_has_johnsons_density():
    data = TRUE_STATES + np.hypot(2, 0.1 * TRUE_STATES) * draw_noise()
    result = ratelaw.fit({"t": TIMES, "x": data}, build_decay_model(noise={"x": "combined"}))
    mean, (level, floor) = (
        result.measurements["x"].predicted,
        map(result.measurements["x"].noise.get, ("level", "floor")),
    )
    sd = np.sqrt(np.mean((np.arcsinh(data / floor) - np.arcsinh(mean / floor)) ** 2))
    expected = stats.johnsonsu.logpdf(data, -np.arcsinh(mean / floor) / sd, 1 / sd, scale=floor).sum()
    assert result.log_likelihood == pytest.approx(expected, abs=0.05)
    assert 0.7 < level * floor < 4


def test_autocorrelated_noise_widens_the_interval():
    data = TRUE_STATES + draw_noise(correlation=0.85)
    result, independent = (
        ratelaw.fit({"t": TIMES, "x": data}, build_decay_model(noise={"x": kind})) for kind in ("auto", "shared")
    )
    assert result.parameters["k"].std_error > 2 * independent.parameters["k"].std_error


def test_values_below_a_limit_give_the_tobit_fit():
    data = TRUE_STATES + 3 * draw_noise()
    is_censored = data < 10
    result = ratelaw.fit(
        {"t": TIMES, "x": np.where(is_censored, "<10", data.astype(str))}, build_decay_model(noise={"x": "normal"})
    )

    def compute_cost(values):
        mean, level = values[0] * np.exp(-values[1] * TIMES), values[2]
        return -np.where(is_censored, stats.norm.logcdf(10, mean, level), stats.norm.logpdf(data, mean, level)).sum()

    best = optimize.minimize(compute_cost, [100, 0.5, 3], method="Nelder-Mead")
    assert (result.parameters["k"].value, result.log_likelihood) == pytest.approx((best.x[1], -best.fun), rel=1e-3)
    clipped_fit = pinn.fit({"t": TIMES, "x": np.maximum(data, 10)}, build_decay_model(CURVE))
    assert clipped_fit.curves["k"].verdict != "varying" and "detection limit" in " ".join(clipped_fit.notes)


def test_proportional_noise_is_found_over_thirteen_decades():
    t = np.linspace(0, 30, 25)
    fit = pinn.fit({"t": t, "x": 1e6 * np.exp(-t + 0.1 * draw_noise(25))}, build_decay_model())
    line = stats.linregress(t, np.log(fit.measurements["x"].data))
    assert fit.constants["k"].value == pytest.approx(-line.slope, abs=line.stderr)


def build_runs_table(rates, sds):
    return pd.concat(
        pd.DataFrame({"run": f"r{seed}", "t": TIMES, "x": 100 * np.exp(-rate * TIMES) + sd * draw_noise(seed=seed)})
        for seed, (rate, sd) in enumerate(zip(rates, sds, strict=True))
    )


def test_runs_get_separate_noise_scales_if_they_differ():
    parts = pinn.fit(build_runs_table([0.5] * 3, [0.3, 0.3, 3]), build_decay_model()).measurements["x"].noise_parts
    assert [parts[f"level[r{run}]"] for run in range(3)] == pytest.approx([0.3, 0.3, 3], rel=0.3)


def test_runs_that_disagree_give_the_interval_of_their_mean():
    rates = [0.46, 0.49, 0.52, 0.55]
    fit = pinn.fit(build_runs_table(rates, [0.1] * 4), build_decay_model())
    half_width = stats.t.ppf(0.975, 3) * stats.sem(rates)
    assert np.ptp(fit.constants["k"].interval) / 2 == pytest.approx(half_width, rel=0.25)
    assert "runs disagree on k" in " ".join(fit.notes)


@pytest.mark.parametrize(
    ("fault", "data"),
    [
        ("offset", TRUE_STATES + 4),
        ("drift", TRUE_STATES + TIMES),
        ("lag", (TRUE_STATES - 0.15 * 100 * np.exp(-TIMES / 0.3)) / 0.85),
    ],
)
def test_a_sensors_fault_is_named_and_no_rate_is_called_varying(fault, data):
    fit = pinn.fit({"t": TIMES, "x": data + 0.2 * draw_noise()}, build_decay_model(CURVE))
    assert fit.curves["k"].verdict == "undetermined" and f"sensor's {fault}" in " ".join(fit.notes)


def test_sensor_fault_is_named_under_a_stated_sd_formula():
    model = build_decay_model(CURVE, noise={"x": {"kind": "normal", "sd": "sigma"}})
    model["parameters"]["sigma"] = RATE
    fit = pinn.fit({"t": TIMES, "x": TRUE_STATES + 4 + 0.2 * draw_noise()}, model)
    assert fit.curves["k"].verdict == "undetermined" and "sensor's offset" in " ".join(fit.notes)


def test_constant_model_is_fitted_separately():
    t = np.linspace(0, 30, 25)
    model = {"equations": {"x": "k*x*(1 - x/K)"}, "parameters": {"k": {"varying": True}, "K": {}}}
    fit = pinn.fit({"t": t, "x": 100 / (1 + 19 * np.exp(-0.3 * t)) + 0.7 * draw_noise(25, seed=0)}, model)
    assert fit.curves["k"].verdict == "constant" and fit.constants["K"].value == pytest.approx(100, rel=0.02)
    assert 0 < fit.curves["k"].ruled_out < 0.1


def test_a_forecast_allows_for_a_drift_that_went_unseen():
    def compute_truth(t):
        return np.exp(0.3 * t + 0.0005 * t**2)

    model = {"equations": {"x": "k*x"}, "parameters": {"k": CURVE}}
    result = ratelaw.fit({"t": TIMES, "x": compute_truth(TIMES) * np.exp(0.05 * draw_noise())}, model, search="builtin")
    band = result.simulate([8, 24]).bands["x"]
    assert result.parameters["k"].verdict == "constant" and band.low[-1] < compute_truth(24) < band.high[-1]


def test_a_formula_stays_within_its_bounds_in_a_forecast():
    model = build_decay_model(CURVE | {"form": "a + b*t"})
    result = ratelaw.fit({"t": TIMES, "x": 100 * np.exp(-0.5 * TIMES + 0.025 * TIMES**2)}, model, search="builtin")
    forecast = result.simulate([8, 10, 20])
    assert forecast.bands["k"].value == pytest.approx([0.1, 0, 0], abs=1e-5)
    assert forecast.bands["x"].value[1:] == pytest.approx(100 * np.exp(-2.5), rel=1e-4)


def test_a_spring_with_three_samples_a_cycle_is_found():
    t = np.arange(90) * 0.3377
    model = {"equations": {"x''": "-k*x - c*x'"}, "parameters": {"k": RATE, "c": RATE}}
    fit = pinn.fit({"t": t, "x": np.exp(-0.025 * t) * np.cos(6.285 * t) + 0.03 * draw_noise(90)}, model)
    assert fit.constants["k"].value == pytest.approx(6.285**2, rel=1e-3)
    assert fit.minima[0].log_likelihood > fit.minima[-1].log_likelihood + 100


def test_starts_are_counted_and_a_second_solution_is_named():
    model = {"equations": {"x": "-(k - 2)^2*x"}, "parameters": {"k": {"min": 0.5, "max": 4}}}
    fit = pinn.fit({"t": TIMES, "x": TRUE_STATES + draw_noise()}, model, starts=12)
    assert sum(item.starts for item in fit.minima) == 12
    assert sorted(item.constants["k"] for item in fit.minima[:2]) == pytest.approx(
        2 + 0.5**0.5 * np.array([-1, 1]), rel=0.01
    )
    assert "second solution" in " ".join(fit.notes)


def test_a_nearly_right_model_is_an_answer():
    result = ratelaw.fit({"t": TIMES, "x": 100 / (1 + TIMES / 3) ** 3 + 0.1 * draw_noise()}, build_decay_model())
    assert (result.status, result.adequacy) == ("converged", "approximate")
    assert np.isfinite(result.simulate([8, 9]).bands["x"].value).all()


def test_a_flat_series_is_fitted_by_a_rate_of_zero():
    fit = pinn.fit({"t": TIMES, "x": 10 + draw_noise()}, build_decay_model({}))
    assert fit.adequacy == "within-noise" and fit.constants["k"].interval[0] < 0 < fit.constants["k"].interval[1]


def test_diverged_constants_make_the_fit_unusable():
    model = {"equations": {"x": "-V*x/(K + x)"}, "parameters": {"V": RATE, "K": RATE}}
    fit = pinn.fit({"t": TIMES, "x": 100 * np.exp(-0.5 * TIMES + 0.003 * TIMES**2) + 0.01 * draw_noise()}, model)
    assert not fit.is_usable and "ran off" in fit.message


def test_a_profile_gives_the_exact_interval_of_a_transformed_slope():
    values = 1 + 0.1 * TIMES + 0.5 * draw_noise()
    model = {"equations": {"x": "1/tau"}, "parameters": {"tau": RATE}, "noise": {"x": "shared"}}
    line, tau = stats.linregress(TIMES, values), pinn.fit({"t": TIMES, "x": values}, model).constants["tau"]
    assert tau.interval == pytest.approx(1 / (line.slope + stats.t.ppf([0.975, 0.025], 38) * line.stderr), rel=0.03)
    result = ratelaw.fit({"t": TIMES, "x": TRUE_STATES + draw_noise()}, build_decay_model(), profile=True)
    values, delta_deviances = np.array(result.parameters["k"].profile).T
    scores = (values - result.parameters["k"].value) / result.parameters["k"].std_error
    assert delta_deviances == pytest.approx(scores**2, rel=0.1, abs=0.01)


def test_a_normal_prior_gives_the_conjugate_posterior():
    values = 0.3 * TIMES + draw_noise()
    model = {"equations": {"x": "v"}, "parameters": {"v": {"prior": {"normal": [0.2, 0.02]}}}}
    estimated = pinn.fit({"t": TIMES, "x": values}, model | {"initial": {"x": 0}, "noise": {"x": {"sd": 1}}}).constants[
        "v"
    ]
    precision = TIMES @ TIMES + 0.02**-2
    assert (estimated.value, estimated.std_error) == pytest.approx(
        ((TIMES @ values + 500) / precision, precision**-0.5), rel=1e-3
    )


@pytest.mark.parametrize("prior", [3, {"normal": [1]}, {"lognormal": [-1, 1]}, {"gamma": [1, 1]}, {"normal": [-1, 1]}])
def test_a_bad_prior_is_named(prior):
    with pytest.raises(ratelaw.InputError, match=r"\[parameters\] k: .*prior"):
        pinn.fit({"t": TIMES, "x": TRUE_STATES}, build_decay_model(RATE | {"prior": prior}))


def test_a_varying_parameter_can_be_observed():
    rate = 0.5 + 0.2 * np.sin(TIMES)
    data = {
        "t": TIMES,
        "x": 100 * np.exp(-0.5 * TIMES + 0.2 * np.cos(TIMES)) + draw_noise(),
        "probe": rate + 0.01 * draw_noise(seed=2),
    }
    assert pinn.fit(data, build_decay_model(CURVE, observe={"k": "probe"})).curves["k"].band.value == pytest.approx(
        rate, abs=0.02
    )


def test_dry_friction_is_fitted_through_to_rest():
    t = np.linspace(0, 3, 61)
    moving = np.minimum(t, 2)
    model = {"equations": {"x''": "-f*sign(x')"}, "parameters": {"f": RATE}}
    fit = pinn.fit({"t": t, "x": 4 * moving - moving**2 + 0.005 * draw_noise(61)}, model)
    assert fit.is_usable and fit.constants["f"].value == pytest.approx(2, rel=0.02)


def test_compare_prefers_the_true_model_and_refuses_other_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"t": TIMES, "x": TRUE_STATES + 10 + draw_noise()}
    for name, slope in {"small": "-k*x", "true": "b - k*x", "large": "b - k*x + c*t"}.items():
        ratelaw.fit(
            data, {"equations": {"x": slope}, "parameters": {item: {} for item in "kbc" if item in slope}}, out=name
        )
    estimated = ratelaw.compare("small", "true", "large")
    frame = estimated.to_frame()
    likelihood_ratios = np.exp((frame.aic.min() - frame.aic) / 2)
    assert estimated.preferred == "true" and frame.weight.tolist() == pytest.approx(
        (likelihood_ratios / likelihood_ratios.sum()).tolist()
    )
    with pytest.raises(ratelaw.InputError, match="different data"):
        ratelaw.compare("true", ratelaw.fit({"t": TIMES, "x": TRUE_STATES + draw_noise()}, build_decay_model()))


def test_a_rounded_steady_state_is_no_detection_limit():
    fit = pinn.fit(
        {"t": 3 * TIMES, "x": np.round(20 + 60 * np.exp(-1.5 * TIMES))},
        {"equations": {"x": "k*(room - x)"}, "parameters": {"k": RATE, "room": {}}},
    )
    assert fit.constants["room"].interval == pytest.approx((20, 20), abs=0.3)


def test_many_values_below_a_limit_neither_fail_a_fit_nor_its_held_out_rows():
    data = TRUE_STATES * np.exp(0.05 * draw_noise())
    result = ratelaw.fit(
        {"t": TIMES, "x": np.where(data < 40, "<40", data.astype(str))}, build_decay_model(), holdout=0.2
    )
    assert (result.adequacy, result.holdout.measurements["x"].errors.rmse) == ("within-noise", 0)


def test_a_weak_signal_in_many_rows_is_an_answer():
    t = np.linspace(0, 8, 2000)
    assert pinn.fit({"t": t, "x": np.exp(-0.5 * t) + draw_noise(2000)}, build_decay_model()).adequacy == "within-noise"


def test_understated_standard_deviations_widen_the_interval_and_make_nothing_vary():
    data = {"t": TIMES, "x": TRUE_STATES + draw_noise()}
    fit, free = pinn.fit(data, build_decay_model(CURVE, noise={"x": {"sd": 0.2}})), pinn.fit(data, build_decay_model())
    assert (fit.adequacy, fit.curves["k"].verdict) == ("approximate", "constant")
    assert fit.constants["k"].std_error == pytest.approx(free.constants["k"].std_error, rel=0.1)


@pytest.mark.cluster
def test_a_scheduler_with_no_workers_leaves_the_starts_to_this_process():
    from distributed import LocalCluster

    with LocalCluster(n_workers=0, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as empty:
        fit = pinn.fit(
            {"t": TIMES, "x": TRUE_STATES + draw_noise()},
            build_decay_model(),
            starts=6,
            scheduler=empty.scheduler_address,
            budget=60,
        )
    assert fit.minima[0].starts == 6
