"""Translation of PEtab's observables and measurements into series: formulas, [noise] entries and table cells."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from dynamics.errors import InputError, add_error_prefix, require_among
from dynamics.formats.mathematics import format_product, parse_number
from dynamics.formats.network import Network
from dynamics.formats.petab_files import PetabFiles, Row, index_rows, lookup_name

_MAX_SERIES_COUNT = 1000
_NOISE_KIND_BY_DISTRIBUTION = {
    "normal": "normal",
    "laplace": "laplace",
    "log-normal": "lognormal",
    "log-laplace": "log-laplace",
}


class _SeriesKey(NamedTuple):
    identifier: str  # of the observable
    observable_parameters: tuple[str, ...]
    noise_parameters: tuple[str, ...]  # "" for a number, which may differ between the rows of one series


def translate_observables(
    files: PetabFiles, network: Network, translate_formula: Callable[[str, Mapping[str, str]], str]
) -> tuple[dict[str, dict[str, str]], list[dict[str, float]]]:
    """Add each series' formula to `network`. Return the [noise] entries, and each measurement's table cells.

    `translate_formula(text, local_names)` converts a PEtab formula. A measurement's value is its last cell.
    """
    observables = index_rows(files.tables.get("observable", []), "observableId")
    rows = files.tables.get("measurement", [])
    groups = _group_measurements(rows, observables)
    if len(groups) > _MAX_SERIES_COUNT:
        raise InputError(
            f"{files.paths[0]}: the limit is {_MAX_SERIES_COUNT} observables, each set of parameters being one."
        )
    series_counts = Counter(key.identifier for key in groups)
    series_numbers: Counter[str] = Counter()
    noise = {}
    cells: list[dict[str, float]] = [{} for _ in rows]
    for (identifier, observable_parameters, noise_parameters), row_indices in groups.items():
        observable = observables[identifier]
        series_numbers[identifier] += 1
        suffix = f"_{series_numbers[identifier]}" if series_counts[identifier] > 1 else ""
        name = network.allocate_name(identifier + suffix)
        with add_error_prefix(rows[row_indices[0]].location):
            placeholders = _list_placeholders(observable, "observable", len(observable_parameters), files.version)
            local_names = {
                placeholder: translate_formula(text, {})
                for placeholder, text in zip(placeholders, observable_parameters, strict=True)
            }
            placeholders = _list_placeholders(observable, "noise", len(noise_parameters), files.version)
            for position, placeholder in enumerate(placeholders):
                texts = [rows[index].get_list("noiseParameters")[position] for index in row_indices]
                if len(set(texts)) == 1:
                    local_names[placeholder] = translate_formula(texts[0], {})
                    continue
                local_names[placeholder] = column = network.allocate_name(f"{name}_sd")
                for index, text in zip(row_indices, texts, strict=True):
                    cells[index][column] = float(text)
        with add_error_prefix(observable.location):
            network.rules[name] = translate_formula(observable.get_required("observableFormula"), local_names)
            sd_formula = translate_formula(observable.get_required("noiseFormula"), local_names | {identifier: name})
            noise[name] = _build_noise_entry(observable, sd_formula)
        for index in row_indices:
            with add_error_prefix(rows[index].location):
                cells[index][name] = rows[index].get_number("measurement")
    return noise, cells


def _group_measurements(rows: list[Row], observables: Mapping[str, Row]) -> dict[_SeriesKey, list[int]]:
    """Return the indices of the measurement `rows` in each series."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        with add_error_prefix(row.location):
            require_among(row.get_required("observableId"), observables, "an observable")
        noise_parameters = [text if parse_number(text) is None else "" for text in row.get_list("noiseParameters")]
        key = _SeriesKey(row.get("observableId"), tuple(row.get_list("observableParameters")), tuple(noise_parameters))
        groups[key].append(index)
    return groups


def _list_placeholders(observable: Row, kind: str, value_count: int, version: int) -> list[str]:
    """Return the names of the "observable" or "noise" placeholders, of which there must be `value_count`."""
    identifier = observable.get("observableId")
    if version == 1:
        formulas = f"{observable.get('observableFormula')} {observable.get('noiseFormula')}"
        numbers = map(int, re.findall(rf"\b{kind}Parameter(\d\d?)_{identifier}\b", formulas))
        names = [f"{kind}Parameter{index + 1}_{identifier}" for index in range(max(numbers, default=0))]
    else:
        names = observable.get_list(f"{kind}Placeholders")
    if len(names) != value_count:
        raise InputError(f"'{identifier}' takes {len(names)} {kind}Parameters, and this row gives {value_count}.")
    return names


def _build_noise_entry(observable: Row, sd_formula: str) -> dict[str, str]:
    scale = observable.get("observableTransformation") or "lin"
    require_among(scale, ("lin", "log", "log10"), "a supported observableTransformation")
    distribution = observable.get("noiseDistribution") or "normal"
    if scale != "lin":
        distribution = f"log-{distribution}"
    if scale == "log10":
        sd_formula = format_product("ln(10)", sd_formula)
    kind = lookup_name(distribution, _NOISE_KIND_BY_DISTRIBUTION, "a supported noiseDistribution")
    return {"kind": kind, "sd": sd_formula}
