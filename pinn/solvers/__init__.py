"""The solvers. Each only minimises, behind the interfaces of `pinn.estimation.interfaces`."""
