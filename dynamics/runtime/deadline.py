"""The time budget of a job. Callers always hold their best result so far, so a timeout only has to stop them."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dynamics.errors import InputError


class _DeadlineExceededError(Exception):
    pass


class Deadline:
    """A time limit of `budget` seconds from now, or no limit if `budget` is None.

    `stopped` becomes True once a timeout or Ctrl-C has interrupted a `stop_on_timeout` block.
    """

    def __init__(self, budget: float | None = None):
        if budget is not None and not budget >= 0:
            raise InputError(f"budget must be a number of seconds, not {budget!r}.")
        self._start_time = time.monotonic()
        self._expiry_time = math.inf if budget is None else self._start_time + budget
        self.stopped = False

    def __reduce__(self) -> tuple[Callable[[float], Deadline], tuple[float]]:
        """Pickle the expiry time as a Unix timestamp, since a monotonic clock is not valid on another machine."""
        return _restore_deadline, (time.time() + self._expiry_time - time.monotonic(),)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._expiry_time

    def get_remaining_seconds(self, fraction: float = 1.0) -> float | None:
        """Return `fraction` of the remaining seconds, or None if there is no limit."""
        return None if self._expiry_time == math.inf else fraction * max(self._expiry_time - time.monotonic(), 0.0)

    def check(self) -> None:
        """Exit the enclosing `stop_on_timeout` block if the deadline has expired."""
        if self.expired:
            raise _DeadlineExceededError

    @contextmanager
    def stop_on_timeout(self) -> Iterator[None]:
        """Return a context that exits without an error when `check` finds the deadline expired, or on Ctrl-C."""
        try:
            yield
        except (_DeadlineExceededError, KeyboardInterrupt):
            self._expiry_time, self.stopped = -math.inf, True


def _restore_deadline(expiry_timestamp: float) -> Deadline:
    return Deadline(max(expiry_timestamp - time.time(), 0.0))
