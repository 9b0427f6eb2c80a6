"""The estimation problem that every solver sees, and the interfaces between solvers and inference."""
