"""The studies of the two papers. Each module has `run(options)`, which returns a `Report`, and runs as a script."""
