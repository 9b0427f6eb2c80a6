"""Formulas as sums of terms: their grammar, prior and evaluation."""
