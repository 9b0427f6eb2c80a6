"""Random small models: the fit, `simulate` and the exports must equal an independent SciPy integration."""

from dataclasses import dataclass, replace
from itertools import pairwise

import libsbml
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import pipelines

STATES = ("x", "y", "z")
DURATION, FORECAST_DURATION = 10.0, 13.0
FACTORS = {
    "1": lambda p: 1.0,
    "F": lambda p: p["F"],
    "1/V": lambda p: 1 / p["V"],
    "F/double_V": lambda p: p["F"] / (2 * p["V"]),
}
AMOUNTS = {
    "4": lambda p, held: 4.0,
    "2.5": lambda p, held: 2.5,
    "triple_c": lambda p, held: 3 * p["c"],
    "1 + held": lambda p, held: 1 + held,
}
RESET_VALUES = {
    "c": lambda p, x, y, z: p["c"],
    "x/2": lambda p, x, y, z: x / 2,
    "y": lambda p, x, y, z: y,
    "F*x + z": lambda p, x, y, z: p["F"] * x + z,
}


@dataclass(frozen=True)
class Dose:
    kind: str  # bolus, reset, duration or rate
    state: str
    time: float
    amount: str | float  # a key of AMOUNTS or RESET_VALUES, or a number
    factor: str = "1"
    size: float = 0.0  # the duration or the rate
    is_recorded: bool = False  # in a column of the table, and not in the model file


@dataclass(frozen=True)
class Case:
    start: float
    parameters: dict[str, float]
    factors: dict[str, str]  # by state
    doses: tuple[Dose, ...]
    times: np.ndarray  # of the table's rows
    held: np.ndarray
    linear: np.ndarray
    pulse_width: float


def draw_case(seed):
    """Event times are multiples of 0.5, so events coincide with one another, with rows and with the start."""
    rng = np.random.default_rng(seed)
    start = float(rng.choice([0.0, 0.0, -3.0, 1990.0]))
    times = start + np.arange(0, DURATION + 0.5, 0.5)
    parameters = {name: round(rng.uniform(0.3, 1.2), 3) for name in ("k1", "k2", "k3", "F", "V", "c")}
    parameters["onset"] = start + round(rng.uniform(1, 8), 2)
    factors = {state: str(rng.choice(list(FACTORS))) for state in STATES}
    event_times = [start, *rng.choice(times[1:-2], 2, replace=False).tolist()]
    doses = []
    for kind in rng.choice(["bolus", "reset", "duration", "rate"], rng.integers(4, 8), p=[0.35, 0.35, 0.15, 0.15]):
        state, time = str(rng.choice(STATES)), float(rng.choice(event_times))
        is_recorded = bool(rng.random() < 0.3)
        dose = Dose(str(kind), state, time, float(rng.integers(1, 6)), factors[state], is_recorded=is_recorded)
        if kind == "reset":
            if any((other.kind, other.state, other.time) == ("reset", state, time) for other in doses):
                continue
            dose = Dose("reset", state, time, str(rng.choice(list(RESET_VALUES))))
        elif kind == "bolus" and not is_recorded:
            dose = replace(dose, amount=str(rng.choice(list(AMOUNTS))))
        elif kind != "bolus":
            dose = replace(dose, size=float(rng.choice([0.25, 1.5, 4.0])))
        doses.append(dose)
    held = np.repeat(rng.uniform(0, 2, 7).round(2), 3)
    linear = rng.uniform(0, 2, len(times)).round(2)
    return Case(start, parameters, factors, tuple(doses), times, held, linear, float(rng.choice([0.01, 2.0])))


