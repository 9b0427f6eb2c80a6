"""Candidate structures near a fitted one, from a regression that approximates its likelihood."""
