"""Parse the units in column names, as in `II (weeks)`, `RATE [mg/min]`, `Time_h` and `Hours`."""

from __future__ import annotations

import re
import unicodedata

_TIME_UNIT_PATTERNS = {
    "ms": "ms|msecs?|milliseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "days": "d|days?",
    "weeks": "wks?|weeks?",
    "months": "mos?|months?",
    "years": "y|yrs?|years?",
}
# Months and years have no fixed length.
SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86_400, "weeks": 604_800}
_TIME_UNIT = "|".join(_TIME_UNIT_PATTERNS.values())
_MASS_UNIT = "[kmμunp]?(?:g|mol)|mcg"


def parse_time_unit(text: str) -> str | None:
    """Return the canonical name of the time unit `text`, or None if it is not one."""
    for unit, pattern in _TIME_UNIT_PATTERNS.items():
        if re.fullmatch(rf"(?:in )?(?:{pattern})\.?", text.strip(), re.IGNORECASE):
            return unit
    return None


def split_unit(column_name: str) -> tuple[str, str]:
    """Return the name without its unit, and the unit or "". Outside brackets, the unit must end in a time unit."""
    name = unicodedata.normalize("NFKC", column_name).strip()
    match = re.fullmatch(r"(.+?) *[(\[](.*)[)\]]", name) or re.fullmatch(
        rf"(.+?)[ _./]+((?:in |(?:{_MASS_UNIT})(?:[ _/]|[ _]per[ _]))?(?:{_TIME_UNIT}))", name, re.IGNORECASE
    )
    return (match[1], match[2].strip()) if match else (name, "")


def find_time_column_unit(column_name: str) -> str | None:
    """Return the time unit in a name such as `Time (h)`, `Time_h`, `Hours` or `Days after dose`."""
    stem, unit = split_unit(column_name)
    if re.search(r"(?:^|[ _])of$", stem, re.IGNORECASE):  # a time of day does not count days
        return None
    return parse_time_unit(unit) or parse_time_unit(re.split(r"[ _](?=[^\W\d])", unit or stem)[0])


def split_rate_unit(unit: str) -> tuple[str, str]:
    """Return the amount unit and the time unit of `mg/kg/h`, `mg per hour`, `mg_h` or `mg h-1`."""
    match = re.fullmatch(r"(.*)(?:/|(?:^|[ _])per[ _])(.+)", unit) or re.fullmatch(
        r"(.*?)[ _·*.]?([^\W\d_]+)(?:\^?[-−]1)?", unit
    )
    return (match[1], match[2]) if match else (unit, "")


def normalize_amount_unit(unit: str) -> str:
    return re.sub(r"^(?:μ|mc)", "u", unit.replace(" ", "").casefold())
