"""Migration of a result saved by version 0.3.0, which restores missing fields from its model document."""

from __future__ import annotations

from dataclasses import replace

from dynamics.results.document import load_saved_model
from dynamics.results.record import Data
from dynamics.results.system import Dose
from pipelines.result import Result


def restore_initial_formulas(result: Result) -> Result:
    """Return `result` with the initial formulas and the resets at the start, which 0.3.0 saved only as numbers.

    That needs a formula for every state, and resets whose times are in the document and not in the table.
    """
    system, document = result.system, result.model or {}
    resets = [entry for entry in document.get("doses", []) if "value" in entry]
    if system is None or system.initial or not resets or "steady" in document:
        return result
    if any("column" in entry for entry in resets) or any(map(system.find_start_resets, system.courses)):
        return result
    model = load_saved_model(document)
    if set(model.initial) != set(system.slopes):
        return result
    doses = [
        Dose(dose.state, _convert_time(result.data, time), dose.amount)
        for index, dose in enumerate(model.doses)
        if model.is_reset_dose(index)
        for time in dose.at
    ]
    runs = tuple(
        replace(run, doses=(*(dose for dose in doses if dose.time == run.start), *run.doses)) for run in system.courses
    )
    return replace(result, system=replace(system, initial=dict(model.initial), courses=runs))


def _convert_time(data: Data, time: float | str) -> float:
    if not isinstance(time, str) or data.origin is None:
        return float(time)
    from dynamics.tables.dates import compute_elapsed_days  # loads pandas

    return compute_elapsed_days(data.origin, time)
