"""The event functions and source code with which exported Python locates pulses, as the simulator does."""

from __future__ import annotations

import inspect
from dataclasses import dataclass

import sympy as sp

from dynamics.models import event_location
from dynamics.models.breakpoints import find_turning_points
from dynamics.models.events import Events, find_events
from pipelines.export.exported_model import ExportedModel


@dataclass(frozen=True)
class ExportedEvents:
    time_events: Events
    state_events: Events
    turning_points: list[float]  # of the curves that have no formula
    locator_source: str


def build_exported_events(model: ExportedModel) -> ExportedEvents:
    """The event functions keep the constants as symbols, so that a caller can override their values."""
    formulas = model.substitute_definitions(sp.Tuple(*model.formulas.values()))
    states = [sp.Symbol(name) for name in model.variables]
    continuous_inputs = [sp.Symbol(name) for name, table in model.tables.items() if table.between != "hold"]
    curves = [table for table in model.tables.values() if table.between == "smooth"]
    turning_points = {time for curve in curves for time in find_turning_points(curve.times, curve.values).tolist()}
    source = inspect.getsource(event_location).split('"""', 2)[2].strip()  # without the module's docstring
    time_events, state_events = find_events(formulas, [*states, *continuous_inputs]).split_by_states(states)
    return ExportedEvents(time_events, state_events, sorted(turning_points), source)
