"""Several runs, inputs, doses, and kinds of noise."""

import numpy as np
import pandas as pd
import pytest

import pinn
from pipelines.text.findings import describe_noise
from tests.simulated import simulate_table

DECAY = {"equations": {"x": "-k*x"}, "parameters": {"k": {}}}
TIMES = np.arange(41.0)


def get_constant_values(fit):
    return {name: item.value for name, item in fit.constants.items()}


def test_runs_share_some_constants_and_take_their_start_from_a_column():
    runs = [
        pd.DataFrame({"run": name, "t": t, "dose": dose, "x": 1 + (dose - 1) * np.exp(-k * t)})
        for name, dose, k, t in (("a", 3, 0.2, TIMES), ("b", 7, 0.5, TIMES[:9]))
    ]
    model = {
        "equations": {"x": "k*(base - x)"},
        "parameters": {"k": {"per_run": True}, "base": {}},
        "inputs": {"dose": {"column": "dose"}},
        "initial": {"x": "dose"},
    }
    assert get_constant_values(pinn.fit(pd.concat(runs), model)) == pytest.approx(
        {"k[a]": 0.2, "k[b]": 0.5, "base": 1}, rel=1e-6
    )


def test_doses_add_to_a_state_just_after_their_time():
    x = sum(amount * np.exp(-0.3 * (TIMES - at)) * (at < TIMES) for at, amount in ((-1e-12, 1), (10, 2), (24.5, 2)))
    model = DECAY | {"parameters": {"k": {}, "D": {}}, "doses": [{"state": "x", "at": [10, 24.5], "amount": "D"}]}
    fit = pinn.fit(pd.DataFrame({"t": TIMES, "x": x}), model)
    assert get_constant_values(fit) == pytest.approx({"k": 0.3, "D": 2}, rel=1e-6)
    assert fit.measurements["x"].errors.relative_l2 < 1e-6


@pytest.mark.parametrize("between", ["hold", "linear"])
def test_an_input_is_held_or_interpolated(between):
    pump = np.random.default_rng(0).uniform(0, 1, len(TIMES))
    decay_factor, x = np.exp(-0.3), [1.0]
    for current, following in zip(pump, pump[1:], strict=False):
        ramp = (following - current) * (1 - (1 - decay_factor) / 0.3) / 0.3 * (between == "linear")
        x.append(x[-1] * decay_factor + current * (1 - decay_factor) / 0.3 + ramp)
    model = DECAY | {"equations": {"x": "u - k*x"}, "inputs": {"u": {"column": "pump", "between": between}}}
    fit = pinn.fit(pd.DataFrame({"t": TIMES, "x": x, "pump": pump}), model)
    assert fit.status == "converged" and get_constant_values(fit)["k"] == pytest.approx(0.3, rel=1e-6)


def test_student_noise_resists_outliers():
    x = np.exp(-0.1 * TIMES) + 0.005 * np.random.default_rng(0).normal(size=len(TIMES))
    x[[12, 20, 31]] += 0.5
    fit = pinn.fit(pd.DataFrame({"t": TIMES, "x": x}), DECAY | {"noise": {"x": "student"}})
    assert fit.status == "converged" and get_constant_values(fit)["k"] == pytest.approx(0.1, rel=0.01)


def test_student_noise_gives_the_standard_error_of_its_fisher_information():
    t = np.arange(4000.0)
    x = 0.01 * t + 2 * np.random.default_rng(0).standard_t(4, len(t))
    model = {"equations": {"x": "v"}, "parameters": {"v": {}}, "noise": {"x": "student"}}
    fit = pinn.fit(pd.DataFrame({"t": t, "x": x}), model)
    assert fit.measurements["x"].noise_level == pytest.approx(2, rel=0.04)
    assert fit.constants["v"].std_error == pytest.approx(2 * (7 / 5) ** 0.5 / np.linalg.norm(t - t.mean()), rel=0.04)
    assert describe_noise({"kind": "student", "level": 2.0}) == "student, scale 2, sd 2.8"


def test_the_band_at_a_dose_is_that_of_the_sample_before_it():
    x = 1 + 2.0 * (TIMES > 30) + 0.1 * np.random.default_rng(0).normal(size=len(TIMES))
    model = {"equations": {"x": "0"}, "parameters": {"D": {}}, "doses": [{"state": "x", "at": [30], "amount": "D"}]}
    band = pinn.fit(pd.DataFrame({"t": TIMES, "x": x}), model).states["x"]
    width = band.high - band.low
    assert width[30] == pytest.approx(width[0], rel=1e-3) and width[31] > 1.5 * width[30]


