"""One base model, and 16 features that each modify its model file, its design and its truth.

The base model is a chain whose three states are all measured:

    x' = supply - k*x
    y' = k*x - m*y
    z' = 1000*m*y - 0.1*z

z determines m*y, then y determines k*x, and then x determines the supply. So each of the three stays identified when
another becomes a free curve.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Z_GAIN = 1000.0
Z_DECAY_RATE = 0.1
END_TIME = 8.0
PRIOR_RELATIVE_SD = 0.0005  # well below the relative standard error that the data alone give


def build_base_model() -> dict[str, Any]:
    return {
        "equations": {"x": "inflow - flux", "y": "arrival - m*y", "z": f"{Z_GAIN}*m*y - {Z_DECAY_RATE}*z"},
        "terms": {"inflow": "supply", "flux": "k*x", "arrival": "flux"},
        "parameters": {"supply": {"min": 0}, "k": {"min": 0}, "m": {"min": 0}},
        "initial": {"x": 5.0, "y": 1.0, "z": 500.0},
        "observe": {"x": "x_measured", "y": "y_measured", "z": "z_measured"},
        "noise": {"all": "normal"},
    }


@dataclass
class Scenario:
    """A model file, with the design and the true values from which its table is simulated."""

    model: dict[str, Any] = field(default_factory=build_base_model)

    # The design. Times are evenly spaced from 0 to END_TIME.
    time_count: int = 33
    run_count: int = 1
    position_count: int = 1
    noise_kinds: dict[str, str] = field(default_factory=lambda: dict.fromkeys("xyz", "normal"))
    measures_increase: bool = False  # of z, in place of z itself
    dose_amounts: dict[float, float] = field(default_factory=dict)  # added to x, by time
    reset_times: tuple[float, ...] = ()  # at which x is multiplied by the constant `boost`
    steady_input: float | None = None  # multiplies the supply during pre-equilibration

    # The truth. The simulator applies `tau`, `alpha`, `sigma` and `D` if they are among the constants.
    constants: dict[str, float] = field(default_factory=lambda: {"supply": 2.0, "k": 0.8, "m": 0.5})
    curves: dict[str, Callable[[Any], Any]] = field(default_factory=dict)  # functions of time
    open_flux: Callable[[Any], Any] | None = None  # a function of x, in place of k*x
    random_effect_sds: dict[str, float] = field(default_factory=dict)  # of the logarithm
    per_run_names: tuple[str, ...] = ()
    prior_names: tuple[str, ...] = ()

    def select_plain_constant(self) -> str:
        """Return a constant of the base model that no feature has modified yet."""
        return next(name for name in ("k", "m", "supply") if self.model["parameters"].get(name) == {"min": 0})

    def get_observable(self, state: str) -> str:
        """Return the model side of the [observe] entry that measures `state`."""
        return next(name for name, column in self.model["observe"].items() if column == f"{state}_measured")

    def add_constant(self, name: str, true_value: float, **options: float) -> None:
        self.model["parameters"][name] = {"min": 0, **options}
        self.constants[name] = true_value

    def require_runs(self, run_count: int, max_time_count: int) -> None:
        self.run_count = max(self.run_count, run_count)
        self.time_count = min(self.time_count, max_time_count)


def add_varying(scenario: Scenario) -> None:
    scenario.model["parameters"]["supply"] = {"varying": True}
    scenario.curves["supply"] = lambda time: 2 + np.sin(0.7 * time)
    del scenario.constants["supply"]


def add_form(scenario: Scenario) -> None:
    scenario.model["parameters"]["m"] = {"form": "m0*exp(growth*t)"}
    scenario.curves["m"] = lambda time: 0.35 * np.exp(0.12 * time)
    del scenario.constants["m"]


def add_unknown(scenario: Scenario) -> None:
    scenario.model["terms"]["flux"] = "unknown(x)"
    scenario.open_flux = lambda x: 0.25 * x**2
    del scenario.model["parameters"]["k"], scenario.constants["k"]


def add_increase(scenario: Scenario) -> None:
    scenario.model["observe"]["increase(z)"] = scenario.model["observe"].pop("z")
    scenario.measures_increase = True


def add_negative_binomial(scenario: Scenario) -> None:
    scenario.model["noise"][scenario.get_observable("z")] = "negative-binomial"
    scenario.noise_kinds["z"] = "negative-binomial"


def add_random_effects(scenario: Scenario) -> None:
    name = scenario.select_plain_constant()
    scenario.model["parameters"][name]["per_run"] = "random"
    scenario.random_effect_sds[name] = 0.2
    scenario.require_runs(8, max_time_count=9)


def add_steady(scenario: Scenario) -> None:
    """During pre-equilibration, a function of time has its value at the run's start."""
    scenario.steady_input = 0.25
    scenario.model["terms"]["inflow"] += "*feed"
    scenario.model["inputs"] = {"feed": {"column": "feed"}}
    scenario.model["steady"] = {"start": True, "inputs": {"feed": scenario.steady_input}}


