"""Unknown equations in, formulas out."""

from typing import TYPE_CHECKING

from dynamics.lazy import importer

if TYPE_CHECKING:
    from discover.discovery import equations
    from discover.distillation import distil
    from discover.network import learn
    from discover.results import Discovery, Distillation, Law
    from discover.symbolic.grammar import Grammar

__all__ = ["Discovery", "Distillation", "Grammar", "Law", "distil", "equations", "learn"]

_HOMES = {
    "Discovery": "results",
    "Distillation": "results",
    "Grammar": "symbolic.grammar",
    "Law": "results",
    "distil": "distillation",
    "equations": "discovery",
    "learn": "network",
}
__getattr__ = importer(__name__, _HOMES)
