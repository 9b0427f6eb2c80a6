"""What the search loop can be applied to: systems, mechanisms, regressions, curves, open terms and fields."""
