"""The end-to-end jobs of `ratelaw fit`, `discover` and `distil`, as functions."""

import lazy_loader

# The names are listed in __init__.pyi. They load on first use, since torch, Numba and SymPy take seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
