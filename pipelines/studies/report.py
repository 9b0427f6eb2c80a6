"""A study's report: one offline page in the style of a job's, and its tables as JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import numpy as np
import sympy as sp

from dynamics.expressions import format_formula
from pipelines.report.canvas import Panel
from pipelines.report.page import render_template
from pipelines.storage.files import check_replaceable, check_writable, write_files_atomically
from pipelines.text.typesetting import LatexFormatter, format_number

TABLES_FILE, REPORT_FILE = OUTPUT_FILES = ("study.json", "report.html")
Cell: TypeAlias = str | float | sp.Expr | None


@dataclass(frozen=True)
class Section:
    """One section of the page. Its `findings` are listed in the summary at the top of the page."""

    heading: str
    text: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[Cell]] = ()  # a row that starts with "Published" is styled as quoted from the paper
    panels: Sequence[Panel] = ()
    findings: Sequence[str] = ()


@dataclass(frozen=True)
class Report:
    title: str
    source: str
    sections: Sequence[Section]

    @property
    def findings(self) -> list[str]:
        return [finding for section in self.sections for finding in section.findings]


def check_output_directory(output_directory: Path) -> None:
    """Raise InputError if the directory is not writable, or if saving would replace anything but a study."""
    check_writable(output_directory, OUTPUT_FILES)
    check_replaceable(output_directory, OUTPUT_FILES, rb'\{"format":1,"study":', "study")


def save_report(
    report: Report, output_directory: Path, settings: Mapping[str, Any], versions: Mapping[str, str]
) -> None:
    """Write OUTPUT_FILES. The first key of `settings` must be "study", by which a saved study is recognised."""
    check_output_directory(output_directory)
    tables = {
        section.heading: [dict(zip(section.columns, row, strict=True)) for row in section.rows]
        for section in report.sections
        if section.rows
    }
    record = {"format": 1, **settings, "versions": versions, "findings": report.findings, "tables": tables}
    page = render_template(
        "studies/study.html", LatexFormatter(), report=report, settings=settings, versions=versions, cell=_format_cell
    )
    encoded = msgspec.json.format(msgspec.json.encode(record, enc_hook=_convert_for_json))
    write_files_atomically(output_directory, {TABLES_FILE: [encoded], REPORT_FILE: [page.encode(errors="replace")]})


def _convert_for_json(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else format_formula(value)


def _format_cell(value: str | float | None) -> str:
    if value is None:
        return ""
    if isinstance(value, str | int):
        return str(value)
    return "n/a" if np.isnan(value) else format_number(value, 3)
