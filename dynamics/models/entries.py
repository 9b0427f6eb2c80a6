"""The schema of a model file: the options of each entry, and the type of each option."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from dynamics.errors import InputError, require_among
from dynamics.observation.specification import STATED_KINDS


class OptionType(NamedTuple):
    type: Any
    description: str  # completes the error message "min must be ..."


def _build_choice_type(*choices: str) -> OptionType:
    return OptionType(Literal[choices], " or ".join(f'"{choice}"' for choice in choices))


_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_TimeOrDate = int | _Finite | str
_SingleEntryDict = Annotated[dict, msgspec.Meta(min_length=1, max_length=1)]

TIME_OR_DATE = OptionType(_TimeOrDate, "a time or a date")
STEADY_VALUE = OptionType(bool | _Finite | str, "true, a number, or a column in quotes")
RATE_CONSTANT = OptionType(int | _Finite | str, "a number, or a name or a formula in quotes")
_NUMBER = OptionType(_Finite, "a finite number")
_BOUND = OptionType(float, "a number")
_NAME = OptionType(int | float | str, "a name in quotes")
_FORMULA = OptionType(int | float | str, "a number, or a formula in quotes")
_NOISE_SD = OptionType(_Positive | str, "a positive number, or a column or a formula in quotes")
_POSITIVE_OR_COLUMN = OptionType(_Positive | str, "a positive number, or a column in quotes")

PARAMETER = {
    "min": _BOUND,
    "max": _BOUND,
    "varying": OptionType(bool, "true or false, without quotes"),
    "per_run": OptionType(bool | Literal["random"], 'true or false, without quotes, or "random"'),
    "form": _FORMULA,
    "guess": _NUMBER,
    "prior": OptionType(_SingleEntryDict, "{ normal = [mean, sd] } or { lognormal = [median, sd of the log] }"),
    "scale": _build_choice_type("log", "linear"),
}
PRIOR = {
    "normal": OptionType(tuple[_Finite, _Positive], "the prior's [mean, sd], with the sd above zero"),
    "lognormal": OptionType(tuple[_Positive, _Positive], "the prior's [median, sd of the log], both above zero"),
    "log_density": _FORMULA,
}
REACTION = {"rate": _FORMULA}
NOISE = {"sd": _NOISE_SD, "kind": _build_choice_type(*STATED_KINDS)}
INPUT = {"column": _NAME, "between": _build_choice_type("hold", "linear")}
DOSE = {
    "state": _NAME,
    "at": OptionType(_TimeOrDate | list[_TimeOrDate], "a time or a date, or a list of them"),
    "amount": _FORMULA,
    "value": _FORMULA,
    "column": _NAME,
    "rate": _POSITIVE_OR_COLUMN,
    "duration": _POSITIVE_OR_COLUMN,
    "factor": _FORMULA,
    "cmt": _NUMBER,
    "adm": _NUMBER,
    "sampled": _build_choice_type("before", "after"),
}
STEADY = {
    "start": STEADY_VALUE,
    "end": STEADY_VALUE,
    "inputs": OptionType(dict, "{ NAME = 0 }, with a number or a column for each"),
}
SPACE = {"column": _NAME, "min": _NUMBER, "max": _NUMBER}


def validate_option(key: str, value: Any, option_type: OptionType) -> Any:
    """Return `value` converted to `option_type`, or raise an InputError that names `key`."""
    try:
        return msgspec.convert(value, option_type.type)
    except msgspec.ValidationError:
        raise InputError(f"{key} must be {option_type.description}, not {value!r}.") from None


def validate_options(
    entry: Mapping[str, Any], option_types: Mapping[str, OptionType], key_description: str = "an option"
) -> dict[str, Any]:
    """Return the validated options of `entry`. `key_description` describes a key in the error for an unknown one."""
    for key in entry:
        require_among(key, option_types, key_description)
    return {key: validate_option(key, value, option_types[key]) for key, value in entry.items()}


def check_dose_options(options: Mapping[str, Any]) -> None:
    """Raise InputError unless the keys of a [[doses]] entry are a valid combination."""
    valid_key_sets = ({"at", "amount"}, {"at", "value"}, {"column"}, {"column", "value"})
    if "state" not in options or options.keys() & {"at", "amount", "value", "column"} not in valid_key_sets:
        raise InputError("a dose has exactly these entries: state, at and amount; or state and column.")
    if len(options.keys() & {"rate", "duration", "value"}) > 1:
        raise InputError("give only one of rate, duration and value.")
    if "column" not in options and options.keys() & {"cmt", "adm"}:
        raise InputError("cmt and adm select rows of the table, so they need a column.")
