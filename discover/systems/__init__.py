"""Discovery of a whole system of ordinary differential equations, from a table to its result."""
