"""Rendering of the HTML templates. Jinja escapes all text except the MathML that is converted from generated LaTeX."""

from __future__ import annotations

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import sympy as sp
from latex2mathml.converter import convert
from markupsafe import Markup

from dynamics.expressions import format_formula
from dynamics.results.record import Record
from pipelines.text import findings, mechanisms, tables
from pipelines.text.typesetting import LatexFormatter, format_number, format_percent, sort_terms

_STRONG_CORRELATION = 0.9
_MAX_CORRELATED_PAIRS = 12
_MAX_INDEX_COLUMNS = 12


def render_report(result: Record) -> str:
    """Return the text of report.html."""
    from pipelines.report.figures import MAX_RUNS, render_sections  # Matplotlib is slow to import
    from pipelines.report.reaction_network import render_reaction_network

    renamed_symbols = {
        identifier: name for identifier, name in result.symbols.items() if identifier.rstrip("_") != name
    }
    return _render_result_template(
        result,
        "report/page.html",
        figures=render_sections(result),
        network_panel=render_reaction_network(result),
        max_runs=MAX_RUNS,
        renamed_symbols=renamed_symbols,
        correlated_pairs=_find_correlated_pairs(result),
        model_text=json.dumps(result.model, indent=2, ensure_ascii=False),
        get_identifier=partial(findings.get_identifier, result),
        format_time=partial(findings.format_time, result.data),
    )


def render_notebook_view(result: Record) -> str:
    """Return the formulas, constants and errors as an HTML fragment."""
    return _render_result_template(result, "report/notebook.html")


def render_batch_index(batch: Any, **context: Any) -> str:
    """Return the text of index.html, which lists the groups of `batch` with links to their reports."""
    headings = list(dict.fromkeys(heading for group in batch.groups.values() for heading in group.shown))
    is_truncated = len(headings) > _MAX_INDEX_COLUMNS
    if is_truncated:
        headings = [*headings[: _MAX_INDEX_COLUMNS - 1], headings[-1]]
    return render_template(
        "report/index.html", LatexFormatter(), batch=batch, headings=headings, is_truncated=is_truncated, **context
    )


def _render_result_template(result: Record, template: str, **context: Any) -> str:
    equation_class = result.system.form if result.system else None
    return render_template(
        template,
        LatexFormatter(result.symbols, equation_class),
        result=result,
        equation_class=equation_class,
        findings=findings.list_findings(result),
        descriptions=findings,
        mechanisms=mechanisms,
        tables=tables,
        **context,
    )


def render_template(template: str, latex: LatexFormatter, **context: Any) -> str:
    """Render `template`, a path relative to the package `pipelines`. `latex` typesets its formulas."""
    return _get_environment().get_template(template).render(latex=latex, **context)


@cache
def _get_environment() -> jinja2.Environment:
    """Cached, since compiling the templates takes a quarter of a small report's time, and a batch renders many."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # optimising takes longer than it saves
    )
    environment.filters.update(
        number=format_number,
        percent=format_percent,
        text=format_formula,
        maths=_render_formula,
        mathml=_convert_to_mathml,
    )
    return environment


def _convert_to_mathml(latex: str) -> Markup:
    return Markup(convert(rf"\displaystyle {latex}"))


@jinja2.pass_context
def _render_formula(context: jinja2.runtime.Context, formula: sp.Expr, left_side: str = "") -> Markup:
    """Return `formula` as one MathML element per term, since browsers do not break a line within an element."""
    latex: LatexFormatter = context["latex"]
    first_term, *other_terms = map(latex.format_rounded, sort_terms(formula))
    fragments = [f"{left_side} = {first_term}" if left_side else first_term]
    fragments += [f"{{}} {'' if term[0] == '-' else '+'} {term}" for term in other_terms]
    return Markup("<wbr>").join(map(_convert_to_mathml, fragments))


def _find_correlated_pairs(result: Record) -> list[tuple[str, str, float]]:
    """Return the two names and the correlation of the most strongly correlated constants, strongest first."""
    pairs = [
        (first_name, second_name, correlation)
        for first_name, row in result.correlations.items()
        for second_name, correlation in row.items()
        if first_name < second_name and correlation is not None and abs(correlation) >= _STRONG_CORRELATION
    ]
    return sorted(pairs, key=lambda pair: -abs(pair[2]))[:_MAX_CORRELATED_PAIRS]
