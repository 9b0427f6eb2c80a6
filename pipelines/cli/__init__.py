"""The `ratelaw` command."""

from pipelines.cli.commands import main

__all__ = ["main"]
