"""From no guess to the best optimum, with any solver: starts, noise and hyperparameters."""