def test_a_given_standard_deviation_sets_the_standard_error():
    model = {"equations": {"x": "v"}, "parameters": {"v": {}}, "noise": {"x": {"sd": 2.0}}}
    fit = pinn.fit(pd.DataFrame({"t": TIMES, "x": 0.37 * TIMES}), model)
    assert fit.constants["v"].std_error == pytest.approx(2 / np.linalg.norm(TIMES - TIMES.mean()), rel=1e-3)


def test_a_running_total_gives_the_poisson_rate_and_its_revision_is_pointed_out():
    counts = np.random.default_rng(0).poisson(20, len(TIMES))
    counts[17] = -5
    model = {
        "equations": {"C": "rate"},
        "parameters": {"rate": {}},
        "initial": {"C": 0},
        "observe": {"increase(C)": "increase(total)"},
        "noise": {"all": "poisson"},
    }
    fit = pinn.fit(pd.DataFrame({"t": TIMES, "total": counts.cumsum()}), model)
    kept = np.delete(counts, [0, 17])
    assert get_constant_values(fit)["rate"] == pytest.approx(kept.mean(), rel=1e-4)
    assert fit.constants["rate"].std_error == pytest.approx((kept.mean() / len(kept)) ** 0.5, rel=0.03)
    daily = fit.states["increase"]
    assert (daily.high - daily.value)[1:] == pytest.approx(1.96 * fit.constants["rate"].std_error, rel=1e-3)
    assert any("below zero at t = 17" in note for note in fit.notes)


@pytest.mark.parametrize("observed", ["increase(-S)", "beta*S*I/1e6"])
def test_weekly_seasonality_stays_out_of_the_curve(observed):
    def compute_beta(t):
        return 0.12 + 0.2 / (1 + np.exp(0.25 * (t - 35)))

    def compute_derivatives(t, s, i):
        return -compute_beta(t) * s * i / 1e6, compute_beta(t) * s * i / 1e6 - i / 7

    days = np.arange(92.0)
    mean = -np.diff(simulate_table(compute_derivatives, {"S": 1e6, "I": 100.0}, days).S) * np.resize(
        [0.7, 0.9, 1.05, 1.15, 1.2, 1.1, 0.9], 91
    )
    model = {
        "equations": {"S": "-beta*S*I/1e6", "I": "beta*S*I/1e6 - I/7"},
        "parameters": {"beta": {"varying": True, "min": 0}},
        "initial": {"t": 0, "S": 1e6, "I": 100},
        "observe": {observed: "cases"},
        "noise": {"all": "negative-binomial"},
    }
    cases = np.random.default_rng(3).negative_binomial(50, 50 / (50 + mean))
    fit = pinn.fit(pd.DataFrame({"t": days[1:], "cases": cases}), model)
    assert any("weekly factor" in note for note in fit.notes)
    assert np.median(np.abs(fit.curves["beta"].band.value / compute_beta(days[1:]) - 1)) < 0.06
    assert fit.measurements[observed].noise_level == pytest.approx(1 / 50, rel=0.5)


def test_an_arrhenius_law_needs_no_guess():
    runs = [
        pd.DataFrame(
            {"run": temperature, "t": TIMES, "T": temperature, "x": np.exp(-2e9 * np.exp(-7500 / temperature) * TIMES)}
        )
        for temperature in (300, 315, 330)
    ]
    model = {"equations": {"x": "-k*exp(-E/T)*x"}, "parameters": {"k": {}, "E": {}}, "inputs": {"T": {}}}
    assert get_constant_values(pinn.fit(pd.concat(runs), model)) == pytest.approx({"k": 2e9, "E": 7500}, rel=1e-5)


@pytest.mark.slow
def test_time_of_a_step_is_fitted():
    x = 3 - 3 * np.exp(-0.3 * np.maximum(TIMES - 7.4, 0))
    model = {"equations": {"x": "k*(3*step(t - lag) - x)"}, "parameters": {"k": {}, "lag": {}}}
    assert get_constant_values(pinn.fit(pd.DataFrame({"t": TIMES, "x": x}), model)) == pytest.approx(
        {"k": 0.3, "lag": 7.4}, rel=1e-4
    )


def test_a_known_pulse_between_two_rows_is_not_missed():
    x = np.exp(-0.3 * TIMES) + (TIMES > 9) * 40 / 0.3 * (np.exp(0.3 * (9.15 - TIMES)) - np.exp(0.3 * (9.1 - TIMES)))
    model = {"equations": {"x": "D*step(t - 9.1)*step(9.15 - t) - k*x"}, "parameters": {"k": {}, "D": {}}}
    assert get_constant_values(pinn.fit(pd.DataFrame({"t": TIMES, "x": x}), model)) == pytest.approx(
        {"k": 0.3, "D": 40}, rel=1e-5
    )


