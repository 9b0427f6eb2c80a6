"""Shooting: the general solver, which integrates the model with its sensitivities."""
