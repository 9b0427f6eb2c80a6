"""Structured linear algebra."""
