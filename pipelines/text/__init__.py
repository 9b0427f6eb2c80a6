"""Formatting of a `Record` as text, formulas and tables."""
