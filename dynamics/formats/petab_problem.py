"""Translation of a PEtab problem into a model document and a table.

Each experiment is a run. Values that conditions set become inputs: a numeric column, and an indicator column for each
formula. A change of a state during an experiment is a dose. An observable has a column for each set of its parameters.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from dynamics.errors import InputError, add_error_prefix, require_among
from dynamics.files import is_petab
from dynamics.formats.mathematics import format_number, format_product, format_sum, parse_number
from dynamics.formats.petab_files import PetabFiles, Row, index_rows, lookup_name, read_files, translate_formula
from dynamics.formats.petab_observables import translate_observables
from dynamics.formats.petab_parameters import build_parameter_entry, get_prior_column, is_estimated
from dynamics.formats.sbml import read_sbml
from dynamics.tables.sheet import check_size

TIME, RUN = "time", "experiment"
_PREEQUILIBRATION_TIME = -math.inf
_STEADY_STATE_SUFFIX = " at steady state"  # ends the name of a run that is measured at steady state

Periods = dict[float, dict[str, str]]  # start time, ascending -> target name -> formula
PeriodKey = tuple[str, float]  # a run's name, and the start time of one of its periods


@dataclass(frozen=True)
class Translation:
    document: dict[str, Any]
    frame: pd.DataFrame  # with the columns TIME and, from PEtab, RUN
    sources: tuple[Path, ...]
    parameter_rows: Mapping[str, Row] = field(default_factory=dict)  # by their names in the model
    nominal: Mapping[str, float] = field(default_factory=dict)  # unlike guesses, these may lie outside the bounds
    notes: tuple[str, ...] = ()


def translate_problem(path: Path) -> Translation:
    """Translate a PEtab problem, or an SBML file alone. For SBML, the table has a header and no rows."""
    if not is_petab(path):
        network = read_sbml(path)
        with add_error_prefix(str(path)):
            document = network.build_document({}, (), [0.0])
            network.check_cutoffs({}, [{}])
        frame = pd.DataFrame(columns=[TIME, *document["equations"]])
        return Translation({section: entries for section, entries in document.items() if entries}, frame, (path,))
    return _PetabTranslator(read_files(path), path).build_translation()


def _get_start_time(periods: Periods) -> float:
    return min(time for time in periods if time > _PREEQUILIBRATION_TIME)


class _PetabTranslator:
    def __init__(self, files: PetabFiles, path: Path):
        self.files, self.path, self.tables = files, path, defaultdict(list, files.tables)
        self.network = network = read_sbml(files.model)
        network.used_names |= {TIME, RUN}
        self.formula_names = {TIME: "t", **network.formula_names}
        self.target_names = dict(network.names)
        for row in self.tables["mapping"]:
            with add_error_prefix(row.location):
                if original := row.get("modelEntityId"):
                    alias = row.get_identifier("petabEntityId")
                    self.target_names[alias] = lookup_name(original, self.target_names, "in the model")
                    self.formula_names[alias] = self.formula_names[original]
        self.unknowns: dict[str, Any] = {}
        self.nominal: dict[str, float] = {}
        self.parameter_rows = self._read_parameters()
        self.input_columns: dict[str, dict[PeriodKey, float]] = {}  # input name -> value in each period
        self.dose_periods: dict[str, set[PeriodKey]] = defaultdict(set)  # dose column -> periods that begin with it

    def _register_target(self, identifier: str) -> str:
        """Return the model's name for an `identifier` that a table sets, and declare it if the model lacks it."""
        if identifier not in self.target_names:
            name = self.network.allocate_name(identifier)
            self.target_names[identifier] = self.formula_names[identifier] = name
            self.network.initial_values[name] = None
        if (name := self.target_names[identifier]) not in self.network.initial_values:
            raise InputError(f"'{identifier}' is set by a rule or by the parameter table, so this cannot set it too.")
        return name

    def _read_parameters(self) -> dict[str, Row]:
        """Record the fixed values and the unknowns of the parameter table, and return its rows by model name."""
        rows = index_rows(self.tables["parameter"], "parameterId")
        version, row_by_name = self.files.version, {}
        is_bayesian = any(row.get(get_prior_column(version)) for row in rows.values())
        event_targets = {name for event in self.network.events for name in event.assignments}
        states = self.network.right_hand_sides.keys() | event_targets
        for identifier, row in rows.items():
            with add_error_prefix(row.location):
                if (name := self._register_target(identifier)) in states:
                    raise InputError(f"'{identifier}' changes in time. Estimate a parameter that sets its start.")
                row_by_name[name] = row
                if not is_estimated(row):
                    self.network.initial_values[name] = format_number(row.get_number("nominalValue"))
                    continue
                del self.network.initial_values[name]
                self.unknowns[name] = build_parameter_entry(row, name, version, is_bayesian)
                if row.get("nominalValue"):
                    self.nominal[name] = row.get_number("nominalValue")
        return row_by_name

    def _translate_formula(self, text: str, local_names: Mapping[str, str] | None = None) -> str:
        names = {**self.formula_names, **local_names} if local_names else self.formula_names
        return translate_formula(text, lambda name: lookup_name(name, names, "in the model or in the parameter table"))

    def _read_conditions(self) -> dict[str, dict[str, str]]:
        """Return the formula that each condition assigns to each of its targets."""
        rows = self.tables["condition"]
        if self.files.version == 1:
            label_columns = ("conditionId", "conditionName", "")
            index_rows(rows, "conditionId")
            changes = [
                (row, name, name) for row in rows for name in row.cells if name not in label_columns and row.get(name)
            ]
        else:
            changes = [(row, row.get("targetId"), "targetValue") for row in rows]
        observable_text = " ".join(cell for row in self.tables["observable"] for cell in row.cells.values())
        # A condition may set a name that only observables use.
        observable_names = set(re.findall(r"\w+", observable_text, re.ASCII))
        conditions: dict[str, dict[str, str]] = {row.get("conditionId"): {} for row in rows}
        for row, target, _ in changes:
            with add_error_prefix(row.location):
                if target not in observable_names:
                    require_among(target, self.target_names, "in the model")
                if self._register_target(target) in self.parameter_rows:
                    raise InputError(f"'{target}' is in the parameter table, so a condition cannot set it too.")
        for row, target, column in changes:
            with add_error_prefix(row.location):
                condition = conditions[row.get_required("conditionId")]
                formula = self._translate_formula(row.get_required(column))
                _merge_changes(condition, {self.target_names[target]: formula})
        return conditions

    def _read_experiments(self) -> tuple[dict[str, Periods], list[str]]:
        """Return the runs, and the run of each measurement. Steady-state measurements have separate runs."""
        conditions, runs, measurement_runs = self._read_conditions(), {}, []
        experiments: dict[str, Periods] = {"": {0.0: {}}}
        for row in self.tables["experiment"]:
            with add_error_prefix(row.location):
                changes = lookup_name(row.get("conditionId"), {"": {}, **conditions}, "a condition")
                periods = experiments.setdefault(row.get_identifier("experimentId"), {})
                _merge_changes(periods.setdefault(row.get_number("time", [_PREEQUILIBRATION_TIME]), {}), changes)
        rows = self.tables["measurement"]
        condition_pairs = {(row.get("simulationConditionId"), row.get("preequilibrationConditionId")) for row in rows}
        preequilibration_counts = Counter(name for name, _ in condition_pairs)
        states = self.network.build_equations()
        for row in rows:
            with add_error_prefix(row.location):
                if self.files.version == 1:
                    name = row.get_required("simulationConditionId")
                    preequilibration_id = row.get("preequilibrationConditionId")
                    periods = {0.0: lookup_name(name, conditions, "a condition")}
                    if preequilibration_id:  # a parameter is reset to its default, and a state keeps its value
                        preequilibration = lookup_name(preequilibration_id, conditions, "a condition")
                        defaults = {
                            key: self.network.initial_values[key] or preequilibration[key]
                            for key in preequilibration
                            if key not in states
                        }
                        periods = {_PREEQUILIBRATION_TIME: preequilibration, 0.0: defaults | periods[0.0]}
                        if preequilibration_counts[name] > 1:
                            name += f" after {preequilibration_id}"
                else:
                    name = row.get("experimentId")
                    periods = lookup_name(name, experiments, "an experiment")
                if max(periods) == _PREEQUILIBRATION_TIME:
                    periods = {**periods, 0.0: {}}
                periods = dict(sorted(periods.items()))
                time = row.get_number("time", [math.inf])
                if time < _get_start_time(periods):
                    raise InputError(f"the time {time:g} is before its experiment starts. Correct one of them.")
                run_name = (name or "default") + (_STEADY_STATE_SUFFIX if time == math.inf else "")
                measurement_runs.append(run_name)
                runs[run_name] = periods
        if not runs:
            raise InputError(f"{self.path}: the problem has no measurements.")
        return runs, measurement_runs

    def _build_period_formula(
        self, name: str, texts: Mapping[PeriodKey, str | None], may_reuse_name: bool
    ) -> str | None:
        """Return one formula that equals `texts[period]` in each period, and add the inputs that it needs.

        If `may_reuse_name` and all of `texts` are numbers, the input is called `name`. A None gives None.
        """
        if None in texts.values():
            return None
        if len(set(texts.values())) == 1:
            return next(iter(texts.values()))
        numbers = {period: parse_number(str(text)) for period, text in texts.items()}
        formulas = dict.fromkeys(str(texts[period]) for period, number in numbers.items() if number is None)
        terms = []
        if any(numbers.values()):
            terms.append(name if may_reuse_name and not formulas else self.network.allocate_name(f"{name}_given"))
            self.input_columns[terms[0]] = {period: number or 0.0 for period, number in numbers.items()}
        for text in formulas:
            indicator = self.network.allocate_name(f"{name}_is_{text if text.isidentifier() else 'formula'}")
            self.input_columns[indicator] = {
                period: float(period_text == text) for period, period_text in texts.items()
            }
            terms.append(format_product(indicator, text))
        return format_sum(*terms)

    def _apply_conditions(self, runs: Mapping[str, Periods]) -> list[dict[str, Any]]:
        """Write the conditions' values into the network, and return the doses that set states in later periods."""
        network = self.network
        later_changes = [changes for run in runs.values() for changes in list(run.values())[1:]]
        targets = dict.fromkeys(name for run in runs.values() for changes in run.values() for name in changes)
        changed_names = {name for changes in later_changes for name in changes}
        defaults = dict(network.initial_values)
        network.initial_values |= {name: "0" for name in targets if all(name in run[min(run)] for run in runs.values())}
        # A value that is computed once from time-dependent names must be stored, so it becomes a state.
        varying_names = changed_names if self.files.version == 2 else set()
        time_dependent = {"t", *network.build_equations(), *varying_names}
        assignments = [
            (name, text) for run in runs.values() for changes in run.values() for name, text in changes.items()
        ]
        stored_names = {name for name, text in assignments if network.find_dependencies([text]) & time_dependent}
        later_dependencies = network.find_dependencies(text for changes in later_changes for text in changes.values())
        stored_names |= changed_names if network.events else later_dependencies & varying_names
        network.right_hand_sides = network.build_equations(varying_names) | {
            name: network.right_hand_sides.get(name, "0") for name in sorted(stored_names)
        }
        doses: dict[tuple[str, str], dict[str, Any]] = {}
        for name in targets:
            values: dict[PeriodKey, str | None] = {}
            for run_name, run in runs.items():
                value = defaults[name]
                for time, changes in run.items():
                    if name not in network.right_hand_sides or time == min(run):
                        value = changes.get(name, value)
                    elif name in changes:
                        if (key := (name, changes[name])) not in doses:
                            column = network.allocate_name(f"set_{name}")
                            doses[key] = {"state": name, "column": column, "value": key[1], "sampled": "after"}
                        self.dose_periods[doses[key]["column"]].add((run_name, time))
                    values[run_name, time] = value
            network.initial_values[name] = self._build_period_formula(
                name, values, name not in network.right_hand_sides
            )
            if name in self.input_columns:
                del network.initial_values[name]
        return list(doses.values())

    def _build_steady_section(
        self, runs: Mapping[str, Periods]
    ) -> tuple[dict[str, Any], dict[str, Mapping[str, float]]]:
        """Return the section [steady], and the value in each run of the columns that it names."""
        run_columns: dict[str, Mapping[str, float]] = {}

        def add_column(base_name: str, values: Mapping[str, float]) -> str:
            name = self.network.allocate_name(base_name)
            run_columns[name] = values
            return name

        section: dict[str, Any] = {}
        preequilibrated_runs = [name for name, run in runs.items() if _PREEQUILIBRATION_TIME in run]
        steady_state_runs = [name for name in runs if name.endswith(_STEADY_STATE_SUFFIX)]
        for key, selected_runs in (("start", preequilibrated_runs), ("end", steady_state_runs)):
            if len(selected_runs) == len(runs):
                section[key] = True
            elif selected_runs:
                section[key] = add_column(f"steady_{key}", {name: float(name in selected_runs) for name in runs})
        if preequilibrated_runs:
            for name, values in self.input_columns.items():
                value_by_run = {run: values.get((run, _PREEQUILIBRATION_TIME), 0.0) for run in runs}
                first, *others = {value_by_run[run] for run in preequilibrated_runs}
                value = add_column(f"{name}_at_rest", value_by_run) if others else first
                section.setdefault("inputs", {})[name] = value
        return section, run_columns

    def build_translation(self) -> Translation:
        network = self.network
        runs, measurement_runs = self._read_experiments()
        doses = self._apply_conditions(runs)
        noise, cells = translate_observables(self.files, network, self._translate_formula)
        start_times = {name: _get_start_time(run) for name, run in runs.items()}
        if network.events and any(
            _PREEQUILIBRATION_TIME in run or name.endswith(_STEADY_STATE_SUFFIX) for name, run in runs.items()
        ):
            raise InputError(f"{self.path}: events together with a steady state are not supported.")
        extra_formulas = [*noise, *(entry["sd"] for entry in noise.values()), *(dose["value"] for dose in doses)]
        with add_error_prefix(str(self.files.model)):
            document = network.build_document(
                self.unknowns, self.input_columns, set(start_times.values()), extra_formulas
            )
            input_values = [
                {name: values[run, time] for name, values in self.input_columns.items()}
                for run in runs
                for time in runs[run]
            ]
            network.check_cutoffs(self.unknowns, input_values, [(dose["state"], dose["value"]) for dose in doses])
        steady, run_columns = self._build_steady_section(runs)
        document |= {
            "inputs": {name: {"column": name} for name in self.input_columns},
            "steady": steady,
            "observe": {name: name for name in noise},
            "noise": noise,
            "doses": [*doses, *document.pop("doses")],
        }
        unused_names = [name for name in self.unknowns if name not in document["parameters"]]
        notes = []
        if unused_names:
            notes.append(f"No measurement depends on {', '.join(unused_names)}, so the fit leaves that out.")
        frame = self._build_frame(runs, measurement_runs, cells, run_columns)
        document = {section: entries for section, entries in document.items() if entries}
        return Translation(document, frame, self.files.paths, self.parameter_rows, self.nominal, tuple(notes))

    def _build_frame(
        self,
        runs: Mapping[str, Periods],
        measurement_runs: Sequence[str],
        cells: Sequence[Mapping[str, float]],
        run_columns: Mapping[str, Mapping[str, float]],
    ) -> pd.DataFrame:
        """Return the table: a row for each period start and each measurement time, and further rows for replicates."""
        rows: dict[str, dict[tuple[float, int], dict[str, float]]] = {name: defaultdict(dict) for name in runs}
        replicate_counts: Counter[tuple[str, float, str]] = Counter()
        for row, run, measurement_cells in zip(self.tables["measurement"], measurement_runs, cells, strict=True):
            time = max(runs[run]) if row.get_number("time", [math.inf]) == math.inf else row.get_number("time")
            key = run, time, list(measurement_cells)[-1]
            rows[run][time, replicate_counts[key]] |= measurement_cells
            replicate_counts[key] += 1
        records = []
        for run, run_rows in rows.items():
            end_time = max(run_rows)[0]
            for time in runs[run]:
                if _PREEQUILIBRATION_TIME < time <= end_time:
                    run_rows[time, 0] |= {
                        column: 1.0 for column, periods in self.dose_periods.items() if (run, time) in periods
                    }
            for (time, _), row_cells in sorted(run_rows.items()):
                period = max(start for start in runs[run] if start <= time)
                input_cells = {name: values[run, period] for name, values in self.input_columns.items()}
                input_cells |= {name: values[run] for name, values in run_columns.items()}
                records.append({RUN: run, TIME: time, **input_cells, **row_cells})
        measured_columns = [name for measurement_cells in cells for name in measurement_cells]
        names = dict.fromkeys([RUN, TIME, *self.input_columns, *run_columns, *self.dose_periods, *measured_columns])
        check_size(str(self.path), len(records), len(names))
        return pd.DataFrame(records, columns=list(names))


def _merge_changes(changes: dict[str, str], new_changes: Mapping[str, str]) -> None:
    if duplicates := changes.keys() & new_changes.keys():
        raise InputError(f"'{min(duplicates)}' is set twice at the same time. Keep one value.")
    changes |= new_changes
