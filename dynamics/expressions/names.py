"""Identifiers for the user's names that are safe in formulas and in generated code."""

from __future__ import annotations

import itertools
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable

from dynamics.expressions.parsing import UNARY_FUNCTIONS, VARIADIC_FUNCTIONS

# SymPy's parser wraps numbers and names in the last three.
_RESERVED_NAMES = {
    *UNARY_FUNCTIONS,
    *VARIADIC_FUNCTIONS,
    "Abs",
    "Min",
    "Max",
    "Heaviside",
    "t",
    "Float",
    "Integer",
    "Symbol",
}


def make_safe_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of the user's `names` to a distinct identifier that Python and SymPy parse as a plain symbol."""
    names = list(dict.fromkeys(names))
    used_names = {name for name in names if _is_safe_name(name)}
    safe_names = {}
    for name in names:
        safe_name = name
        if not _is_safe_name(name):
            safe_name = _sanitize_name(name)
            while safe_name in used_names or not _is_safe_name(safe_name):
                safe_name += "_"
            used_names.add(safe_name)
        safe_names[name] = safe_name
    return safe_names


def _sanitize_name(name: str) -> str:
    """Return `name` as an identifier, with `_dot` for a prime and an underscore for other invalid characters."""
    normalized = unicodedata.normalize("NFKC", name).replace("'", "_dot")
    replaced = "".join(character if f"x{character}".isidentifier() else "_" for character in normalized)
    stripped = re.sub("_+", "_", replaced).strip("_")
    return stripped if stripped.isidentifier() else f"x_{stripped}"


def _is_safe_name(name: str) -> bool:
    is_plain_identifier = name.isidentifier() and unicodedata.is_normalized("NFKC", name) and not name.startswith("_")
    return is_plain_identifier and not keyword.iskeyword(name) and name not in _RESERVED_NAMES


def make_unused_name(base_name: str, used_names: Collection[str]) -> str:
    """Return the first of `base_name`, `base_name_2`, ... that is neither in `used_names` nor `t`."""
    candidates = itertools.chain([base_name], (f"{base_name}_{suffix}" for suffix in itertools.count(2)))
    return next(name for name in candidates if name not in used_names and name != "t")
