"""What a result's saved model document says about its doses, beyond what its system holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sympy import Expr

from dynamics.models.definition import Model
from dynamics.models.file import load_model
from dynamics.results.record import Record
from dynamics.results.system import SystemRun


def load_saved_model(document: Mapping[str, Any], extra_doses: Sequence[Mapping[str, Any]] = ()) -> Model:
    """Return the model of a saved `document`, with `extra_doses` after its own."""
    parameters = dict(document.get("parameters", {}))
    for name, entry in parameters.items():
        if isinstance(entry, dict):  # strict JSON saves an infinite bound as null
            parameters[name] = {key: value for key, value in entry.items() if value is not None}
    doses = [*document.get("doses", []), *extra_doses]
    return load_model({**document, "parameters": parameters, "doses": doses}, "the result's model")


def read_dose_factors(result: Record) -> dict[str, dict[int, Expr]]:
    """Return the `factor` of each [[doses]] entry but the resets, by the state's name and the entry's number from 1."""
    document = result.model or {}
    entries = {number: entry for number, entry in enumerate(document.get("doses", []), 1) if "value" not in entry}
    if not entries:
        return {}
    # The model keeps only factor*amount, which for a unit bolus is the factor.
    unit_doses = [
        {"state": entry.get("state"), "at": 0, "amount": 1, "factor": entry.get("factor", 1)}
        for entry in entries.values()
    ]
    model = load_saved_model(document, unit_doses)
    factors: dict[str, dict[int, Expr]] = {}
    for number, dose in zip(entries, model.doses[-len(entries) :], strict=True):
        factors.setdefault(model.get_user_name(dose.state), {})[number] = dose.amount
    return factors


def list_dose_inputs(result: Record, run: SystemRun) -> list[str]:
    """Return the inputs of `run` that carry the amounts and infusion rates of the model's doses."""
    document = result.model or {}
    if not document.get("doses"):
        return []
    return [name for name in run.inputs if result.symbols.get(name, name) not in document.get("inputs", {})]