def build_model(case):
    entries = []
    for index, dose in enumerate(case.doses):
        entry = {"state": dose.state}
        if dose.is_recorded:
            entry["column"] = f"dose{index}"
        else:
            entry |= {"at": [dose.time], "value" if dose.kind == "reset" else "amount": dose.amount}
        if dose.factor != "1":
            entry["factor"] = dose.factor
        if dose.size:
            entry[dose.kind] = dose.size
        entries.append(entry)
    unknown = {name: {"guess": value} for name, value in case.parameters.items() if name not in ("k3", "c")}
    return {
        "equations": {
            "x": f"held - k1*x + step(t - onset)*step(onset + {case.pulse_width} - t)/{case.pulse_width}",
            "y": "k1*x - k2*y/(1 + y^2) - 0.2*y + linear",
            "z": f"k2*y/(1 + y^2) - k3*z*(1 + step(t - ({case.start + 4.25})))",
        },
        "parameters": unknown | {"k3": case.parameters["k3"], "c": case.parameters["c"], "triple_c": "3*c"},
        "terms": {"double_V": "2*V"},
        "initial": {"x": "c/V", "y": "F*x + held", "z": 0.5},
        "inputs": {"held": {"column": "held"}, "linear": {"column": "linear", "between": "linear"}},
        "doses": entries,
    }


def build_table(case, states):
    table = pd.DataFrame({"t": case.times, "held": case.held, "linear": case.linear})
    table[list(STATES)] = states + 0.01 * np.random.default_rng(0).normal(size=states.shape)
    for index, dose in enumerate(case.doses):
        if dose.is_recorded:
            table[f"dose{index}"] = np.where(case.times == dose.time, dose.amount, np.nan)
    return table


def integrate_reference(case, times, initial_states=None):
    """Return the states at `times`. A time shows the states before its doses, unless it is the start of the run.

    With `initial_states`, the integration begins from those at times[0].
    """
    p, infusions = case.parameters, []

    def get_held(time):
        return case.held[np.searchsorted(case.times, time, "right") - 1]

    def apply_doses(time, before):
        after = before.copy()
        for dose in case.doses:
            index = STATES.index(dose.state)
            if dose.time == time and dose.kind == "reset":
                after[index] += RESET_VALUES[dose.amount](p, *before) - before[index]
            elif dose.time == time and dose.kind == "bolus":
                amount = AMOUNTS[dose.amount](p, get_held(time)) if dose.amount in AMOUNTS else dose.amount
                after[index] += FACTORS[dose.factor](p) * amount
        return after

    def compute_derivatives(time, states, midpoint):
        x, y, z = states
        pulse = (p["onset"] < midpoint < p["onset"] + case.pulse_width) / case.pulse_width
        conversion = p["k2"] * y / (1 + y**2)
        derivatives = [
            get_held(midpoint) - p["k1"] * x + pulse,
            p["k1"] * x - conversion - 0.2 * y + np.interp(time, case.times, case.linear),
            conversion - p["k3"] * z * (1 + (midpoint > case.start + 4.25)),
        ]
        for index, begin, end, rate in infusions:
            derivatives[index] += rate * (begin < midpoint < end)
        return derivatives

    for dose in case.doses:
        if dose.size:
            delivered = FACTORS[dose.factor](p) * dose.amount
            duration = dose.size if dose.kind == "duration" else delivered / dose.size
            infusions.append((STATES.index(dose.state), dose.time, dose.time + duration, delivered / duration))
    if initial_states is None:
        first_time, x = case.start, p["c"] / p["V"]
        states = apply_doses(first_time, np.array([x, p["F"] * x + case.held[0], 0.5]))
    else:
        first_time, states = times[0], initial_states
    breakpoints = [*case.times, *times, p["onset"], p["onset"] + case.pulse_width, case.start + 4.25]
    breakpoints += [dose.time for dose in case.doses] + [end for _, _, end, _ in infusions]
    states_by_time = {first_time: states}
    for left, right in pairwise(sorted({time for time in breakpoints if first_time <= time <= times[-1]})):
        if left > case.start:
            states = apply_doses(left, states)
        options = {"args": ((left + right) / 2,), "rtol": 1e-11, "atol": 1e-12}
        states = solve_ivp(compute_derivatives, (left, right), states, "DOP853", **options).y[:, -1]
        states_by_time[right] = states
    return np.array([states_by_time[time] for time in times])


