"""The search loop, its score, and the rule for marks."""
