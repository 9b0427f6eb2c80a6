"""Formulas in place of free curves: their refits, and the errors of their forecasts."""
