"""The record that every job fills, and the closed system within it."""
