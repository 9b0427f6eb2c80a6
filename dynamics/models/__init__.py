"""The model, its file, and the problem that binds it to a table."""
