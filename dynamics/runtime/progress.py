"""The callback through which solvers report progress without printing."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called with the name of a stage and its completed fraction, from 0 to 1."""


def skip_progress(stage: str, fraction: float) -> None:
    """Ignore progress."""
