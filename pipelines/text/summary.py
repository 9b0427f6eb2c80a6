"""The terminal summary of a result: reactions and formulas, then tables, then notes."""

from __future__ import annotations

import io

import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from dynamics.results.record import Record
from pipelines.text import findings, mechanisms, tables
from pipelines.text.terminal import sanitize_text
from pipelines.text.typesetting import format_plain_text

_BADGE_COLORS = {
    "varying": "cyan",
    "open term": "cyan",
    "constant": "cyan",
    "supported": "green",
    "unexplained": "red",
}
_MAX_ALTERNATIVES = 2
_MAX_ALTERNATIVE_MECHANISMS = 4
_MAX_RUNS = 20


def print_summary(result: Record, console: Console) -> None:
    if warning := findings.get_status_warning(result):
        console.print(_build_text(f"{warning} {result.message}\n", "bold yellow"))
    if result.reactions:
        _print_table(mechanisms.build_reactions_table(result), console)
    if remarks := mechanisms.list_reaction_remarks(result, _MAX_ALTERNATIVE_MECHANISMS):
        console.print(_build_text("\n".join(remarks) + "\n", "dim"), soft_wrap=True)
    result_findings = findings.list_findings(result)
    for finding in result_findings:
        _print_finding(finding, console)
    if result_findings:
        console.print()
    for table in (
        tables.build_shared_constants_table(result),
        tables.build_random_effects_table(result),
        tables.build_per_run_table(result, _MAX_RUNS),
        *tables.build_error_tables(result),
        tables.build_truth_table(result),
    ):
        if table.rows:
            _print_table(table, console)
    console.print(_build_text("\n".join(_build_footer_lines(result))), soft_wrap=True)


def format_summary(result: Record) -> str:
    """Return the summary as plain text, 100 columns wide."""
    buffer = io.StringIO()
    print_summary(result, Console(file=buffer, width=100, force_jupyter=False, color_system=None))
    return buffer.getvalue().rstrip()


def _print_finding(finding: findings.Finding, console: Console) -> None:
    left_side = f"{finding.symbol}({', '.join(finding.arguments)})" if finding.arguments else finding.symbol
    if finding.role == "derivative":
        left_side = f"d{left_side}/dt"
    if finding.formula is None:
        line = f"{left_side}: {finding.placeholder}"
    else:
        line = f"{left_side} = {format_plain_text(finding.formula)}"
    badge = _build_text(f"   [{finding.badge}]", _BADGE_COLORS.get(finding.badge, "yellow"))
    console.print(_build_text(line, "bold") + badge, soft_wrap=True)  # no line breaks, so that it can be copied
    alternatives = finding.evidence.rivals
    lines = [f"Not ruled out: {format_plain_text(formula)}" for formula in alternatives[:_MAX_ALTERNATIVES]]
    if len(alternatives) > _MAX_ALTERNATIVES:
        lines[-1] += f", and {len(alternatives) - _MAX_ALTERNATIVES} more"
    for remark in (*finding.remarks, *lines):
        console.print(Padding(_build_text(remark, "dim"), (0, 0, 0, 4), expand=False))


def _print_table(table: tables.Table, console: Console) -> None:
    rich_table = rich.table.Table(box=None, pad_edge=False, padding=(0, 2, 0, 0))
    for heading in table.headings:
        rich_table.add_column(_build_text(heading), overflow="fold")
    for row in table.rows:
        rich_table.add_row(*map(_build_text, row))
    console.print(rich_table, "")


def _build_footer_lines(result: Record) -> list[str]:
    lines = [f"Conserved: {format_plain_text(total.formula)}" for total in result.conserved]
    if result.next_start:
        initial_state = findings.describe_initial_state(result.next_start)
        lines.append(f"To tell the alternatives apart, start an experiment at {initial_state}.")
    if score := findings.describe_score(result):
        lines.append(score)
    lines += [f"Note: {note}" for note in result.notes]
    lines.append(f"Read {result.data.source}: {findings.describe_data(result)}.")
    return lines


def _build_text(text: str, style: str = "") -> Text:
    return Text(sanitize_text(text), style)
