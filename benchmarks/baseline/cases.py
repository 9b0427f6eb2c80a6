"""The cases of the baseline. Each is a function that returns its `Outcome`, with default settings and no PySR."""

import sys
from functools import partial

import numpy as np

from benchmarks import discovery, faults, petab, varying_cases, varying_suite
from benchmarks.baseline.measured import build_measured_cases
from benchmarks.baseline.outcomes import Outcome, round_value

DISCOVERY_NOISE_LEVELS = {
    "odebench": (0.01, 0.05),
    "kinetics": (0.01,),
    "biomodels": (0.01,),
    "biomodels-undecided": (0.01,),
    "nested": (0.01,),
    "textbook": (0.01,),
    "glycolysis": (0.01,),
    "attractors": (0.01,),
    "mechanisms": (0.02,),
    "driven": (0.01,),
    "second-order": (0.005,),
}
PETAB_TIMEOUT_SECONDS = 200.0


def build_cases():
    """Return the cases by identifier."""
    cases = {}
    for suite, noise_levels in DISCOVERY_NOISE_LEVELS.items():
        for system, roles in discovery.load_systems(suite):
            for noise in noise_levels:
                cases[f"{suite}/{system.name}/{noise:g}"] = partial(run_discovery, system, roles, noise)
    for case in (*varying_cases.load_cases(), *varying_cases.load_cases(untuned=True)):
        for noise in (0.0, 0.01):
            cases[f"varying/{case.name}/{noise:g}"] = partial(run_varying, case, noise)
    for name, case in (faults.suite._cases() | faults.build_untuned_cases()).items():
        cases[f"laboratory/{name}"] = partial(run_laboratory, case)
    cases |= build_measured_cases()
    for version in ("v1", "v2"):
        cases[f"petab/test-cases-{version}"] = partial(run_petab_test_cases, version)
    for name in petab.REFERENCES:
        cases[f"petab/{name}"] = partial(run_petab_problem, name)
    return cases


def run_discovery(system, roles, noise):
    return convert_discovery(discovery.evaluate_discovery("builtin", system, noise, 0, roles))


def convert_discovery(verdicts):
    """Each equation is a check. The formulas are left out, since they would reproduce the suites."""
    labels = {
        f"equation {number}": f"{'exact' if is_exact else 'not exact'}, {mark}"
        for number, (is_exact, mark) in enumerate(zip(verdicts["exact"], verdicts["marks"], strict=True), 1)
    }
    return Outcome(sum(verdicts["exact"]), len(labels), labels)


def run_varying(case, noise):
    """The checks: the fit converges, the true form is listed, and it is the selected one."""
    metrics = varying_suite.evaluate_fit(case, noise, 0)
    errors = {name: round_value(getattr(metrics, name)) for name in ("constant_error", "curve_error", "formula_error")}
    pass_count = int(not metrics.has_failed) + int(metrics.is_true_form_listed) + int(metrics.is_true_form_selected)
    return Outcome(pass_count, 3, values=errors)


def run_laboratory(case):
    """Each seed is a check."""
    failed_seeds = []
    for seed in range(faults.suite.SEEDS):
        try:
            is_right = case.is_right(case.table(np.random.default_rng(seed)), case.model)
        except RuntimeError:
            is_right = False
        if not is_right:
            failed_seeds.append(str(seed))
    return Outcome(faults.suite.SEEDS - len(failed_seeds), faults.suite.SEEDS, {"failed seeds": " ".join(failed_seeds)})


def run_petab_test_cases(version):
    verdicts = petab.evaluate_test_cases(version)
    failures = {name: verdict.partition(":")[0] for name, verdict in verdicts.items() if verdict != "right"}
    return Outcome(len(verdicts) - len(failures), len(verdicts), failures)


def run_petab_problem(name):
    """Fit in a new process, without the nominal values, until the best known objective value is reached."""
    measurement = petab.run_task(name, 0, "ratelaw", sys.executable, PETAB_TIMEOUT_SECONDS, False)
    values = {"log_likelihood": round_value(-measurement["best"])}
    return Outcome(int(measurement["reached_s"] is not None), 1, values=values)
