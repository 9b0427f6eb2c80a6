"""Whether the parameters that a model declares as varying do vary."""
