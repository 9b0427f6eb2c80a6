"""The published PINN training methods, on torch's autograd and optimisers: `pinn.fit(data, model, recipe=...)`."""
