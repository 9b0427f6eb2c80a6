"""The validation before every job, and the provenance that is recorded after it."""

from __future__ import annotations

import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata

from sympy import Expr

from discover.symbolic.grammar import Grammar
from discover.symbolic.pysr import resolve_search
from dynamics.errors import InputError
from dynamics.results.record import Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress
from dynamics.runtime.settings import check_integer
from pipelines.jobs.truth import compare_with_truth
from pipelines.result import Result
from pipelines.storage.saving import OutputDirectory, save


class Job:
    """The settings that all jobs share, and the job's deadline. Invalid settings raise InputError on construction."""

    def __init__(self, search: str, seed: int, budget: float | None, grammar: Grammar | None = None) -> None:
        check_integer("The seed", seed, 0, 2**32 - 1)
        if budget is not None and not 0 < budget < math.inf:
            raise InputError(f"The budget must be a positive number of seconds, not {budget!r}.")
        self.search_plan = resolve_search(search)
        proposers = []
        if self.search_plan.builtin:
            proposers.append("builtin")
        if self.search_plan.pysr:
            proposers.append("pysr")
        self.settings = {"search": search, "proposers": proposers, "seed": seed, "budget": budget}
        if grammar:
            for key, value in asdict(grammar).items():
                if value != getattr(Grammar(), key):
                    self.settings[f"grammar_{key}"] = value
        self.deadline = Deadline(budget)

    def build_result(self, record: Record, true_formulas: Mapping[str, Expr]) -> Result:
        """Return `record` with the settings, versions and elapsed time, and its errors against `true_formulas`."""
        has_search = record.evidence or any(parameter.front for parameter in record.parameters.values())
        notes = [*record.notes, self.search_plan.note] if has_search and self.search_plan.note else record.notes
        result = Result(**vars(record))
        return replace(
            result,
            notes=tuple(dict.fromkeys(notes)),
            settings=self.settings,
            versions=get_package_versions(),
            seconds=round(self.deadline.elapsed, 2),
            truth=compare_with_truth(true_formulas, result),
        )


def save_if_requested(result: Result, out: OutputDirectory, progress: Progress) -> Result:
    """Save `result` in the directory `out`, unless that is None, and return it."""
    if out is not None:
        progress("Writing the report", 0.0)
        save(result, out)
    return result


def get_package_versions() -> dict[str, str]:
    """Return the versions of Python, ratelaw and the numerical libraries."""
    version_by_package = {"python": platform.python_version()}
    for package in ("ratelaw", "torch", "numpy", "scipy", "sympy", "pandas", "numba"):
        with suppress(metadata.PackageNotFoundError):  # a checkout that was never installed
            version_by_package[package] = metadata.version(package)
    return version_by_package