def test_an_input_logged_twice_at_its_step_is_one_run_and_the_later_row_holds():
    t = np.r_[TIMES[:11], TIMES[10:]]
    data = pd.DataFrame({"t": t, "u": np.arange(42) > 10, "x": 1 - np.exp(-0.3 * np.maximum(t - 10, 0))}).astype(float)
    fit = pinn.fit(data, DECAY | {"equations": {"x": "k*(u - x)"}, "inputs": {"u": {}}})
    assert len(fit.runs) == 1 and get_constant_values(fit)["k"] == pytest.approx(0.3, rel=1e-6)


def test_count_after_missing_row_covers_both_intervals():
    model = {
        "equations": {"C": "rate"},
        "parameters": {"rate": {}},
        "initial": {"C": 0},
        "observe": {"increase(C)": "n"},
    }
    fit = pinn.fit(pd.DataFrame({"t": np.delete(TIMES, 20), "n": np.r_[0, 50 * np.diff(np.delete(TIMES, 20))]}), model)
    assert get_constant_values(fit)["rate"] == pytest.approx(50) and "follows a gap at t = 21" in fit.notes[0]


def test_a_form_in_the_states_serves_several_runs():
    starts = enumerate([{"x": 5.0}, {"x": 1.0}])
    runs = [simulate_table(lambda t, x: [-x / (2 + x)], start, TIMES / 4).assign(run=run) for run, start in starts]
    fit = pinn.fit(pd.concat(runs), DECAY | {"parameters": {"k": {"form": "V/(K + x)"}}})
    assert get_constant_values(fit) == pytest.approx({"V": 1, "K": 2}, rel=1e-6)


def test_a_model_with_nothing_unknown_but_its_start():
    fit = pinn.fit(pd.DataFrame({"t": TIMES, "x": 2 * np.exp(-0.3 * TIMES)}), DECAY | {"parameters": {"k": 0.3}})
    assert fit.runs[0].start["x"].value == pytest.approx(2)


def test_a_titre_over_seven_decades_with_hidden_states():
    def compute_derivatives(t, cells, infected, virus):
        return -2.7e-5 * cells * virus, 2.7e-5 * cells * virus - 4 * infected, 0.012 * infected - 3 * virus

    data = simulate_table(compute_derivatives, {"T": 4e8, "I": 0.0, "V": 0.1}, np.r_[0, np.arange(1, 9, 0.5)])[
        ["t", "V"]
    ][1:]
    model = {
        "equations": {"T": "-b*T*V", "I": "b*T*V - d*I", "V": "p*I - 3*V"},
        "parameters": {name: {"min": 0} for name in "bdp"},
        "initial": {"t": 0, "T": 4e8, "I": 0, "V": 0.1},
        "noise": {"V": "lognormal"},
    }
    fit = pinn.fit(data.assign(V=data.V * np.random.default_rng(0).lognormal(0, 0.1, 16)), model)
    assert get_constant_values(fit) == pytest.approx({"b": 2.7e-5, "d": 4, "p": 0.012}, rel=0.2)


@pytest.mark.parametrize("elimination", ["ke", "ke/V"])
@pytest.mark.parametrize("fast_rate", [0.9, 1.5, 4.0])
@pytest.mark.parametrize(("bounds", "is_reported"), [({}, True), ({"ka": {"min": 0.6}}, False)])
def test_exchangeable_rates_are_reported(elimination, fast_rate, bounds, is_reported):
    t = np.linspace(0, 12, 25)
    concentration = 4 * (np.exp(-0.2 * t) - np.exp(-fast_rate * t)) + np.random.default_rng(0).normal(0, 0.02, 25)
    model = {
        "equations": {"G": "-ka*G", "A": f"ka*G - {elimination}*A"},
        "parameters": {"ka": {}, "ke": {}, "V": {}} | bounds,
        "initial": {"G": 100, "A": 0},
        "observe": {"A/V": "level"},
    }
    fit = pinn.fit({"t": t, "level": concentration}, model)
    assert any("A second solution fits as well: ka = " in note for note in fit.notes) == is_reported
    equivalent_rates = [
        item.constants["ka"] for item in fit.minima if item.log_likelihood > fit.score.log_likelihood - 0.1
    ]
    assert sorted(equivalent_rates) == pytest.approx([0.2, fast_rate] if is_reported else [fast_rate], rel=0.05)
