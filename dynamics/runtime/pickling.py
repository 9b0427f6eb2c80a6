"""What an object sends to a worker process."""

from __future__ import annotations

from functools import cached_property
from typing import Any


def get_uncached_attributes(instance: object) -> dict[str, Any]:
    """Return the state of `instance` without its cached properties, which the receiver computes again."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }
