"""Formulas proposed by PySR, which runs in a worker process of its own."""

from discover.symbolic.pysr.client import start, stop
from discover.symbolic.pysr.installation import SearchPlan, resolve_search
from discover.symbolic.pysr.preparation import install_pysr
from discover.symbolic.pysr.proposer import propose

__all__ = ["SearchPlan", "install_pysr", "propose", "resolve_search", "start", "stop"]
