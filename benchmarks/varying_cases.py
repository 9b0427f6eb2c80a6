"""The cases with time-varying parameters: those of the shared suite, and others that were not used in tuning."""

import json
import sys
from pathlib import Path

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"
SUITE_FILE = SHARED_DIRECTORY / "suites" / "varying.json"
sys.path.insert(0, str(SUITE_FILE.parent))

import varying  # noqa: E402


def load_cases(untuned=False):
    path = Path(__file__).with_name("varying_untuned.json") if untuned else SUITE_FILE
    return [varying.Case(**entry) for entry in json.loads(path.read_text())["cases"]]


def build_model(case):
    """Return the model to fit, which has no bounds and no initial guesses."""
    parameters = {name: {"varying": True} if name in case.varying else {} for name in case.truth}
    return {"equations": case.equations, "parameters": parameters, "initial": case.known_start}


def list_varying_parameters(case):
    """Return the parameters whose true value depends on time. `case.varying` lists those declared as varying."""
    return [name for name, formula in case.truth.items() if case.parse(formula).free_symbols]
