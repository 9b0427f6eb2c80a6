"""What a population adds to a result: each run's own values, and predictions without the runs' own data."""

from __future__ import annotations

import math

import numpy as np

from dynamics.results.record import PredictiveCheck
from dynamics.statistics.estimates import Band
from pinn.inference.notes import join_names
from pinn.inference.uncertainty import Uncertainty
from pinn.result import PopulationSummary, RandomConstant

_MAX_TRUSTED_SHRINKAGE = 0.3  # Savic and Karlsson, AAPS J. 11, 2009
_MAX_LOG_ERROR = 5.0  # beyond it, a value means nothing
_PERCENTILES = (10, 50, 90)
_SIMULATED_RUN_COUNT = 20_000
_MAX_BIN_COUNT = 10
_MIN_BIN_SIZE = 12


def summarize_population(uncertainty: Uncertainty, seed: int) -> tuple[PopulationSummary, list[str]]:
    """Return it with its notes."""
    solution, problem, constants = uncertainty.solution, uncertainty.solution.problem, {}
    for name, effect in uncertainty.posterior.estimate_random_effects(uncertainty.inflation).items():
        index, runs = problem.parameters.get_index(name), problem.source.table.run_names
        factor = (
            math.exp(uncertainty.quantile * effect.sd_relative_error)
            if effect.sd_relative_error < _MAX_LOG_ERROR
            else math.inf
        )
        estimates = (
            uncertainty.build_estimate(index, *pair)
            for pair in zip(effect.run_values, effect.run_std_errors, strict=True)
        )
        by_run = dict(zip(runs, zip(estimates, effect.run_shrinkages.tolist(), strict=True), strict=True))
        constants[name] = RandomConstant(effect.sd, (effect.sd / factor, effect.sd * factor), effect.shrinkage, by_run)
    observations, rng = problem.observations, np.random.default_rng(seed)
    study_count = int(np.clip(_SIMULATED_RUN_COUNT // len(problem.source.runs), 40, 300))
    studies, checks = np.array([solution.sample_population(rng) for _ in range(study_count)]), {}
    for index, (series, mask) in enumerate(zip(problem.fitted.series, observations.is_measured.T, strict=True)):
        checks[series.name] = _build_predictive_check(
            observations.times[mask], series.values[mask], series.is_censored[mask], studies[:, mask, index]
        )
    notes = []
    if shrunk := [name for name, constant in constants.items() if constant.shrinkage > _MAX_TRUSTED_SHRINKAGE]:
        notes.append(
            f"The runs' own values of {join_names(problem.model, shrunk)} lean on the typical one, "
            "as their data say little."
        )
    return PopulationSummary(
        constants, problem.interpolate_to_source_rows(solution.sample_population(None)), checks
    ), notes


def _build_predictive_check(
    times: np.ndarray, data: np.ndarray, is_censored: np.ndarray, simulated: np.ndarray
) -> PredictiveCheck:
    """Return one series' percentiles beside those of `simulated`, which is shaped (studies, values)."""
    if is_censored.any():  # what is only a limit in the data would be recorded as that limit in a study too
        simulated = np.maximum(simulated, data[is_censored].min())
    quantiles = np.linspace(0, 1, int(np.clip(len(times) // _MIN_BIN_SIZE, 1, _MAX_BIN_COUNT)) + 1)[1:-1]
    bin_index = np.searchsorted(np.quantile(times, quantiles), times)
    masks = [bin_index == index for index in np.unique(bin_index)]
    observed = np.array([np.percentile(data[mask], _PERCENTILES) for mask in masks]).T
    expected = np.array([np.percentile(simulated[:, mask], _PERCENTILES, axis=1) for mask in masks])
    ranges = np.nanpercentile(expected, (50, 2.5, 97.5), axis=2).transpose(2, 0, 1)
    bin_times = np.array([np.median(times[mask]) for mask in masks])
    return PredictiveCheck(_PERCENTILES, bin_times, tuple(observed), tuple(Band(*rows) for rows in ranges))
