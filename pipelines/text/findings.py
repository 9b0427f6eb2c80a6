"""Descriptions of a result, shared by the terminal summary and the report."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import sympy as sp

from dynamics.observation.distributions import get_distribution
from dynamics.results.record import Data, Evidence, Parameter, Record
from pipelines.text.typesetting import format_number, format_percent

_NO_FORMULA = "No short formula holds"
_WARNINGS = {
    "out-of-budget": "Stopped early: this is the best answer found in the time allowed.",
    "evaluated": "Nothing was fitted: this is the model at its given values.",
    "failed": "The fit failed: do not use these numbers.",
}
_ADEQUACY_DESCRIPTIONS = {
    "within-noise": "The residuals show no pattern.",
    "approximate": "The residuals show a pattern or exceed the given sd, so the model is not exact.",
    "poor": "The model explains little of the data.",
}


@dataclass(frozen=True)
class Finding:
    """The outcome of the formula search for one curve, open term or equation."""

    name: str  # as the user wrote it
    symbol: str  # its identifier in formulas
    role: str  # "derivative", "curve" or "value"
    formula: sp.Expr | None
    arguments: tuple[str, ...]  # of the left side
    badge: str
    remarks: tuple[str, ...]
    evidence: Parameter | Evidence  # both types have `rivals`, `constants` and `front`

    @property
    def placeholder(self) -> str:
        """The text to show if `formula` is None."""
        return "no formula was sought" if self.evidence.search == "none" else _NO_FORMULA.lower()


def get_status_warning(result: Record) -> str:
    """Return the warning for the status, or an empty string if it has none. An unusable result counts as failed."""
    return _WARNINGS.get(result.status if result.is_usable else "failed", "")


def describe_adequacy(result: Record) -> str:
    """Return what the adequacy means, or an empty string for a result that has none."""
    return _ADEQUACY_DESCRIPTIONS.get(result.adequacy or "", "")


def describe_score(result: Record) -> str:
    """Return the adequacy, log-likelihood, AIC and BIC as text, or an empty string for a result that has none."""
    if result.log_likelihood is None or result.aic is None or result.bic is None:
        return ""
    sentences = [f"Adequacy: {result.adequacy}."] if result.adequacy else []
    prior = "" if result.log_prior is None else f" log-prior {result.log_prior:.2f},"
    sentences.append(f"Log-likelihood {result.log_likelihood:.2f},{prior} AIC {result.aic:.2f}, BIC {result.bic:.2f}.")
    start_count = sum(minimum.starts for minimum in result.minima)
    if start_count > 1:
        sentences.append(f"The best minimum was reached by {result.minima[0].starts} of {start_count} starts.")
    return " ".join(sentences)


def list_findings(result: Record) -> list[Finding]:
    """Return the findings for the curves, then for the open terms, then for the equations."""
    curves, open_terms, equations = [], [], []
    for name, parameter in result.parameters.items():
        if parameter.verdict:
            curves.append(_build_curve_finding(result, name, parameter))
        elif parameter.formula is not None and parameter.formula not in result.equations.values():
            open_terms.append(replace(_build_curve_finding(result, name, parameter), badge="open term"))
    for name, evidence in result.evidence.items():
        if open_terms:  # the alternatives and the Pareto front belong to the term, and are not repeated per equation
            evidence = replace(evidence, rivals=(), front=(), constants={})
        elif any(system.reactions for system in result.rival_systems):  # they are shown as alternative mechanisms
            evidence = replace(evidence, rivals=())
        equations.append(_build_equation_finding(result, name, evidence))
    return curves + open_terms + equations


def get_constants(result: Record) -> dict[str, Parameter]:
    return {name: parameter for name, parameter in result.parameters.items() if parameter.interval}


def get_counter_names(result: Record) -> set[str]:
    """Return the names of the counter states behind `increase(...)`, which are internal and are not shown."""
    if not result.system:
        return set()
    return {result.symbols.get(identifier, identifier) for identifier in result.system.counters}


def get_identifier(result: Record, name: str) -> str:
    """Return the identifier that stands for the user's `name` in formulas."""
    return next((identifier for identifier, user_name in result.symbols.items() if user_name == name), name)


