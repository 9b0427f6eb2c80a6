"""The notes on a simulation: where it leaves what the data support, and what its band assumes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import sympy as sp

from dynamics.models.forms import EquationClass
from dynamics.results.record import Record
from dynamics.results.system import System, SystemRun
from dynamics.simulation import Changes
from dynamics.statistics.estimates import Band
from pipelines.text.findings import get_identifier
from pipelines.text.typesetting import format_number

_RANGE_MARGIN = 0.1  # of a state's measured range


def list_input_notes(result: Record, run: SystemRun, end_time: float, changes: Changes) -> Iterator[str]:
    for name, table in run.inputs.items():
        if name not in (*changes.formulas, *changes.inputs) and end_time > table.times[-1] and np.ptp(table.values):
            last_value = format_number(table.values[-1])
            yield f"The input {result.get_user_name(name)} keeps its last value, {last_value}. Give more with --inputs."


def list_formula_notes(result: Record, system: System, changes: Changes) -> Iterator[str]:
    """Yield what the band assumes about each varying parameter's formula beyond the data."""
    for name, parameter in result.parameters.items():
        identifier = get_identifier(result, name)
        if parameter.verdict != "varying" or parameter.formula is None or identifier in changes.formulas:
            continue
        if identifier in system.discrepancies:
            yield (
                f"Beyond the data, {name} follows its formula. The band also allows for its rivals and for a free "
                "curve, as far as the data leave them open."
            )
        else:
            rivals = ", or one of its rivals," if identifier in system.drifts else ""
            yield f"The band assumes that the formula for {name}{rivals} still holds beyond the data."
        if isinstance(system.known.get(identifier), sp.Max | sp.Min):
            yield f"Where the formula for {name} would break its bounds, it is held at them."


def list_discovery_notes(
    result: Record, system: System, changes: Changes, bands: Mapping[str, Band], uses_network: bool
) -> Iterator[str]:
    unsupported = [name for name, evidence in result.evidence.items() if evidence.mark != "supported"]
    if unsupported and not uses_network:
        yield f"The band takes the formula for {', '.join(unsupported)} as right, though it is not marked supported."
    for name in map(result.get_user_name, system.slopes):
        if name in result.curves and name in bands:
            observed = result.measurements[name].data if uses_network else result.curves[name].value
            low, high = np.nanmin(observed), np.nanmax(observed)
            margin = _RANGE_MARGIN * (high - low)
            if bands[name].value.min() < low - margin or bands[name].value.max() > high + margin:
                yield (
                    f"{name} leaves the range that the data cover, {format_number(low, 3)} to {format_number(high, 3)}."
                )
    unchanged = {result.get_user_name(state) for state in system.slopes if state not in changes.states}
    unmeasured = sorted(unchanged - set(result.measurements))
    if changes.states and unmeasured:
        yield f"The start of {', '.join(unmeasured)} is as it was fitted, which may not suit the new one."


def list_equation_class_notes(
    equation_class: EquationClass, data_end: str, begins_within_data: bool, changes: Changes
) -> Iterator[str]:
    """`data_end` is the last time of the data, formatted."""
    if equation_class.forcing:
        yield "The value is the mean of many sample paths, and the band holds 95% of them."
        if begins_within_data and changes:
            yield f"They take no account of the data, unless they begin at or after their end ({data_end})."
        elif begins_within_data:
            yield f"Up to the end of the data ({data_end}) they take no account of them, and there they begin anew."
    if equation_class.pull and begins_within_data and not changes:
        yield f"Up to the end of the data ({data_end}), its states are nudged toward the measurements."