def add_dose_value(scenario: Scenario) -> None:
    scenario.reset_times = (3.0, 6.0)
    scenario.add_constant("boost", 1.7)
    dose = {"state": "x", "at": list(scenario.reset_times), "value": "boost*x"}
    scenario.model.setdefault("doses", []).append(dose)


def add_log_density(scenario: Scenario) -> None:
    name = scenario.select_plain_constant()
    log_density = f"-(log({name}/{scenario.constants[name]})/{PRIOR_RELATIVE_SD})^2/2"
    scenario.model["parameters"][name]["prior"] = {"log_density": log_density}
    scenario.prior_names += (name,)


def add_laplace(scenario: Scenario) -> None:
    scenario.add_constant("laplace_scale", 0.04)
    scenario.model["noise"]["x"] = {"kind": "laplace", "sd": "laplace_scale"}
    scenario.noise_kinds["x"] = "laplace"


def add_dose_column(scenario: Scenario) -> None:
    scenario.dose_amounts = {2.0: 2.0, 5.0: 1.5}
    scenario.model.setdefault("doses", []).append({"state": "x", "column": "AMT"})


def add_per_run(scenario: Scenario) -> None:
    name = scenario.select_plain_constant()
    scenario.model["parameters"][name]["per_run"] = True
    scenario.per_run_names += (name,)
    scenario.require_runs(2, max_time_count=17)


def add_delay(scenario: Scenario) -> None:
    scenario.add_constant("tau", 0.7, max=3)
    scenario.model["terms"]["arrival"] = "delay(flux, tau)"


def add_order(scenario: Scenario) -> None:
    scenario.add_constant("alpha", 0.7)
    scenario.model["order"] = {"y": "alpha"}


def add_process_noise(scenario: Scenario) -> None:
    scenario.add_constant("sigma", 0.3)
    scenario.model["process_noise"] = {"y": "sigma"}


def add_space(scenario: Scenario) -> None:
    scenario.add_constant("D", 0.02)
    scenario.model["equations"]["x"] += " + dx(D*dx(x))"
    scenario.model["space"] = {"r": {"column": "position"}}
    scenario.model["boundary"] = {"x": {"left": {"slope": 0}, "right": {"slope": 0}}}
    scenario.model["initial"]["x"] = "5 + 4*cos(pi*r)"
    scenario.position_count = 5
    scenario.require_runs(1, max_time_count=9)


# Features are applied in this order, so those that need a particular parameter or observable come first.
FEATURES: dict[str, Callable[[Scenario], None]] = {
    "varying": add_varying,
    "form": add_form,
    "unknown": add_unknown,
    "increase": add_increase,
    "negative_binomial": add_negative_binomial,
    "random_effects": add_random_effects,
    "steady": add_steady,
    "dose_value": add_dose_value,
    "log_density": add_log_density,
    "laplace": add_laplace,
    "dose_column": add_dose_column,
    "per_run": add_per_run,
    "delay": add_delay,
    "order": add_order,
    "process_noise": add_process_noise,
    "space": add_space,
}


def build_scenario(feature_names: Iterable[str]) -> Scenario:
    scenario = Scenario()
    for name in sorted(feature_names, key=list(FEATURES).index):
        FEATURES[name](scenario)
    return scenario
