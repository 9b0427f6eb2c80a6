"""Estimates with their uncertainty, and error metrics."""
