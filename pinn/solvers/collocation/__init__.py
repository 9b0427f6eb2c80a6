"""Collocation: small networks in windows of time, trained by Gauss-Newton with a banded QR."""
