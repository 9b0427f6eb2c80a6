"""`ratelaw fit`: known equations in; constants, curves and the curves' formulas out."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import pinn
from dynamics.errors import FitError, InputError
from dynamics.models.file import ModelSource, load_model
from dynamics.models.problem import read_model_table
from dynamics.results.record import Record
from dynamics.runtime.deadline import Deadline
from dynamics.runtime.progress import Progress, skip_progress
from pinn.fitting import evaluate_table, fit_table
from pinn.selection import check_solver_option, get_min_time_count
from pipelines.jobs.holdout import HoldoutRule, split_holdout
from pipelines.jobs.job import Job, save_if_requested
from pipelines.jobs.truth import read_truth
from pipelines.result import Result
from pipelines.storage.files import REPORT_FILE
from pipelines.storage.saving import OutputDirectory, check_output_directory, contains_result, save


class FailedFit(FitError):
    """The fitted model cannot be integrated, or explains little of the data. `result` shows how it misses."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[type[FailedFit], tuple[str, Result]]:
        return FailedFit, (str(self), self.result)  # so that it can come back from a user's own process pool


def calibrate(
    data: Any,
    model: ModelSource | None = None,
    *,
    out: OutputDirectory = None,
    evaluate: bool = False,
    solver: str = "auto",
    starts: int = 1,
    profile: bool = False,
    search: str = "auto",
    seed: int = 0,
    budget: float | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    truth: ModelSource | None = None,
    holdout: HoldoutRule = None,
    progress: Progress = skip_progress,
    **reading: Any,
) -> Result:
    """Fit a model's constants and curves to measurements, find formulas for the curves, and save in `out` if given.

    With no `model`, `data` is the YAML file of a PEtab problem. `evaluate` only scores its nominal values, or a
    model's guesses.
    `solver` is "collocation", "shooting", or "auto", which selects one and tries the other if it fails.
    `starts` is the least number of starts, and `profile` asks for the profile likelihood of every constant.
    `reading` takes `time`, `run`, `every`, `columns`, `where`, `since` and `until`, as `read_table` does.
    Raises `InputError` for bad input, and `FitError` (a `FailedFit`, if there is a result to look at) for no fit.
    """
    job, translation = Job(search, seed, budget), None
    check_solver_option(solver)
    if evaluate and (profile or starts > 1):
        raise InputError("--evaluate fits nothing, so leave out --profile and --starts.")
    check_output_directory(out, data)
    if model is None:
        from pipelines.jobs import importing  # or every fit would load libSBML, when torch looks through the modules

        translation = importing.load_petab_problem(data)
        check_output_directory(out, translation.sources, with_estimates=True)
        model, table = (
            importing.load_petab_model(translation, evaluate),
            importing.read_petab_table(translation, **reading),
        )
    else:
        model = load_model(model)
        min_time_count = get_min_time_count(model, "shooting" if evaluate else solver)
        model, table = read_model_table(model, data, min_time_count=min_time_count, **reading)
    if model.open_terms:
        raise InputError(f"{model.source} leaves a term open. Use: ratelaw discover DATA --model MODEL.toml")
    names = model.symbols
    true = read_truth(truth, [names[safe] for safe in model.parameters], [names[safe] for safe in model.states])
    split = split_holdout(table, holdout)
    options: dict[str, Any] = {"starts": starts, "profile": profile, "seed": seed, "jobs": jobs, "scheduler": scheduler}

    if evaluate:
        fit = evaluate_table(model, split.training_table, solver)
    else:
        fit = fit_table(model, split.training_table, solver=solver, deadline=job.deadline, progress=progress, **options)
    record = _with_formulas(fit, search, seed, job.deadline, progress)
    record = split.add_predictions(record, model)
    if record.status == "converged" and job.deadline.expired:
        record = replace(record, status="out-of-budget")
    result = job.build_result(importing.with_parameter_table(record, translation) if translation else record, true)
    if not result.is_usable:
        raise FailedFit(f"{result.message}{_save_failure(result, out)}", result)
    return save_if_requested(result, out, progress)


def _with_formulas(fit: pinn.Fit, search: str, seed: int, deadline: Deadline, progress: Progress) -> Record:
    # After the checks, as these load the numerics.
    from pinn.inference.record import build_record

    if not fit.is_usable or not fit.curves:
        return build_record(fit)
    from discover.curves.parameters import distil_curves

    return distil_curves(
        fit, search=search, seed=seed, budget=deadline.get_remaining_seconds(), progress=progress
    ).to_record(fit)


def _save_failure(result: Result, out: OutputDirectory) -> str:
    """A failure never replaces an earlier result. Returns a sentence on what was done."""
    if out is None:
        return ""
    if contains_result(Path(out)):
        return f" The earlier result in {out} is kept; choose a new --out to see a report of this attempt."
    save(result, out)
    return f" {Path(out) / REPORT_FILE} shows the attempt."
