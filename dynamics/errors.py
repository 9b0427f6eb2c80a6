"""The two exception types whose messages are shown to users, and helpers that compose those messages."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_LISTED_OPTIONS = 20
_MAX_QUOTED_LENGTH = 60  # characters


class InputError(ValueError):
    """The table, the model or an option is invalid. The message gives the location and the fix."""


class FitError(RuntimeError):
    """The input is valid, but no usable fit exists. The message gives the cause."""


@contextmanager
def add_error_prefix(location: str) -> Iterator[None]:
    """Prepend `location` to the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def suggest_name(name: str, options: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the element of `options` closest to `name`, or "" if none is similar."""
    options_by_lower_case = {option.lower(): option for option in options}
    matches = get_close_matches(name.lower(), options_by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean '{options_by_lower_case[matches[0]]}'?" if matches else ""


def require_among(name: str, options: Collection[str], description: str) -> None:
    """Raise InputError("'`name`' is not `description`. ...") unless `name` is in `options`."""
    if name in options:
        return
    truncated_name = name[:_MAX_QUOTED_LENGTH]
    message = f"'{truncated_name}' is not {description}.{suggest_name(truncated_name, options)}"
    if 0 < len(options) <= _MAX_LISTED_OPTIONS:
        message += f" Use one of: {', '.join(filter(None, options))}."
    raise InputError(message)
