"""Rendering of report.html, a self-contained page that depends only on a `Record`."""

from pipelines.report.page import render_report

__all__ = ["render_report"]
