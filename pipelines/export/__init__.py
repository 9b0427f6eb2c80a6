"""Export of a result to formats that do not depend on ratelaw: SymPy, LaTeX, Python, torch and SBML."""

from __future__ import annotations

from dataclasses import replace

from dynamics.errors import InputError, suggest_name
from dynamics.results.infusions import add_overflow_terms
from dynamics.results.ramps import with_ramps
from dynamics.results.record import Record, with_network_system
from pipelines.export.exported_model import build_exported_model
from pipelines.export.latex import export_latex
from pipelines.export.reactions import extract_reaction_rates
from pipelines.export.source import export_source

FORMATS = ("latex", "python", "sbml", "sympy", "torch")


def export_result(result: Record, to: str, run: str | None = None) -> str:
    """Return the text of a file in the format `to`, with the constants, initial state and inputs of the run `run`."""
    if to.lower() not in FORMATS:
        raise InputError(f"There is no format {to!r}.{suggest_name(to, FORMATS)} Choose: {', '.join(FORMATS)}.")
    to = to.lower()
    if to == "latex":
        return export_latex(result, run)
    if to == "torch":
        result = with_network_system(result)
    result, reactions = extract_reaction_rates(result) if to == "sbml" else (result, ())
    if result.system and not result.system.form and to != "sympy":  # the others go to a solver
        result = replace(result, system=with_ramps(result.system, result.select_run(run)[1]))
    if result.system and result.system.infusions:  # the file's user may give the factor any value
        system, inputs = result.system, result.select_run(run)[1].inputs
        for infusion in system.infusions:
            system = add_overflow_terms(system, infusion, inputs)
        result = replace(result, system=system)
    if to == "sbml":
        from pipelines.export.sbml import export_sbml  # libSBML is slow to import

        return export_sbml(build_exported_model(result, run, reactions))
    return export_source(build_exported_model(result, run), to)
