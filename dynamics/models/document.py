"""Normalisation of a model document: plain data, lower-case section names and first-order equations."""

from __future__ import annotations

import datetime
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import sympy as sp

from dynamics.errors import InputError, require_among
from dynamics.expressions import format_formula

_SECTIONS = (
    "equations",
    "reactions",
    "terms",
    "parameters",
    "initial",
    "observe",
    "noise",
    "inputs",
    "doses",
    "steady",
)
_EQUATION_CLASS_SECTIONS = ("history", "order", "process_noise", "space", "boundary")


def convert_to_plain_data(value: Any) -> Any:
    """Return `value` as strings, numbers, lists and dicts only, so that the model can be saved as it was given."""
    if isinstance(value, Mapping):
        return {str(key).strip(): convert_to_plain_data(entry) for key, entry in value.items()}
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [convert_to_plain_data(entry) for entry in value]
    if isinstance(value, sp.Basic):
        return format_formula(value.xreplace({symbol: sp.Symbol(f"`{symbol}`") for symbol in value.free_symbols}))
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, bool | int | str):
        return value
    return float(value) if isinstance(value, numbers.Real) else repr(value)


def normalize_sections(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sections by lower-case name. Raise InputError for one that is unknown, repeated or mistyped."""
    sections = {}
    for key, content in document.items():
        section = key.lower()
        require_among(section, (*_SECTIONS, *_EQUATION_CLASS_SECTIONS), "a section")
        if section in sections or not isinstance(content, list if section == "doses" else dict):
            header = "[[doses]]" if section == "doses" else f"[{section}] once,"
            raise InputError(f"write {header} above its entries.")
        sections[section] = content
    return sections


def reduce_to_first_order(equations: Mapping[str, Any]) -> dict[str, Any]:
    """Return the right-hand side of each state. `x'' = f` becomes two states, x and x'."""
    right_hand_sides: dict[str, Any] = {}
    for key, formula in equations.items():
        if leibniz_match := re.fullmatch(r"d\s*(.+?)\s*/\s*dt", key):
            key = leibniz_match[1]
        name = key.rstrip("'")
        if name in right_hand_sides:
            raise InputError(f"'{name}' has two equations. Keep one.")
        equation_order = max(len(key) - len(name), 1)
        states = [name + "'" * order for order in range(equation_order)]
        derivatives = [*(f"`{state}`" for state in states[1:]), formula]
        right_hand_sides |= dict(zip(states, derivatives, strict=True))
    return right_hand_sides
