"""Support for long jobs: deadlines, progress callbacks, worker pools, kernel compilation and argument checks."""
