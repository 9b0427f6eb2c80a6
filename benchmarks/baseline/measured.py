"""The baseline's cases on measured tables."""

import math
from functools import partial

import ratelaw
from benchmarks import populations
from benchmarks.baseline.outcomes import Outcome, round_value
from benchmarks.measured_cases import DISCOVERY_CASES, FIT_CASES, REAL_DIRECTORY, FitCase

REFERENCE_TOLERANCE = 0.03  # relative, for a reference that lies outside the interval
MAX_RECORDED_CONSTANTS = 12

POPULATION_CASES = {
    f"{name}-population": FitCase(f"{name}.csv", study.model, {}, study.typical_values)
    for name, study in populations.MEASURED_STUDIES.items()
}
ETHANOL_CASES = {
    "ethanol": ("ethanol-batch.csv", {}),
    "ethanol open term": ("ethanol-batch.csv", {"model": REAL_DIRECTORY / "models" / "ethanol-batch.toml"}),
}


def build_measured_cases():
    cases = {}
    for name, case in (FIT_CASES | POPULATION_CASES).items():
        run_job = partial(ratelaw.fit, case.table_path, case.model_source, search="builtin", **case.options)
        cases[f"measured/fit-{name}"] = partial(run_measured, run_job, case.reference)
    for name, (table_name, options) in (DISCOVERY_CASES | ETHANOL_CASES).items():
        run_job = partial(ratelaw.discover, REAL_DIRECTORY / table_name, search="builtin", **options)
        cases[f"measured/discover-{name.lower().replace(' ', '-')}"] = partial(run_measured, run_job, {})
    return cases


def run_measured(run_job, reference):
    """The checks: the job gives a usable result, and it agrees with each of the reference's constants."""
    try:
        result = run_job()
    except (ratelaw.InputError, ratelaw.FitError) as error:
        return Outcome(0, 1 + len(reference), {"status": type(error).__name__})
    labels = {"status": result.status, "adequacy": result.adequacy or ""}
    labels |= {f"mark of {name}": evidence.mark for name, evidence in result.evidence.items()}
    labels |= {f"verdict of {name}": item.verdict for name, item in result.parameters.items() if item.verdict}
    constants = [(name, item.value) for name, item in result.parameters.items() if item.value is not None]
    values = {"log_likelihood": result.log_likelihood} | dict(constants[:MAX_RECORDED_CONSTANTS])
    values |= {f"RMSE of {name}": item.errors.rmse for name, item in result.measurements.items()}
    pass_count = 1 + sum(is_consistent(result.parameters[name], value) for name, value in reference.items())
    return Outcome(pass_count, 1 + len(reference), labels, {name: round_value(value) for name, value in values.items()})


def is_consistent(parameter, reference_value):
    low, high = parameter.interval
    is_inside = (low is None or low <= reference_value) and (high is None or reference_value <= high)
    return is_inside or math.isclose(parameter.value, reference_value, rel_tol=REFERENCE_TOLERANCE)
