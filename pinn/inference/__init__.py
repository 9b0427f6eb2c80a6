"""From a solution of any solver to a result: its checks, uncertainty, score, notes and record."""
