"""Export as a LaTeX `align*` environment, with rounded numbers."""

from __future__ import annotations

import sympy as sp

from dynamics.expressions import substitute_values
from dynamics.results.record import Evidence, Parameter, Record
from pipelines.text.findings import list_findings
from pipelines.text.typesetting import LatexFormatter


def export_latex(result: Record, run_name: str | None) -> str:
    """The user's constants keep their names. Constants that a search introduced are replaced by their values."""
    latex = LatexFormatter(result.symbols, result.system.form if result.system else None)
    if result.kind == "distil":
        findings = list_findings(result)
        return _format_align_environment(
            [(latex.format_symbol(finding.symbol), latex.format_rounded(finding.formula)) for finding in findings]
        )
    system, run = result.select_run(run_name)
    values = dict(zip(system.constants, map(sp.Float, run.values), strict=False)) | system.known
    search_results: list[Parameter | Evidence] = [*result.parameters.values(), *result.evidence.values()]
    generated_names = {name for entry in search_results for name in entry.constants} - set(result.parameters)
    generated_values = {sp.Symbol(name): values.pop(name) for name in generated_names if name in values}
    # In an equation class other than an ODE, a curve is stored in `system.known` as a spline.
    spline_names = [name for name in values if system.form and result.symbols.get(name) in result.dense_curves]

    def format_right_side(formula: sp.Expr) -> str:
        return latex.format_rounded(substitute_values(formula, generated_values))

    rows = [
        (latex.format_left_side(state, "derivative"), format_right_side(formula) + latex.format_process_noise(state))
        for state, formula in system.slopes.items()
    ]
    rows += latex.format_conditions()
    parameter_names = [name for name in values if name in result.symbols and name not in spline_names]
    parameter_names.sort(key=lambda name: values[name].is_number)
    rows += [(latex.format_symbol(name), format_right_side(values[name])) for name in parameter_names]

    comments = []
    if latex.equation_class.space and latex.equation_class.space.is_periodic:
        comments.append("% The space is periodic.")
    for name in (*system.curves, *spline_names, *run.inputs):
        comments.append(f"% {latex.format_symbol(name)} is a table of values in time, with no formula.")
    if system.doses:
        comments.append("% The doses are not shown.")
    return "".join(f"{comment}\n" for comment in comments) + _format_align_environment(rows)


def _format_align_environment(rows: list[tuple[str, str]]) -> str:
    lines = [f"  {left_side} &= {right_side}" for left_side, right_side in rows]
    return "\n".join([r"\begin{align*}", " \\\\\n".join(lines), r"\end{align*}", ""])
