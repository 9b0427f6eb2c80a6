"""The measured series of a model: which column measures what, and which of its values are used."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp

from dynamics.errors import InputError, add_error_prefix, suggest_name
from dynamics.expressions import TIME, compile_array_function, find_names, parse_formula
from dynamics.models.counts import compute_increases, compute_interval_lengths
from dynamics.models.definition import Model, Observation
from dynamics.models.experiments import build_experiments
from dynamics.models.records import find_placeholder_rows
from dynamics.observation.series import detect_censored_values
from dynamics.observation.specification import NoiseChoice

if TYPE_CHECKING:  # pandas is slow to load, and an export does not need it
    from dynamics.table import Table


@dataclass(frozen=True)
class Counting:
    """The intervals that the values of a series cover. Each array has one element per table row."""

    is_boundary: np.ndarray  # whether the series' counters reset just after this row
    interval_lengths: np.ndarray  # NaN where no interval of the model ends
    is_excluded: np.ndarray  # whether the row held a nonzero first count, whose interval has no known start


@dataclass(frozen=True)
class Series:
    """One measured quantity."""

    name: str  # the model side, as text
    label: str  # the table side, as text
    formula: sp.Expr
    values: np.ndarray  # at the table's rows; NaN where blank
    noise: NoiseChoice
    dropped: np.ndarray  # rows left blank because a revision made their count negative
    is_censored: np.ndarray  # whether each value is only a detection limit
    sds: np.ndarray | None  # each value's standard deviation, if the user gave them
    counting: Counting | None = None  # None unless `formula` holds increase(...)

    def with_derived_values(self, values: np.ndarray) -> Series:
        """Return the series with values that were computed from its own, and so are neither counts nor limits."""
        noise = self.noise if self.noise.is_additive_gaussian else NoiseChoice()
        return replace(
            self, values=values, noise=noise, is_censored=np.zeros(len(values), bool), sds=None, counting=None
        )


def build_series(model: Model, table: Table) -> tuple[Series, ...]:
    """Return the series that `[observe]` lists, then each other state that has a column of its own name."""
    observe = dict(model.observe)
    used = {table.resolve(spec.column) for spec in model.inputs.values()}
    used |= {table.resolve(column) for noise in model.noise.values() for _, column in noise.columns}
    used |= {
        table.resolve(name)
        for observation in observe.values()
        for name in (observation.table_side, *find_names(observation.table_side))
    }
    listed = {*(observation.model_side for observation in observe.values()), *map(sp.Symbol, model.counters)}
    states = {model.symbols[state]: sp.Symbol(state) for state in model.states if sp.Symbol(state) not in listed}
    for name in sorted(states, key=lambda name: name not in table.names):  # s must not take the column of S
        if (column := table.resolve(name)) is not None and column not in used:
            observe[name] = Observation(states[name], column)
            used.add(column)
    unused_columns = [column for column in table.numeric_names if column not in used]
    unmatched_states = [] if model.observe else [name for name in states if name not in observe and "'" not in name]
    for name in unmatched_states:
        if close := get_close_matches(name, unused_columns, n=1, cutoff=0.7):
            raise InputError(
                f"{table.source} has no column '{name}' for that state. Did you mean '{close[0]}'? Rename one of them, "
                f'or add {name} = "{close[0]}" under [observe]. If it is not measured, list there what is.'
            )
    if not observe:
        raise InputError(
            f"{table.source} has no column named like a state ({', '.join(states)}); "
            f"it has {', '.join(unused_columns)}. "
            f'In {model.source}, say what is measured under [observe], as in {next(iter(states))} = "column name".'
        )
    for name in model.noise:
        if name != "all" and name not in observe:
            raise InputError(
                f"{model.source}: [noise] '{name}' is not measured.{suggest_name(name, [*observe, 'all'])}"
            )
    order = [*model.observe, *(name for name in states if name in observe and name not in model.observe)]
    return tuple(_build_observed_series(model, table, name, observe[name]) for name in order)


def _build_observed_series(model: Model, table: Table, name: str, observation: Observation) -> Series:
    text = observation.table_side
    noise = model.get_noise_choice(name)
    is_counted = observation.model_side.has(*map(sp.Symbol, model.counters))
    with add_error_prefix(f"{model.source}: [observe] {name}") if name in model.observe else nullcontext():
        if censored_column := table.get_censored_column(text):
            values, is_censored = censored_column
            is_boundary = ~np.isnan(values)
        else:
            values, is_boundary = _evaluate_table_side(table, text, is_counted)
            is_censored = np.zeros(len(values), bool)
    if (is_placeholder := find_placeholder_rows(model, table, text)).any():
        values, is_censored = np.where(is_placeholder, np.nan, values), is_censored & ~is_placeholder
    counting = None
    if is_counted:
        is_boundary = is_boundary & ~is_placeholder
        lengths = compute_interval_lengths(table, build_experiments(model, table), is_boundary)
        is_covered = ~np.isnan(lengths)
        counting = Counting(is_boundary, lengths, is_excluded=(np.abs(values) > 0) & ~is_covered)
        values, is_censored = np.where(is_covered, values, np.nan), is_censored & is_covered
    if np.isnan(values).all():
        raise InputError(f"{table.source}: '{text}' has no numbers. Fill it in, or remove the column.")
    dropped = np.flatnonzero(values < 0) if noise.distribution.is_count else np.empty(0, int)
    if len(dropped) <= 0.1 * len(values):
        values = np.where(np.isin(np.arange(len(values)), dropped), np.nan, values)
    is_logarithmic = noise.stated is not None and noise.distribution.is_logarithmic
    is_non_negative = noise.distribution.is_count or noise.distribution.is_logarithmic
    is_impossible = values <= 0 if is_logarithmic else (values < 0) & is_non_negative
    if is_impossible.any():
        row = is_impossible.argmax()
        raise InputError(
            f"{table.source}: '{text}' is {values[row]:g} at time {table.times[row]:g}, which "
            f"{noise.kind} noise cannot give. Correct or blank that cell, or choose another kind under [noise]."
        )
    if not noise.distribution.is_gaussian and is_censored.any():
        raise InputError(f"{table.source}: '{text}' has values below a limit, which {noise.kind} noise cannot take.")
    if (is_censored | np.isnan(values)).all():
        raise InputError(f"{table.source}: every value of '{text}' is below a limit. Leave the column out.")
    if noise.is_selectable and not is_censored.any():
        is_censored = detect_censored_values(values, np.diff(table.run_index, prepend=-1) != 0)
    sds = _read_sds(model, table, name, noise.sd, values)
    return Series(name, text, observation.model_side, values, noise, dropped, is_censored, sds, counting)


def _read_sds(
    model: Model, table: Table, name: str, stated_sd: float | str | None, values: np.ndarray
) -> np.ndarray | None:
    if not isinstance(stated_sd, str):
        return None if stated_sd is None else np.full(len(values), stated_sd)
    with add_error_prefix(f"{model.source}: [noise] {name}"):
        sds, _ = _evaluate_table_side(table, stated_sd, is_counted=False)
    if (is_invalid := ~(sds > 0) & ~np.isnan(values)).any():
        row = is_invalid.argmax()
        raise InputError(
            f"{table.source}: '{stated_sd}' is not a positive number at time {table.times[row]:g}, where {name} has a "
            "value. Give its standard deviation, or blank the value."
        )
    return sds


def _evaluate_table_side(table: Table, text: str, is_counted: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of a column or a formula of columns, and the rows at which a counting interval ends.

    `is_counted` says that the model side holds increase(...). Only then may a difference span blank rows.
    """
    if table.resolve(text) is not None or not set(text) & set("+-*/^(`"):
        return table.column(text), ~np.isnan(table.column(text))
    names = [name for name in find_names(text) if name not in ("t", "pi") or name in table.names]
    columns = [table.column(name) for name in names]
    symbols = [sp.Dummy() for _ in names]
    all_rows = np.ones(len(table.times), bool)
    boundary_masks = []

    def evaluate_formula(formula: sp.Expr) -> np.ndarray:
        return compile_array_function([TIME, *symbols], [formula])(table.times, *columns)[0]

    def compute_increase(total: sp.Expr, *others: sp.Expr) -> sp.Expr:
        if others:
            raise InputError("increase(...) takes one column, or one formula of columns.")
        totals = evaluate_formula(total)
        boundary_masks.append(np.isfinite(totals) if is_counted else all_rows)
        columns.append(compute_increases(table, totals, boundary_masks[-1]))
        symbols.append(sp.Dummy())
        return symbols[-1]

    def mark_per_row(count: sp.Expr, *others: sp.Expr) -> sp.Expr:
        if others:
            raise InputError("per_row(...) takes one column, or one formula of columns.")
        boundary_masks.append(all_rows)
        return count

    functions = {"increase": compute_increase, "per_row": mark_per_row}
    values = evaluate_formula(parse_formula(text, dict(zip(names, symbols, strict=True)), functions=functions))
    values = np.where(np.isfinite(values), values, np.nan)
    if not boundary_masks:
        return values, ~np.isnan(values)
    mismatched_rows = np.flatnonzero(np.any(boundary_masks, axis=0) != np.all(boundary_masks, axis=0))
    if len(mismatched_rows):
        time = table.times[mismatched_rows[0]]
        raise InputError(
            f"the parts of '{text}' cover different intervals, since a total is blank at time {time:g}. "
            "Put the whole formula inside one increase(...)."
        )
    return values, boundary_masks[0]
