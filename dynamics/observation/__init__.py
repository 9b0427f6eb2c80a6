"""Measurement noise: its distributions, their selection, the likelihood and the residual diagnostics."""
