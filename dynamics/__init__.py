"""What both engines need: tables, the model, noise, simulation and error metrics."""
