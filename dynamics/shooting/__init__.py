"""A problem integrated from its start, with derivatives by its unknowns, in machine code."""
