"""How often `fit` is correct under the faults of laboratory data. Needs ../shared.

python benchmarks/faults.py shared|untuned|compare|nested|band|jump|budget [NAME...]

`shared` is the suite that the defaults were tuned on. `untuned` has the same faults on other models.
"""

import sys
import time
from pathlib import Path

import numpy as np

import pinn
import ratelaw

sys.path.insert(0, str(Path(__file__).parents[2] / "shared" / "suites"))
import laboratory as suite

Case, RATE, CURVE = suite.Case, suite.RATE, suite.CURVE


def make_additive_sampler(t, x, sd, autocorrelation=0.0):
    """Return a function from a random generator to a table of `x` with AR(1) noise."""
    return lambda rng: {"t": t, "x": x + sd * suite.lingering(rng, len(t), autocorrelation)}


def make_proportional_sampler(t, x, sd, detection_limit=0.0):
    """Return a function from a random generator to a table of `x` with log-normal noise, clipped at the limit."""
    return lambda rng: {"t": t, "x": np.maximum(x * rng.lognormal(0, sd, len(t)), detection_limit)}


def build_untuned_cases():
    t30, t50, t120 = np.linspace(0, 12, 30), np.linspace(0, 12, 50), np.linspace(0, 30, 120)
    hours = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 36])
    is_not_varying = suite.verdict("k", "constant", "undetermined")

    def sample_pendulum(rng):
        t = np.sort(rng.uniform(0, 25, 70))
        angle = suite.solved(lambda x, _: [x[1], -16 * np.sin(x[0]) - 0.08 * x[1]], [0.5, 0], t)[0]
        return {"t": t, "x": angle + rng.normal(0, 0.02, 70)}

    def sample_flasks(rng):
        trajectories = [2 / (1 + 2 * rng.normal(0.4, 0.03) * t30) + rng.normal(0, 0.01, 30) for _ in range(5)]
        return {"run": np.repeat(list("ABCDE"), 30), "t": np.tile(t30, 5), "x": np.concatenate(trajectories)}

    def build_second_order_model(k):
        return {"equations": {"x": "-k*x^2"}, "parameters": {"k": k}}

    def build_cooling_model(k):
        return {"equations": {"x": "-k*(x - 20)"}, "parameters": {"k": k}}

    pendulum_model = {"equations": {"x''": "-g*sin(x) - c*x'"}, "parameters": {"g": RATE, "c": RATE}}
    tide_model = {"equations": {"x": "k*(A*cos(2*pi*t/P) - x)"}, "parameters": dict.fromkeys("kAP", RATE)}
    oral_model = {
        "equations": {"G": "-ka*G", "A": "ka*G - ke*A"},
        "parameters": {"ka": {"min": 0.5}, "ke": {"min": 0, "max": 0.5}, "V": RATE},
        "initial": {"t": 0, "G": 100, "A": 0},
        "observe": {"A/V": "x"},
    }
    gompertz_model = {"equations": {"x": "k*x*log(K/x)"}, "parameters": {"k": {"varying": True}, "K": RATE}}
    water_level = suite.solved(lambda x, t: 0.8 * (3 * np.cos(2 * np.pi * t / 1.3) - x), [2], t120)[0]
    plasma = 5 * 1.2 / 1.05 * (np.exp(-0.15 * hours) - np.exp(-1.2 * hours))
    temperature, tumour = 20 + 60 * np.exp(-0.3 * t50), 50 * 0.02 ** np.exp(-0.35 * t30)
    return {
        "pendulum-irregular": Case(sample_pendulum, pendulum_model, suite.reaches(0.02), 0.95),
        "unknown-period": Case(make_additive_sampler(t120, water_level, 0.03), tide_model, suite.reaches(0.03), 0.95),
        "oral-dose": Case(
            make_proportional_sampler(hours, plasma, 0.12), oral_model, suite.covers("ke", 0.15, 0.5), 0.85
        ),
        "lingering-cooling": Case(
            make_additive_sampler(t50, temperature, 0.5, 0.7),
            build_cooling_model(RATE),
            suite.covers("k", 0.3, 0.3),
            0.85,
        ),
        "flasks-that-differ": Case(sample_flasks, build_second_order_model(RATE), suite.covers("k", 0.4, 0.5), 0.85),
        "gompertz": Case(make_proportional_sampler(t30, tumour, 0.06), gompertz_model, is_not_varying, 0.9),
        "thermometer-offset": Case(
            make_additive_sampler(t50, temperature + 1.5, 0.3), build_cooling_model(CURVE), is_not_varying, 0.9
        ),
        "baseline-drift": Case(
            make_additive_sampler(t50, 2 / (1 + 0.8 * t50) - 0.005 * t50, 0.01),
            build_second_order_model(CURVE),
            is_not_varying,
            0.9,
        ),
        "assay-limit": Case(
            make_proportional_sampler(t50, 2 / (1 + 0.8 * t50), 0.04, 0.3),
            build_second_order_model(CURVE),
            is_not_varying,
            0.9,
        ),
        "fouling": Case(
            make_additive_sampler(t50, 20 + 60 * np.exp(-0.3 * t50 + 0.1 * (np.cos(1.5 * t50) - 1)), 0.2),
            build_cooling_model(CURVE),
            suite.verdict("k", "varying"),
            0.9,
        ),
    }


