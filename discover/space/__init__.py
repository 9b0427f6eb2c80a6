"""Discovery of partial differential equations, from a table to its record."""
