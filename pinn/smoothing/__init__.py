"""The priors of free curves, selected by the marginal likelihood."""
