"""Local optimisers, and the scaling of their variables."""
