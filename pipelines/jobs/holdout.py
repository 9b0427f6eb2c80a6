"""`--holdout`: splitting a table into training and held-out rows, and predicting the held-out ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from dynamics.errors import InputError, suggest_name
from dynamics.models.definition import Model
from dynamics.models.problem import Problem
from dynamics.results.record import Record
from dynamics.table import MIN_TIME_COUNT, Table

HoldoutRule = float | str | Sequence[str] | None


@dataclass(frozen=True)
class HoldoutSplit:
    full_table: Table
    is_held_out: np.ndarray  # boolean, shape (row_count,)
    description: str  # of the held-out rows, such as "the last 20% of each run"

    @property
    def training_table(self) -> Table:
        """The rows that are not held out."""
        return self.full_table.take(~self.is_held_out) if self.is_held_out.any() else self.full_table

    def add_predictions(self, record: Record, model: Model) -> Record:
        """Return `record` with its predictions of the held-out rows. `model` maps the columns to observables."""
        if not self.is_held_out.any() or record.system is None or not record.is_usable:
            return record
        from dynamics.simulation.held_out import with_predictions  # loads SciPy, which would delay input errors

        problem = Problem.from_table(model, self.full_table)
        formula_record = with_predictions(record, record.system, problem, self.is_held_out, self.description)
        if not (record.system.network and formula_record.system):
            return formula_record
        network_record = with_predictions(record, record.system.network, problem, self.is_held_out, self.description)
        notes = (*network_record.notes, "The held-out rows are predicted by the network, and not by the formula.")
        system = replace(formula_record.system, network=network_record.system)
        return replace(network_record, system=system, notes=notes)


def split_holdout(table: Table, rule: HoldoutRule) -> HoldoutSplit:
    """Split `table` by `rule`: a fraction of each run's time span (0.2 or "20%"), "after=TIME", or names of runs.

    A sequence of rules holds out the union of their rows.
    """
    rules = [] if rule is None else [rule] if isinstance(rule, str | Real) else rule
    is_held_out = np.zeros(len(table.times), bool)
    descriptions = []
    for single_rule in rules:  # type: ignore[union-attr]
        row_mask, description = _select_held_out_rows(table, single_rule)
        is_held_out |= row_mask
        descriptions.append(description)
    description = " and ".join(descriptions)
    if descriptions:
        if not is_held_out.any():
            raise InputError(f"{table.source} has no rows in {description}, so nothing would be held out.")
        if len(np.unique(table.times[~is_held_out])) < min(MIN_TIME_COUNT, len(np.unique(table.times))):
            raise InputError(f"Without {description}, {table.source} has too few rows to fit. Hold out less.")
    return HoldoutSplit(table, is_held_out, description)


def _select_held_out_rows(table: Table, rule: float | str) -> tuple[np.ndarray, str]:
    """Return the mask of the rows that one `rule` holds out, and their description."""
    text = str(rule).strip()
    run_names = [text] if text in table.run_names else [name.strip() for name in text.split(",")]
    if not isinstance(rule, float) and set(run_names) <= set(table.run_names):
        row_mask = np.isin(table.run_index, [table.run_names.index(name) for name in run_names])
        return row_mask, f"{'runs' if len(run_names) > 1 else 'run'} {', '.join(run_names)}"
    if match := re.fullmatch(r"after[= :]\s*(.+)", text, re.IGNORECASE):
        cutoff: float | str = match[1]
        with suppress(ValueError):
            cutoff = float(cutoff)
        return table.times > table.parse_time(cutoff), f"the time after {match[1]}"
    with suppress(ValueError):
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < fraction < 1:
            run_offsets = np.searchsorted(table.run_index, np.arange(len(table.run_names) + 1))
            start_times, end_times = table.times[run_offsets[:-1]], table.times[run_offsets[1:] - 1]
            cutoff_times = end_times - (fraction - 1e-9) * (end_times - start_times)
            return table.times > cutoff_times[table.run_index], f"the last {100 * fraction:g}% of each run"
    unknown_name = next((name for name in run_names if name not in table.run_names), text)
    raise InputError(
        f"Cannot hold out {text!r}.{suggest_name(unknown_name, table.run_names)} "
        "Give a share such as 20%, a time such as after=12, or the name of a run."
    )