def build_decay_model(formula):
    return {"equations": {"x": formula}, "parameters": {name: {} for name in "kbc" if name in formula}}


def compare_models():
    t = np.linspace(0, 8, 40)
    formulas = {"small": "-k*x", "true": "b - k*x", "large": "b - k*x + c*t"}
    sample_table = make_additive_sampler(t, np.exp(-0.5 * t) + 0.1, 0.01)
    comparisons = []
    for seed in range(suite.SEEDS):
        table = sample_table(np.random.default_rng(seed))
        fits = {name: ratelaw.fit(table, build_decay_model(formula)) for name, formula in formulas.items()}
        comparisons.append(ratelaw.compare(fits))
    first_count = sum(comparison.fits[0].name == "true" for comparison in comparisons)
    preferred_count = sum(comparison.preferred == "true" for comparison in comparisons)
    print(f"the true model has the least AIC in {first_count}, and is preferred in {preferred_count}, of {suite.SEEDS}")


def check_nested_models():
    """Three nested models, none of which is true. Each should score at least as well as the one before."""
    t = np.linspace(0, 10, 60)
    formulas = ("-k*x", "b - k*x", "b - k*x + c*t")
    models = [build_decay_model(formula) for formula in formulas]
    draw_tables = {
        "two exponentials": make_additive_sampler(t, 5 * np.exp(-1.5 * t) + 3 * np.exp(-0.2 * t), 0.02),
        "an oscillation": make_additive_sampler(t, 8 * np.exp(-0.3 * t) + 0.2 * np.sin(2.5 * t), 0.05),
        "a power law, with proportional noise": make_proportional_sampler(t, 9 / (1 + 0.6 * t) ** 1.3, 0.02),
    }
    for name, draw_table in draw_tables.items():
        tables = [draw_table(np.random.default_rng(seed)) for seed in range(suite.SEEDS)]
        differences = np.diff([[pinn.fit(table, model).score.log_likelihood for model in models] for table in tables])
        lower_count = np.count_nonzero(differences < -0.01)
        print(
            f"{name}: the larger is lower in {lower_count} of {differences.size} pairs; "
            f"minimum difference {differences.min():.3f}"
        )


def measure_band_coverage():
    """The noise has an autocorrelation of 0.8. The last case was not used in development."""
    decay = {"equations": {"x": "-k*x"}, "parameters": {"k": {"varying": True}}}
    inflow = {"equations": {"x": "1 - k*x"}, "parameters": {"k": CURVE}}
    cases = {
        "decay, sinusoid, 100 rows": (decay, 0.0, lambda t: 0.2 + 0.1 * np.sin(t), 100, 0.1),
        "decay, ramp, 50 rows": (decay, 0.0, lambda t: 0.1 + 0.03 * t, 50, 0.05),
        "inflow, sigmoid, 300 rows": (inflow, 1.0, lambda t: 0.4 + 0.2 * np.tanh(t - 5), 300, 0.05),
    }
    for name, (model, source, rate, row_count, sd) in cases.items():
        t, coverages = np.linspace(0, 10, row_count), []
        x = suite.solved(lambda x, time, source=source, rate=rate: source - rate(time) * x, [10], t)[0]
        for seed in range(20):
            band = pinn.fit(make_additive_sampler(t, x, sd, 0.8)(np.random.default_rng(seed)), model).curves["k"].band
            coverages.append(np.mean((band.low <= rate(t)) & (rate(t) <= band.high)))
        print(f"{name}: the band covers {np.mean(coverages):.1%}, and {min(coverages):.0%} in the worst of 20 seeds")


def measure_jump_coverage():
    t, is_covered = np.linspace(0, 4, 81), []
    model, rate = {"equations": {"x": "1 - k*x"}, "parameters": {"k": CURVE}}, np.where(t < 1.72, 0.5, 1.5)
    x = suite.solved(lambda x, t: 1 - (0.5 if t < 1.72 else 1.5) * x, [0.5], t)[0]
    sample_table = make_additive_sampler(t, x, 0.01 * x.std())
    for seed in range(suite.SEEDS):
        band = pinn.fit(sample_table(np.random.default_rng(seed)), model).curves["k"].band
        is_covered.append((band.low <= rate) & (rate <= band.high))
    is_near_jump = np.abs(t - 1.72) < 0.4
    coverages = np.mean(is_covered, axis=0)
    print(f"covered: {coverages.mean():.0%} of all rows, and {coverages[is_near_jump].mean():.0%} near the jump")


def measure_budget_overrun():
    real_directory = Path(suite.__file__).parents[1] / "real"
    for seconds in (1, 3, 10):
        start_time = time.perf_counter()
        result = pinn.fit(
            real_directory / "remifentanil.csv", real_directory / "models/remifentanil.toml", starts=500, budget=seconds
        )
        print(f"a budget of {seconds} s took {time.perf_counter() - start_time:.1f} s, {result.status}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    benchmark, *names = sys.argv[1:]
    if benchmark in ("shared", "untuned"):
        cases = suite._cases() if benchmark == "shared" else build_untuned_cases()
        sys.exit(bool(suite.run({name: case for name, case in cases.items() if name in names or not names})))
    benchmarks = {
        "compare": compare_models,
        "nested": check_nested_models,
        "band": measure_band_coverage,
        "jump": measure_jump_coverage,
        "budget": measure_budget_overrun,
    }
    benchmarks[benchmark]()
