"""The intermediate form of an SBML model, with formulas as text, and its conversion to a model document."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy as sp

from dynamics.errors import InputError
from dynamics.expressions import find_names, format_formula, make_unused_name, parse_formula
from dynamics.formats.mathematics import parse_number

_RELATIVE_TIME_EPSILON = 1e-12


@dataclass(frozen=True)
class Event:
    """An event that fires when time > `trigger_time`, or when time >= `trigger_time` if `is_inclusive`."""

    name: str
    trigger_time: str
    is_inclusive: bool
    may_fire_at_start: bool
    is_sequential: bool  # whether its formulas read the results of simultaneous events
    assignments: Mapping[str, str]


@dataclass(frozen=True)
class Cutoff:
    """An event that sets `state` to 0 below `threshold`. Formulas read `term`, which is 0 from then on."""

    state: str
    term: str
    threshold: float
    may_fire_at_start: bool


@dataclass
class Network:
    # Of every entity without an assignment rule; None if the value is not set.
    initial_values: dict[str, str | None] = field(default_factory=dict)
    right_hand_sides: dict[str, str] = field(default_factory=dict)
    rules: dict[str, str] = field(default_factory=dict)  # assignment rules, reaction rates and named subexpressions
    events: list[Event] = field(default_factory=list)
    cutoffs: list[Cutoff] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # SBML identifier -> name in the model
    formula_names: dict[str, str] = field(default_factory=dict)  # SBML identifier -> name that formulas read
    used_names: set[str] = field(default_factory=set)

    def allocate_name(self, base_name: str) -> str:
        """Reserve and return an unused name derived from `base_name`."""
        name = make_unused_name(base_name, self.used_names)
        self.used_names.add(name)
        return name

    def find_dependencies(self, texts: Iterable[str | None], leaves: Collection[str] = ()) -> set[str]:
        """Return the transitive dependencies of `texts` through rules and initial values. `leaves` are not expanded."""
        dependencies: set[str] = set()
        pending = [name for text in texts for name in find_names(text or "")]
        while pending:
            name = pending.pop()
            if name not in dependencies:
                dependencies.add(name)
                if name not in leaves:
                    pending += find_names(self.rules.get(name) or self.initial_values.get(name) or "")
        return dependencies

    def build_equations(self, varying_names: Collection[str] = ()) -> dict[str, str]:
        """Return the right-hand side of each state.

        An entity is a state with a derivative of 0 if an event sets it, or if its initial value depends on time, on a
        state or on one of `varying_names`.
        """
        equations = dict(self.right_hand_sides)
        for event in self.events:
            for name in event.assignments:
                equations.setdefault(name, "0")
        time_dependent = {"t", *equations, *varying_names}
        for name, text in self.initial_values.items():
            if name not in equations and self.find_dependencies([text]) & time_dependent:
                equations[name] = "0"
        return equations

    def build_document(
        self,
        unknowns: Mapping[str, Any],
        inputs: Collection[str],
        start_times: Collection[float],
        extra_formulas: Iterable[str] = (),
    ) -> dict[str, Any]:
        """Return the model document for runs that begin at `start_times`.

        It defines only the names that the equations, the doses and `extra_formulas` depend on.
        """
        if not self.build_equations():  # a model file needs an equation
            time_state = self.allocate_name("clock")
            self.initial_values[time_state], self.right_hand_sides[time_state] = "0", "1"
        equations = self.build_equations()
        doses = self._convert_events_to_doses({*equations, *unknowns, *inputs}, equations, start_times)
        dose_formulas = [dose.get("value", dose.get("amount")) for dose in doses]
        used = self.find_dependencies([*equations, *equations.values(), *extra_formulas, *dose_formulas])
        if unset := used & {name for name, text in self.initial_values.items() if text is None}:
            raise InputError(f"'{min(unset)}' has no value. Give it one in the model, or in a table of the problem.")
        entries = {
            name: _convert_to_entry(text)
            for name, text in self.initial_values.items()
            if text is not None and name in used
        }
        constants = {name: entry for name, entry in entries.items() if name not in equations}
        terms = {name: entry for name, entry in constants.items() if isinstance(entry, str)}
        estimated = {name: entry for name, entry in unknowns.items() if name in used or "prior" in entry}
        common_start = {"t": min(start_times)} if len(set(start_times)) == 1 else {}
        return {
            "equations": equations,
            "terms": terms | {name: text for name, text in self.rules.items() if name in used},
            "parameters": estimated | {name: entry for name, entry in constants.items() if name not in terms},
            "initial": common_start | {name: entries[name] for name in equations},
            "doses": doses,
        }

    def _convert_events_to_doses(
        self, variable_names: set[str], states: Collection[str], start_times: Collection[float]
    ) -> list[dict[str, Any]]:
        """Return a [[doses]] entry for each event assignment. No trigger time may depend on `variable_names`."""
        doses: list[dict[str, Any]] = []
        # By (time, whether inclusive): each event, the names that it reads, and whether it only adds to states.
        scheduled: dict[tuple[float, bool], list[tuple[Event, set[str], bool]]] = {}
        for event in self.events:
            if variables := self.find_dependencies([event.trigger_time]) & {"t", *variable_names}:
                raise InputError(
                    f"the event '{event.name}' comes at a time that depends on '{min(variables)}', "
                    "which is not supported. Only events at a fixed time are."
                )
            time, start_time = self._evaluate_event_time(event.trigger_time), min(start_times)
            if time <= max(start_times) and len(set(start_times)) > 1:
                raise InputError(f"the event '{event.name}' comes before some runs start, which is not supported.")
            is_true_at_start = time < start_time or (time == start_time and event.is_inclusive)
            if is_true_at_start:
                if not event.may_fire_at_start:  # the trigger never changes from false to true
                    continue
                time = start_time
            elif time == start_time:
                time += _RELATIVE_TIME_EPSILON * max(abs(time), 1.0)
            amounts = {name: self._find_increment(name, value, states) for name, value in event.assignments.items()}
            reads = self.find_dependencies(event.assignments.values(), states)
            writes = set(event.assignments)
            is_additive = event.is_sequential and all(amounts.values())
            simultaneous = scheduled.setdefault((time, event.is_inclusive or is_true_at_start), [])
            for other, other_reads, is_other_additive in simultaneous:
                has_conflict = set(other.assignments) & (reads | writes) or writes & other_reads
                if has_conflict and not (is_additive and is_other_additive):
                    raise InputError(
                        f"the events '{other.name}' and '{event.name}' come at the same time and their order matters, "
                        "which is not supported. Make them one event."
                    )
            simultaneous.append((event, reads, is_additive))
            timing = {"sampled": "after"} if event.is_inclusive else {}
            for name, value in event.assignments.items():
                change = {"amount": amounts[name]} if amounts[name] else {"value": value}
                doses.append({"state": name, "at": [time], **change, **timing})
        return doses

    def _find_increment(self, state: str, value: str, states: Collection[str]) -> str | None:
        """Return the formula `value` - `state`, or None if it depends on time or on one of `states`."""
        increment = parse_formula(value, find_names(value)) - sp.Symbol(state)
        text = format_formula(increment)
        return None if self.find_dependencies([text], states) & {"t", *states} else text

    def is_zero_with(self, text: str, name: str) -> bool:
        """Return whether the formula `text` is 0 whenever `name` is 0."""
        return bool(self._expand_formula(text, {name: sp.S.Zero}, self.rules) == 0)

    def check_cutoffs(
        self,
        unknowns: Mapping[str, Any],
        input_values: Sequence[Mapping[str, float]],
        resets: Sequence[tuple[str, str]] = (),
    ) -> None:
        """Reject a value below a threshold that the step would read as 0, although SBML's event does not fire.

        An event fires only when its trigger turns true: not for an initial value below the threshold, nor when a state
        that is already 0 is set below it. `input_values` holds the inputs in each period of each run, and `resets` the
        (state, formula) pairs that conditions set later.
        """
        bounds = {
            name: sp.AccumBounds(entry.get("min", -sp.oo), entry.get("max", sp.oo)) for name, entry in unknowns.items()
        }
        resets = [*resets, *(reset for event in self.events for reset in event.assignments.items())]
        initial_definitions = {**self.initial_values, **self.rules}
        states = self.build_equations()
        later_definitions = {name: text for name, text in initial_definitions.items() if name not in states}
        for cutoff in self.cutoffs:
            values = {
                f"the value {text} that it is set to": self._expand_formula(
                    text, {cutoff.term: sp.S.Zero}, later_definitions
                )
                for state, text in resets
                if state == cutoff.state
            }
            # Initial assignments are evaluated before an event fires at the start.
            if not cutoff.may_fire_at_start or cutoff.term in self.find_dependencies(self.initial_values.values()):
                values["its initial value"] = self._expand_formula(cutoff.state, {}, initial_definitions)
            for (description, value), inputs in itertools.product(values.items(), input_values):
                numbers = {name: sp.Float(number) for name, number in inputs.items()}
                if not _is_zero_or_above(value, cutoff.threshold, bounds | numbers):
                    raise InputError(
                        f"an event that a state triggers sets '{cutoff.state}' to 0 below {cutoff.threshold:g}, and "
                        f"{description} may not be above that, which is not supported. "
                        "Make that value 0, or keep it above the threshold by its parameters' bounds."
                    )

    def _evaluate_event_time(self, text: str) -> float:
        value = self._expand_formula(text, {}, {**self.initial_values, **self.rules})
        if value.free_symbols:
            name = min(map(str, value.free_symbols))
            raise InputError(f"the time of an event depends on '{name}', which has no value.")
        return float(value)

    def _expand_formula(self, text: str, values: dict[str, sp.Expr], definitions: Mapping[str, str | None]) -> sp.Expr:
        """Parse `text` with `definitions` substituted recursively. `values` holds overrides, and caches the results."""
        for name in (name for name in find_names(text) if name not in values):
            values[name] = sp.Symbol(name)  # remains a symbol if its definition is cyclic
            if definition := definitions.get(name):
                values[name] = self._expand_formula(definition, values, definitions)
        return parse_formula(text, values)


def _is_zero_or_above(formula: sp.Expr, threshold: float, values: Mapping[str, sp.Expr]) -> bool:
    """Return whether interval arithmetic proves that `formula` is 0 or above `threshold`.

    `values` gives a number or an interval for each name.
    """
    try:
        result = formula.xreplace({sp.Symbol(name): value for name, value in values.items()})
        lower_bound = result.min if isinstance(result, sp.AccumBounds) else result
        return bool(result.is_zero or float(lower_bound) > threshold)
    except (TypeError, ValueError):  # a name has no value, or SymPy has no interval rule for a function
        return False


def _convert_to_entry(text: str) -> float | str:
    return text if (number := parse_number(text)) is None else number
