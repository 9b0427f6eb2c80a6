"""The coverage of the 95% bands of forecasts, over noise seeds.

python benchmarks/forecast_coverage.py [SEEDS]

Predator and prey are measured up to t = 10 with 5% noise. One forecast continues to t = 20, and the other starts from
a new initial state.
"""

import sys

import numpy as np
from speed_data import solve_ode

import pipelines

TIMES, FUTURE_TIMES = np.linspace(0, 10, 60), np.linspace(10, 20, 21)
MODEL = {
    "equations": {"x": "a*x - b*x*y", "y": "d*x*y - g*y"},
    "parameters": {name: {} for name in "abdg"},
}
JOBS = {
    "fit": lambda data: pipelines.calibrate(data, MODEL, search="builtin"),
    "discover": lambda data: pipelines.identify(data, search="builtin"),
}


def evaluate_derivatives(state, _):
    x, y = state
    return 1.1 * x - 0.4 * x * y, 0.3 * x * y - 0.9 * y


def compute_coverage(simulation, truth):
    """Return the fraction of `truth` inside the bands. The first time is excluded: a given initial state is exact."""
    pairs = zip((simulation.bands[name] for name in "xy"), truth.T, strict=True)
    return np.mean([((band.low <= values) & (values <= band.high))[1:] for band, values in pairs])


def main(seed_count):
    states = solve_ode(evaluate_derivatives, [5, 1], TIMES)
    future_states = solve_ode(evaluate_derivatives, states[-1], FUTURE_TIMES)
    new_run_states = solve_ode(evaluate_derivatives, [2, 4], TIMES)
    for name, job in JOBS.items():
        future_coverages, new_run_coverages = [], []
        for seed in range(seed_count):
            x, y = np.random.default_rng(seed).normal(states, 0.05 * states.std(0)).T
            result = job((TIMES, {"x": x, "y": y}))
            new_run_coverages.append(compute_coverage(result.simulate(TIMES, start={"x": 2, "y": 4}), new_run_states))
            future_coverages.append(compute_coverage(result.simulate(FUTURE_TIMES), future_states))
        print(
            f"{name}: continued {np.mean(future_coverages):.0%}, new initial state {np.mean(new_run_coverages):.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)
