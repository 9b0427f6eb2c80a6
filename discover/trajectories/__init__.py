"""The measurements on a mesh, and the likelihood of a system of equations along it."""