def _build_curve_finding(result: Record, name: str, curve: Parameter) -> Finding:
    remarks = []
    if curve.verdict == "constant":
        remarks.append("A constant suffices.")
    elif curve.verdict == "undetermined":
        remarks.append("The data cannot tell whether it varies.")
    if curve.formula is None and result.is_usable:
        remarks.append("Use the free curve and its band, which are in curves.csv.")
    elif curve.verdict != "constant" and curve.relative_error is not None:
        remarks.append(f"The formula differs from the free curve by {format_percent(curve.relative_error)}.")
    if curve.confounded_with:
        remarks.append(f"As a free curve, it is confounded with {', '.join(curve.confounded_with)}.")
    if curve.uninformed:
        intervals = [
            f"from {format_time(result.data, start_time)} to {format_time(result.data, end_time)}"
            for start_time, end_time in curve.uninformed
        ]
        remarks.append(f"The data say nothing about it {' and '.join(intervals)}.")
    variables = {"t"} if curve.formula is None else {symbol.name for symbol in curve.formula.free_symbols}
    if curve.verdict == "constant":  # its value is listed with the model's constants
        curve = replace(curve, constants={})
    symbol, arguments = get_identifier(result, name), tuple(sorted(variables))
    return Finding(name, symbol, "curve", curve.formula, arguments, str(curve.verdict), tuple(remarks), curve)


def _build_equation_finding(result: Record, name: str, evidence: Evidence) -> Finding:
    remarks = [evidence.reason] if evidence.reason else []
    if evidence.mark == "unexplained":
        remarks.insert(0, f"{_NO_FORMULA}: this is only the closest one found.")
    symbol = get_identifier(result, name)
    role = "value" if result.kind == "distil" else "derivative"
    return Finding(name, symbol, role, result.equations[name], (), evidence.mark, tuple(remarks), evidence)


def format_time(data: Data, time: float) -> str:
    """Format the model time `time` as "t = ...", or as a date if the table has dates."""
    if data.origin is None or data.times is None:
        return f"t = {format_number(time, 5 if abs(time) > 1000 else 3)}"
    timestamp = pd.Timestamp(data.to_user_times(np.array([time]))[0])
    return timestamp.strftime("%Y-%m-%d" if np.ptp(data.times) > 5 else "%Y-%m-%d %H:%M")


def describe_data(result: Record) -> str:
    """Describe how the table was read, so that the user can notice a wrongly detected time or run column."""
    data = result.data
    row_count = len(next(iter(result.measurements.values())).data)
    parts = [f"{row_count:,} rows"]
    if len(data.run_names) > 1:
        parts.append(f"{len(data.run_names)} runs by '{data.run_name}'")
    if data.origin is not None:
        parts.append(f"t in days from {data.origin.removesuffix('T00:00:00').replace('T', ' ')}")
    elif data.time_name is not None:
        parts.append(f"time from '{data.time_name}'" + (f" in {data.time_unit}" if data.time_unit else ""))
    parts += data.steps
    if result.holdout:
        parts.append(f"without {result.holdout.rule}")
    if result.kind == "distil":
        parts.append(f"inputs {', '.join(name for name in data.columns if name not in result.equations)}")
    return ", ".join(parts)


def describe_noise(noise: dict[str, str | float | None]) -> str:
    """Return `Measurement.noise` as text. Without a "kind", it maps each component of the noise to its scale."""
    if "kind" not in noise:
        return ", ".join(f"{name} {format_number(float(scale), 2)}" for name, scale in noise.items() if scale)
    kind, scale = str(noise["kind"]), None if noise["level"] is None else float(noise["level"])
    distribution = get_distribution(kind)
    parts = [f"{kind}, {distribution.scale_label} {format_number(scale, 2)}" if distribution.has_scale else kind]
    if distribution.sd_per_scale and scale:
        parts.append(f"sd {format_number(scale * distribution.sd_per_scale, 2)}")
    if "proportional" in noise:
        parts.append(f"and {format_percent(float(noise['proportional'] or 0))} of the value")
    if floor := noise.get("floor"):
        parts.append(f"floor {format_number(float(floor), 2)}")
    if "correlation" in noise:
        parts.append(f"correlation {float(noise['correlation'] or 0):.2f}")
    if any(name.startswith("level[") for name in noise):
        parts.append("differs by run")
    return ", ".join(parts)


def describe_initial_state(state: dict[str, float]) -> str:
    return ", ".join(f"{name} = {format_number(value, 3 if abs(value) < 100 else 6)}" for name, value in state.items())
