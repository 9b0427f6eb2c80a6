"""The stages by which `dynamics.table.read_table` parses a file or a DataFrame into time series."""
