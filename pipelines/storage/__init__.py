"""Atomic saving and validated loading of a result directory."""
