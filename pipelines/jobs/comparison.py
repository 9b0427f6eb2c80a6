"""`ratelaw compare`: fits of the same data, ranked by Akaike's information criterion."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd

from dynamics.errors import InputError
from pipelines.result import Result
from pipelines.storage.saving import load

FitSource = Result | str | os.PathLike[str]

_AIC_MARGIN = 2.0  # the penalty of one parameter; a smaller difference is no evidence for the larger model


@dataclass(frozen=True)
class RankedFit:
    """One row of the comparison. The field names are its column headings."""

    name: str
    log_likelihood: float
    unknowns: float  # constants, initial states and noise scales, plus the degrees of freedom of any curve
    aic: float
    bic: float
    weight: float  # the Akaike weight
    adequacy: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """`fits` are in order of AIC, with any poor ones last. `preferred` names the simplest one within 2 of the first.

    A poor fit has no weight and is never preferred, so `preferred` is None if all are poor.
    """

    fits: tuple[RankedFit, ...]
    preferred: str | None

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(map(asdict, self.fits)).set_index("name")

    def __repr__(self) -> str:
        table = self.to_frame().rename_axis(None).round(3).to_string(float_format="{:.6g}".format)
        if self.preferred is None:
            return f"{table}\n\nNone is preferred: every fit is poor."
        reason = "" if self.preferred == self.fits[0].name else f", which is simpler and within {_AIC_MARGIN:g} in AIC"
        return f"{table}\n\nPreferred: {self.preferred}{reason}."


def compare(*fits: FitSource | Sequence[FitSource] | Mapping[str, FitSource]) -> Comparison:
    """Rank results of `fit`, or their directories: given one by one, as a list, or as a dict by name."""
    results = _load_named_results(fits)
    if len(results) < 2:
        raise InputError("Give at least two different fits to compare.")
    first_name = next(iter(results))
    noises = [measurement.noise for result in results.values() for measurement in result.measurements.values()]
    has_autocorrelation = any(noise.get("correlation") for noise in noises)
    unweighted = []
    for name, result in results.items():
        if result.log_likelihood is None or result.aic is None or result.bic is None:
            raise InputError(f"{name} has no log-likelihood. Give results of `fit`, and fit older ones again.")
        if result.autocorrelation_gain is None and has_autocorrelation:
            raise InputError(
                f"{name} was saved by ratelaw 0.3.0 or earlier, whose log-likelihood is wrong for autocorrelated "
                "residuals. Fit it again."
            )
        if result.status == "failed":
            raise InputError(f"{name} is a fit that failed. Leave it out.")
        if _build_data_signature(result) != _build_data_signature(results[first_name]):
            raise InputError(
                f"{name} and {first_name} were fitted to different data, so their likelihoods do not compare. "
                "Fit the same rows and columns, with the same formulas of columns, detection limits and --holdout."
            )
        parameter_count = result.aic / 2 + result.log_likelihood
        unweighted.append(
            RankedFit(name, result.log_likelihood, parameter_count, result.aic, result.bic, 0.0, result.adequacy or "")
        )
    unweighted.sort(key=lambda fit: (fit.adequacy == "poor", fit.aic))
    min_aic = unweighted[0].aic
    relative_likelihoods = {fit.name: math.exp((min_aic - fit.aic) / 2) for fit in unweighted if fit.adequacy != "poor"}
    weights = {name: value / sum(relative_likelihoods.values()) for name, value in relative_likelihoods.items()}
    ranked = tuple(replace(fit, weight=weights.get(fit.name, 0.0)) for fit in unweighted)
    candidates = [fit for fit in ranked if fit.name in weights and fit.aic < min_aic + _AIC_MARGIN]
    preferred = min(candidates, key=lambda fit: round(fit.unknowns), default=None)
    return Comparison(ranked, preferred.name if preferred else None)


def _load_named_results(fits: Sequence[FitSource | Sequence[FitSource] | Mapping[str, FitSource]]) -> dict[str, Result]:
    """Return the results by name: the key in a dict, or else the path, or else "fit N"."""
    sources = fits[0] if len(fits) == 1 and isinstance(fits[0], list | tuple | Mapping) else fits
    results = {}
    for key, source in sources.items() if isinstance(sources, Mapping) else enumerate(sources, 1):
        if isinstance(source, Result):
            default_name, result = f"fit {key}", source
        elif isinstance(source, str | os.PathLike):
            default_name, result = os.path.normpath(source), load(source)
        else:
            raise InputError(f"Give results or their directories to compare, not a {type(source).__name__}.")
        results[key if isinstance(key, str) else default_name] = result
    return results


def _build_data_signature(result: Result) -> list[tuple[list[tuple[float, float]], float]]:
    """Return each series' (time, value) pairs and left-censored count, independent of names and order."""
    times = np.asarray(result.data.times)
    resolution = 1e-6 * np.ptp(times) or 1.0  # a model may shift the rows at a step of an input, by far less than this
    times = np.round(times / resolution) * resolution
    series = []
    for measurement in result.measurements.values():
        is_observed = ~np.isnan(measurement.data)
        pairs = sorted(zip(times[is_observed].tolist(), measurement.data[is_observed].tolist(), strict=True))
        series.append((pairs, float(measurement.noise.get("below_limit") or 0)))
    return sorted(series)
