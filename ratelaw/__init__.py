"""Turn measured time series into equations: the subcommands of `ratelaw`, as functions."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from discover import Grammar
    from dynamics.errors import FitError, InputError
    from pipelines import FailedFit, Result, batch, compare, distil, import_model, load, save, simulate
    from pipelines import calibrate as fit
    from pipelines import identify as discover

__all__ = [
    "FailedFit",
    "FitError",
    "Grammar",
    "InputError",
    "Result",
    "batch",
    "compare",
    "discover",
    "distil",
    "fit",
    "import_model",
    "load",
    "save",
    "simulate",
]

# lazy_loader can neither import from another package nor rename. All other names come from `pipelines`.
_IMPORT_PATHS = {
    "FitError": "dynamics.errors:FitError",
    "Grammar": "discover:Grammar",
    "InputError": "dynamics.errors:InputError",
    "discover": "pipelines:identify",
    "fit": "pipelines:calibrate",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ratelaw' has no attribute {name!r}. It has: {', '.join(__all__)}.")
    return resolve_name(_IMPORT_PATHS.get(name, f"pipelines:{name}"))


def __dir__() -> list[str]:
    return __all__
