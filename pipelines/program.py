"""The root command, for the CLI and the study scripts: process set-up, and the mapping of exceptions to exit codes."""

from __future__ import annotations

import atexit
import gc
import io
import logging
import os
import signal
import sys
from typing import Any

import click

from dynamics.errors import FitError, InputError
from pipelines.text.terminal import print_message

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class _ErrorHandlingGroup(click.Group):
    """Converts every exception to one message and an exit code, unless --debug is given."""

    def main(self, *args: Any, **options: Any) -> Any:
        # On Windows click would replace a formula such as "x*y" with the files that it matches.
        return super().main(*args, **{**options, "windows_expand_args": False})

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if ctx.params["debug"]:
                raise
            message, exit_code = _describe_error(error)
            print_message(message, err=True)
            ctx.exit(exit_code)


def _describe_error(error: BaseException) -> tuple[str, int]:
    """Return the message and the exit code for `error`."""
    match error:
        case InputError():
            return f"Error: {error}", 2
        case FitError():
            return f"Failed: {error}", 1
        case KeyboardInterrupt():
            return "Interrupted.", 130
        case MemoryError():
            return "Failed: out of memory. Use fewer rows or states.", 1
        case OSError():
            return f"Failed: {error}.", 1
    return f"Failed: a fault in ratelaw ({error!r}). `ratelaw --debug ...` shows where, for a bug report.", 1


@click.group(
    cls=_ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="ratelaw")
@click.option("--debug", is_flag=True, help="Show a traceback on failure.")
def main(debug: bool) -> None:
    """From measured time series to equations.

    To try it, start with: ratelaw example chain-sine
    """
    # The imports allocate about 600,000 objects and almost no garbage. Collecting them takes a fifth of the start-up.
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)  # garbage collection at exit takes as long again
    for variable in _THREAD_VARIABLES:  # read at import; on small matrices, extra threads mostly busy-wait
        os.environ.setdefault(variable, "1")
    # SystemExit unwinds the stack, which also terminates the workers.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    if not debug:  # Dask logs a traceback for a lost connection, which is reported separately
        logging.getLogger("distributed.client").disabled = True
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a Greek name must not crash an ASCII terminal
