"""Conversion of PEtab's parameter table to entries of [parameters], and back with the estimates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dynamics.errors import InputError, require_among, suggest_name
from dynamics.expressions import parse_formula
from dynamics.formats.mathematics import add_parentheses, format_number, format_sum, parse_number
from dynamics.formats.petab_files import Row

# By prior: its unnormalised log-density, and the SciPy distribution and argument names that give the normalisation.
_PRIOR_FAMILIES: dict[str, tuple[str, str, Sequence[str]]] = {
    "uniform": ("0", "uniform", ("loc", "scale")),
    "normal": ("-(({x} - {a})/{b})^2/2", "norm", ("loc", "scale")),
    "laplace": ("-abs({x} - {a})/{b}", "laplace", ("loc", "scale")),
    "cauchy": ("-ln(1 + (({x} - {a})/{b})^2)", "cauchy", ("loc", "scale")),
    "chisquare": ("({a}/2 - 1)*ln({x}) - {x}/2", "chi2", ("df",)),
    "exponential": ("-{x}/{a}", "expon", ("scale",)),
    "gamma": ("({a} - 1)*ln({x}) - {x}/{b}", "gamma", ("a", "scale")),
    "rayleigh": ("ln({x}) - ({x}/{a})^2/2", "rayleigh", ("scale",)),
}
_SCALE_TEMPLATES = {"lin": "{}", "log": "ln({})", "log10": "log10({})"}


def is_estimated(row: Row) -> bool:
    if (text := row.get_required("estimate").lower()) not in ("0", "1", "0.0", "1.0", "true", "false"):
        raise InputError(f"estimate is {text[:20]!r}. Write 1 or 0, or in version 2 true or false.")
    return text in ("1", "1.0", "true")


def get_prior_column(version: int) -> str:
    return "objectivePriorType" if version == 1 else "priorDistribution"


def build_parameter_entry(row: Row, name: str, version: int, is_bayesian: bool) -> dict[str, Any]:
    """Return the [parameters] entry of an estimated parameter.

    If `is_bayesian` and `version` is 2, a bounded parameter without a prior gets a uniform one.
    """
    lower_bound, upper_bound = (
        row.get_number(column, (-math.inf, math.inf)) for column in ("lowerBound", "upperBound")
    )
    scale = (row.get("parameterScale") if version == 1 else "") or "lin"
    require_among(scale, _SCALE_TEMPLATES, "a parameterScale")
    if not lower_bound < upper_bound or (scale != "lin" and lower_bound < 0):
        raise InputError("lowerBound must be less than upperBound, and on a log scale not negative.")
    entry: dict[str, Any] = {}
    if kind := row.get(get_prior_column(version)):
        prior_parameters = row.get_list("objectivePriorParameters" if version == 1 else "priorParameters")
        lower_bound, upper_bound, entry["prior"] = _translate_prior(
            kind, prior_parameters, name, scale, lower_bound, upper_bound
        )
    elif is_bayesian and version == 2 and math.isfinite(upper_bound - lower_bound):
        entry["prior"] = {"log_density": -math.log(upper_bound - lower_bound)}
    options = {key: value for key, value in (("min", lower_bound), ("max", upper_bound)) if math.isfinite(value)}
    if row.get("nominalValue"):
        options["guess"] = min(max(row.get_number("nominalValue"), lower_bound), upper_bound)
    if version == 1 and scale == "lin" and lower_bound >= 0:
        entry["scale"] = "linear"
    return options | entry


def _translate_prior(
    kind: str, prior_parameters: Sequence[str], name: str, scale: str, lower_bound: float, upper_bound: float
) -> tuple[float, float, dict[str, str]]:
    """Return the bounds intersected with the prior's support, and the log-density of the truncated prior."""
    from scipy import stats  # slow to import

    normalized_kind = kind.lower().replace("-", "")
    family = normalized_kind.removeprefix("parameterscale").removeprefix("log")
    has_prefix = family != normalized_kind
    if family not in _PRIOR_FAMILIES or (has_prefix and family not in ("uniform", "normal", "laplace")):
        raise InputError(f"the prior {kind[:30]!r} is not supported.{suggest_name(kind, _PRIOR_FAMILIES)}")
    template, scipy_name, argument_names = _PRIOR_FAMILIES[family]
    # A prior on the parameter's scale is a density of the scaled value. A log prior is one of the value itself.
    is_log = normalized_kind.startswith("log")
    if is_log:
        scale = "log"
    elif not has_prefix:
        scale = "lin"
    with np.errstate(all="ignore"):
        transform: Any = {"lin": float, "log": np.log, "log10": np.log10}[scale]
        scaled_bounds = [
            float(transform(bound if scale == "lin" else max(bound, 0.0))) for bound in (lower_bound, upper_bound)
        ]
        numbers = [number for number in map(parse_number, prior_parameters) if number is not None]
        if family == "uniform" and not prior_parameters:
            numbers = scaled_bounds
        elif family == "uniform" and is_log:
            numbers = np.log(numbers).tolist()
        arguments = [numbers[0], numbers[1] - numbers[0]] if family == "uniform" and len(numbers) == 2 else numbers
        distribution, mass = None, 0.0
        if len(numbers) == len(argument_names):
            distribution = getattr(stats, scipy_name)(**dict(zip(argument_names, arguments, strict=True)))
            mass = distribution.cdf(scaled_bounds[1]) - distribution.cdf(scaled_bounds[0])
        if distribution is None or not mass > 0:
            raise InputError(
                f"the prior {kind} needs {len(argument_names)} numbers, and must allow values within the bounds."
            )
    fields = {field: add_parentheses(format_number(number)) for field, number in zip("ab", numbers, strict=False)}
    median = float(distribution.median())
    unnormalized_at_median = float(
        parse_formula(template.format(x=add_parentheses(format_number(median)), **fields), ())
    )
    log_normalization = format_number(float(distribution.logpdf(median) - unnormalized_at_median - math.log(mass)))
    log_jacobian = f"-ln({name})" if is_log else "0"
    unnormalized = format_sum(template.format(x=_SCALE_TEMPLATES[scale].format(name), **fields), log_jacobian)
    base = 10 if scale == "log10" else math.e
    support = [float(bound if scale == "lin" else base**bound) for bound in distribution.support()]
    prior = {"log_density": format_sum(unnormalized, log_normalization)}
    return max(lower_bound, support[0]), min(upper_bound, support[1]), prior


def format_row_with_estimate(row: Row, value: float | None) -> dict[str, str]:
    """Return the cells of `row` with `value` as its nominalValue, clamped in case rounding took it past a bound."""
    if value is None:
        return row.cells
    lower_bound, upper_bound = (float(row.get(column)) for column in ("lowerBound", "upperBound"))
    return row.cells | {"nominalValue": repr(min(max(value, lower_bound), upper_bound))}
