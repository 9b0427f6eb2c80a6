"""Formulas for what a fit learnt as a curve in time: varying parameters, and terms left open."""
