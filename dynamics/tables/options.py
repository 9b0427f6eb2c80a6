"""The options that control how a table is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from dynamics.errors import InputError

# Jobs derive these from the model, so messages do not list them.
_INTERNAL_OPTIONS = ("requested_names", "dose_columns", "space")


class OptionError(InputError, TypeError):
    """An unexpected keyword argument to a job. It is a TypeError too, as for any Python function."""


@dataclass(frozen=True)
class ReadOptions:
    """The normalised keyword arguments of every job that reads a table."""

    time: str | None = None  # the name of the time column
    run: tuple[str, ...] = ()  # the columns that together label a run, or ("none",)
    every: float | None = None  # the time step between rows, if there is no time column
    columns: tuple[str, ...] = ()  # the column names, which replace any header
    where: tuple[tuple[str, str], ...] = ()  # (column name, value) pairs
    since: Any = None
    until: Any = None
    requested_names: tuple[str, ...] = ()  # the columns that the job will access, which pivoting must not remove
    dose_columns: tuple[str, ...] = ()  # the model's columns of dose amounts
    space: str | None = None  # the column of spatial positions, which distinguishes the rows at one time

    @classmethod
    def from_keywords(
        cls, *, time: Any = None, run: Any = None, columns: Any = None, where: Any = None, **other_keywords: Any
    ) -> ReadOptions:
        """Validate and normalise the keyword arguments as users write them."""
        public_names = [field.name for field in fields(cls) if field.name not in _INTERNAL_OPTIONS]
        if unknown_names := other_keywords.keys() - {*public_names, *_INTERNAL_OPTIONS}:
            raise OptionError(
                f"This job has no option {min(unknown_names)!r} "
                f"(those for reading a table are {', '.join(public_names)})"
            )
        column_names = to_string_list(columns.split(",") if isinstance(columns, str) else columns)
        options = cls(
            time=None if time is None else str(time),
            run=tuple(filter(None, to_string_list(run))),
            columns=tuple(name.strip() for name in column_names),
            where=_parse_where(where),
            **other_keywords,
        )
        if options.every is not None and not (isinstance(options.every, Real) and 0 < options.every < math.inf):
            raise InputError(f"--every must be a positive number, not {options.every!r}.")
        return options

    @property
    def min_values_per_row(self) -> int:
        """The minimum count of numbers or dates in a data row: a time and a value, or with `every` only a value."""
        return 1 if self.every else 2


def _parse_where(where: Any) -> tuple[tuple[str, str], ...]:
    """Return (column name, value) pairs from a mapping to values, or from strings of the form COLUMN=VALUE."""
    if isinstance(where, Mapping):
        pairs = [(str(name), value) for name, values in where.items() for value in to_string_list(values) or [""]]
    else:
        pairs = [condition.partition("=")[::2] for condition in to_string_list(where)]
    if not all(name.strip() and value.strip() for name, value in pairs):
        raise InputError("--where takes a column and a value, as in --where well=A1.")
    return tuple(pairs)


def to_string_list(value: Any) -> list[str]:
    """Return None, a scalar or an iterable as a list of strings. A string counts as a scalar."""
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [str(value)]
    return [str(element) for element in value]
