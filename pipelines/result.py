"""The public result type: a `Record` with methods for simulation, conversion and export."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from sympy import Expr

from dynamics.errors import InputError
from dynamics.results.record import Record

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from discover.network import LearnedSystem
    from pinn.solvers.collocation.network import WindowedNetwork
    from pipelines.forecast.simulation import Simulation


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(Record):
    """The complete output of a job. `save` writes it, and `load` restores every field."""

    def network(self, name: str) -> WindowedNetwork | LearnedSystem:
        """Rebuild one of `networks`: "curve:NAME" or "states:RUN" of a fit, or "slopes" of a discovery."""
        if name not in self.networks:
            raise InputError(f"There is no network {name!r}. This result has: {', '.join(self.networks) or 'none'}.")
        from discover.network import LearnedSystem
        from pinn.solvers.collocation.network import WindowedNetwork

        weights = self.networks[name]
        try:
            return LearnedSystem.from_dict(weights) if name == "slopes" else WindowedNetwork(**weights)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise InputError(f"The network {name!r} is damaged ({error}). Restore the result, or fit again.") from None

    def simulate(self, times: Iterable[Any] | None = None, **options: Any) -> Simulation:
        """Return a forecast with bands, optionally for another scenario. `pipelines.simulate` lists `options`."""
        from pipelines.forecast.simulation import simulate

        return simulate(self, times, **options)

    def to_frame(self, table: Literal["curves", "constants", "errors"] = "curves") -> pd.DataFrame:
        """Return the table of curves.csv, the constants with their intervals, or the error metrics."""
        from pipelines.text import frames

        builders = {
            "curves": frames.build_curves_frame,
            "constants": frames.build_constants_frame,
            "errors": frames.build_errors_frame,
        }
        if table not in builders:
            raise InputError(f"There is no table {table!r}. Choose: {', '.join(builders)}.")
        return builders[table](self)

    def to_sympy(self, run: str | None = None) -> dict[str, Expr]:
        """Return each right-hand side with all values substituted. An input or a free curve is a function of t."""
        from pipelines.export.exported_model import build_exported_model

        return build_exported_model(self, run).expand_formulas()

    def to_torch(self, run: str | None = None) -> torch.nn.Module:
        """Return a module whose `forward(t, state)` is the right-hand side, with trainable constants."""
        namespace: dict[str, Any] = {"__name__": __name__}
        exec(self.export("torch", run), namespace)  # it has only numbers, validated identifiers and quoted names
        return namespace["Model"]()

    def export(self, to: str, run: str | None = None) -> str:
        """Return the text of a standalone file. `to` is "latex", "python", "sbml", "sympy" or "torch"."""
        from pipelines.export import export_result

        return export_result(self, to, run)

    def _repr_html_(self) -> str:
        from pipelines.report.page import render_notebook_view

        return render_notebook_view(self)

    def __repr__(self) -> str:
        from pipelines.text.summary import format_summary

        return format_summary(self)
