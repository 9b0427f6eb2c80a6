"""Partial differential equations in one dimension."""
