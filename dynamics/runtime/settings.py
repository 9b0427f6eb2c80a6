"""Validation of training settings. Each error names the setting, its allowed values and the value given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real

from dynamics.errors import InputError, suggest_name


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    if not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        raise InputError(f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggest_name(str(value), choices)}"
        )


def check_device(device: str) -> None:
    if device == "cpu":
        return
    import torch  # slow to import, so only for a device that may be unavailable

    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError) as error:  # a build without CUDA raises AssertionError
        reason = str(error).splitlines()[0]
        raise InputError(f"The device {device!r} cannot compute in float64 here ({reason}). Use 'cpu'.") from None
