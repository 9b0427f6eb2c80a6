"""Delay, fractional, stochastic and spatial equations, on fixed second-order steps that a fit halves as needed.

Fixed steps make a solution smooth in its constants, so finite differences give its derivatives.
"""
