"""Progress bars, and sanitised terminal output."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import click

from dynamics.runtime.progress import Progress, skip_progress


def sanitize_text(text: str) -> str:
    """Replace each control character except the newline with a space, so that a terminal interprets none."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def print_message(text: str, err: bool = False) -> None:
    """Print the sanitised `text` to standard output, or to standard error if `err` is true."""
    click.echo(sanitize_text(text), err=err)


@contextmanager
def show_progress_bars() -> Iterator[Progress]:
    """Yield a callback that shows one bar per stage on standard error, if that is a terminal.

    The bars are removed on exit.
    """
    task_ids: dict[str, Any] = {}  # by stage

    @cache
    def get_display() -> Any:
        from rich import progress as rich  # imported at the first stage, so that it does not delay input errors
        from rich.console import Console

        columns = (rich.TextColumn("{task.description}", markup=False), rich.BarColumn(), rich.TimeElapsedColumn())
        return stack.enter_context(rich.Progress(*columns, console=Console(stderr=True), transient=True))

    def update_progress(stage: str, fraction: float) -> None:
        display = get_display()
        if stage not in task_ids:
            for task_id in task_ids.values():
                display.update(task_id, completed=1.0)
            task_ids[stage] = display.add_task(sanitize_text(stage), total=1.0)
        display.update(task_ids[stage], completed=fraction)

    with ExitStack() as stack:
        yield update_progress if sys.stderr.isatty() else skip_progress