def simulate_states(result, times, **changes):
    bands = result.simulate(times, **changes).bands
    return np.column_stack([bands[state].value for state in STATES])


def simulate_sbml(text, times, parameters):
    roadrunner = pytest.importorskip("roadrunner")
    document = libsbml.readSBMLFromString(text)
    for name, value in parameters.items():
        document.model.getParameter(name).setValue(value)
    runner = roadrunner.RoadRunner(libsbml.writeSBMLToString(document))
    runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = 1e-10, 1e-12
    return np.array(runner.simulate(times=(times - times[0]).tolist(), selections=list(STATES)))


def execute_export(result, target):
    namespace = {}
    exec(result.export(target), namespace)
    return namespace


def assert_equal_states(actual, expected, label):
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=label)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))])
def test_fit_simulation_and_exports_match_scipy(seed):
    case, rng = draw_case(seed), np.random.default_rng([seed, 1])
    expected = integrate_reference(case, case.times)
    result = pipelines.calibrate(build_table(case, expected), build_model(case), evaluate=True, search="builtin")
    assert_equal_states(np.column_stack([result.measurements[state].predicted for state in STATES]), expected, "fit")

    times = case.start + np.arange(0, FORECAST_DURATION, 0.5)
    fitted = integrate_reference(case, times)
    assert_equal_states(simulate_states(result, times), fitted, "simulate")

    parameters = {name: round(value * rng.uniform(0.5, 1.5), 3) for name, value in case.parameters.items()}
    parameters["onset"] = case.start + round(rng.uniform(1, 8), 2)
    changed_case = replace(case, parameters=parameters)
    changed = integrate_reference(changed_case, times)
    assert_equal_states(simulate_states(result, times, parameters=parameters), changed, "simulate with parameters")

    # New doses replace all others but the resets at the start. A state that the model never doses has no factor.
    dosed_states = {dose.state for dose in case.doses if dose.kind != "reset"}
    start_resets = [dose for dose in case.doses if dose.kind == "reset" and dose.time == case.start]
    for first_index in (0, int(rng.integers(1, len(times) - 3))):
        later_times = times[first_index:]
        requests = [(str(rng.choice(STATES)), time, 3.0) for time in later_times[[0, 0, 2]].tolist()]
        boluses = [
            Dose("bolus", state, time, amount, case.factors[state] if state in dosed_states else "1")
            for state, time, amount in requests
        ]
        redosed_case = replace(changed_case, doses=(*start_resets, *boluses))
        redosed = integrate_reference(redosed_case, later_times, fitted[first_index] if first_index else None)
        actual = simulate_states(result, later_times, parameters=parameters, doses=requests)
        assert_equal_states(actual, redosed, f"simulate with doses, from index {first_index}")

    simulate = execute_export(result, "python")["simulate"]
    assert_equal_states(simulate(times), fitted, "Python")
    assert_equal_states(simulate(times, **parameters), changed, "Python with parameters")

    torch_export = execute_export(result, "torch")
    module = torch_export["Model"]()
    module.constants.data = torch.tensor([parameters[name] for name in torch_export["CONSTANTS"]], dtype=torch.float64)
    assert_equal_states(module.compute_start().detach(), changed[0], "torch with parameters")
    sympy_start = execute_export(result, "sympy")["START"].values()
    assert_equal_states([float(formula.subs(parameters)) for formula in sympy_start], changed[0], "SymPy")

    sbml = result.export("sbml")
    assert_equal_states(simulate_sbml(sbml, times, {}), fitted, "SBML")
    assert_equal_states(simulate_sbml(sbml, times, parameters), changed, "SBML with parameters")
