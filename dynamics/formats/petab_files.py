"""The files of a PEtab problem, as text with source locations. The `petab` package supplies the schema and grammar.

Its readers are not used, because they fetch URLs and their errors name no row.
"""

from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from dynamics.errors import InputError, add_error_prefix, require_among
from dynamics.files import read_text
from dynamics.formats.mathematics import BooleanFormula, format_number, format_operation, parse_number

MAX_YAML_BYTES = 100_000
MAX_FORMULA_LENGTH = 5000
_MODEL_KIND = ""  # the key of the model file, beside the kinds of tables
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_OPERATIONS = {
    "+": "plus",
    "-": "minus",
    "*": "times",
    "/": "divide",
    "^": "power",
    "!": "not",
    "&&": "and",
    "||": "or",
}
_OPERATIONS |= {"<": "lt", "<=": "leq", ">": "gt", ">=": "geq", "==": "eq", "!=": "neq"}


@dataclass(frozen=True)
class Row:
    """A row of a PEtab table. Its methods' errors omit `location`, which the caller adds as a prefix."""

    location: str
    cells: dict[str, str]

    def get(self, column: str) -> str:
        """Return the stripped cell, or "" if it is absent or NaN."""
        text = self.cells.get(column, "").strip()
        return "" if text.lower() == "nan" else text

    def get_required(self, column: str) -> str:
        if not self.get(column):
            raise InputError(f"{column} is {'blank' if column in self.cells else 'missing'}. Fill it in.")
        return self.get(column)

    def get_identifier(self, column: str) -> str:
        if not _IDENTIFIER.fullmatch(text := self.get_required(column)):
            raise InputError(f"{column} {text[:60]!r} is not an identifier. Use letters, digits and _, a letter first.")
        return text

    def get_number(self, column: str, allowed_infinities: Iterable[float] = ()) -> float:
        text = self.get_required(column)
        value = float(text) if text.lower() in ("inf", "+inf", "-inf") else parse_number(text)
        if value is None or not (math.isfinite(value) or value in allowed_infinities):
            raise InputError(f"{column} {text[:60]!r} is not a finite number. Correct it.")
        return value

    def get_list(self, column: str) -> list[str]:
        """Return the semicolon-separated items of a cell."""
        return [part.strip() for part in self.get(column).split(";")] if self.get(column) else []


@dataclass(frozen=True)
class PetabFiles:
    version: int
    model: Path
    tables: dict[str, list[Row]]  # by their kind: parameter, condition, experiment, observable, measurement, mapping
    paths: tuple[Path, ...]  # of every file, the manifest first


def lookup_name(name: str, options: Mapping[str, Any], description: str) -> Any:
    """Return `options[name]`, or raise an InputError which says that `name` is not `description`."""
    require_among(name, options, description)
    return options[name]


def index_rows(rows: Sequence[Row], column: str) -> dict[str, Row]:
    """Return `rows` by their identifier under `column`, which must be unique."""
    row_by_identifier = {}
    for row in rows:
        with add_error_prefix(row.location):
            if (name := row.get_identifier(column)) in row_by_identifier:
                raise InputError(f"'{name}' is listed twice. Keep one row.")
            row_by_identifier[name] = row
    return row_by_identifier


def read_files(path: Path) -> PetabFiles:
    """Read the YAML manifest at `path` and the tables that it lists."""
    with add_error_prefix(str(path)):
        version, manifest = _read_manifest(path)
        names_by_kind = _list_file_names(manifest, version)
        for name in chain.from_iterable(names_by_kind.values()):
            if not isinstance(name, str) or re.match(r"\w\w+:|[/\\]{2}", name) or "\0" in name:
                raise InputError(f"{name!r} is not a file on this machine, and nothing is fetched. Name a local copy.")
            file_path = path.parent / name
            if os.path.exists(file_path) and not file_path.is_file():  # reading a pipe or a device may never end
                raise InputError(f"{name!r} is not a file. Check the path.")
    paths_by_kind = {kind: [path.parent / name for name in names] for kind, names in names_by_kind.items()}
    tables = {
        kind: [row for table_path in paths for row in _read_rows(table_path)]
        for kind, paths in paths_by_kind.items()
        if kind != _MODEL_KIND
    }
    all_paths = (path, *chain.from_iterable(paths_by_kind.values()))
    return PetabFiles(version, paths_by_kind[_MODEL_KIND][0], tables, all_paths)


def _list_file_names(manifest: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the list of file names for each kind of table, and for `_MODEL_KIND`."""
    names_by_kind = {
        key.removesuffix("s").removesuffix("_file"): value for key, value in manifest.items() if "_file" in key
    }
    models = names_by_kind.pop("sbml" if version == 1 else "model")
    if len(models) != 1:
        raise InputError("several models in one problem are not supported. Make a problem of each.")
    if version == 2:
        (model,) = models.values()
        if model["language"] != "sbml":
            raise InputError(f"the model language '{model['language']}' is not supported. Export it as SBML.")
        models = [model["location"]]
    names_by_kind.pop("visualization", None)
    names_by_kind[_MODEL_KIND] = models
    return {kind: [names] if isinstance(names, str) else names for kind, names in names_by_kind.items()}


def _read_manifest(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the major format version, and the validated entries of the YAML file's one problem."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        import jsonschema
        import yaml
        from petab.v1.yaml import validate_yaml_syntax
    except ImportError:
        raise InputError("PEtab needs the petab package. In ratelaw's directory, run: pip install '.[petab]'") from None
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise InputError("YAML's aliases are not supported. Write the names of the files out.")
        manifest = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    version = str(manifest.get("format_version")).split(".")[0] if isinstance(manifest, dict) else ""
    if version not in ("1", "2"):
        raise InputError("is not a PEtab problem: it needs a format_version of 1 or 2.0.0.")
    try:
        validate_yaml_syntax(manifest)
    except (jsonschema.ValidationError, ValueError, TypeError) as error:
        raise InputError(f"does not follow PEtab's schema: {getattr(error, 'message', str(error))[:200]}.") from None
    for name, extension in (manifest.get("extensions") or {}).items():
        if not isinstance(extension, dict) or extension.get("required", True):
            raise InputError(f"the PEtab extension '{name}' is not supported.")
    if version == "1" and len(manifest["problems"]) != 1:
        raise InputError("several problems in one file are not supported. Give each a file of its own.")
    file_entries = (
        {"parameter_file": manifest["parameter_file"], **manifest["problems"][0]} if version == "1" else manifest
    )
    return int(version), {str(key): value for key, value in file_entries.items() if value is not None}


def _read_rows(path: Path) -> list[Row]:
    with add_error_prefix(str(path)):
        try:
            lines = list(csv.reader(io.StringIO(read_text(path)), delimiter="\t"))
        except csv.Error as error:
            raise InputError(f"is not a table with tabs between its cells ({error}).") from None
        numbered_lines = [(row_number, cells) for row_number, cells in enumerate(lines, 1) if "".join(cells).strip()]
        (_, header), *body = numbered_lines or [(0, [])]
        header = [name.strip() for name in header]
        if len(header) == 1 and re.search("[,; ]", header[0]):
            raise InputError("has no tabs between its columns. Save it as tab-separated text.")
        if len(set(filter(None, header))) < len(list(filter(None, header))):
            raise InputError("has two columns of the same name. Keep one.")
        for row_number, cells in body:
            if "".join(cells[len(header) :]).strip():
                raise InputError(f"row {row_number} has more cells than the header. Check its tabs.")
    blank_cells = dict.fromkeys(header, "")
    return [
        Row(f"{path}, row {row_number}", blank_cells | dict(zip(header, cells, strict=False)))
        for row_number, cells in body
    ]


def translate_formula(text: str, resolve_identifier: Callable[[str], str]) -> str:
    """Return the PEtab formula `text` as a model-file formula, with `resolve_identifier` applied to each name."""
    if (number := parse_number(text)) is not None:
        return format_number(number)
    if _IDENTIFIER.fullmatch(text) and text not in ("true", "false"):
        return resolve_identifier(text)
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"a formula is past the limit of {MAX_FORMULA_LENGTH:,} characters.")
    # Use only the parse tree: the package's SymPy conversion would evaluate numbers of unbounded size.
    from petab.v1.math import sympify as grammar

    lexer = grammar.PetabMathExprLexer(grammar.InputStream(text.replace("**", "^")))
    parser = grammar.PetabMathExprParser(grammar.CommonTokenStream(lexer))
    for stage in (lexer, parser):
        stage.removeErrorListeners()
        stage.addErrorListener(grammar.MathErrorListener())

    def translate_node(node: Any) -> str:
        children = list(node.getChildren())
        tokens = [child.getText() if not child.getChildCount() else None for child in children]
        if tokens == [None] * 3:  # a comparison, whose operator is a rule of the grammar
            return format_operation(
                _OPERATIONS[children[1].getText()], [translate_node(children[0]), translate_node(children[2])]
            )
        match tokens:
            case [None] | [None, "<EOF>"]:
                return translate_node(children[0])
            case ["true" | "false" as token]:
                return BooleanFormula(int(token == "true"))
            case [str(token)]:
                return translate_formula(token, resolve_identifier)
            case ["(", None, ")"]:
                return translate_node(children[1])
            case [str(name), "(", None, ")"]:
                return format_operation(
                    name, [translate_node(argument) for argument in list(children[2].getChildren())[::2]]
                )
        return format_operation(
            _OPERATIONS[str(tokens[-2])], [translate_node(child) for child in children if child.getChildCount()]
        )

    try:
        return translate_node(parser.petabExpression())
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:80]
        raise InputError(f"{text[:80]!r} is not a formula ({reason}). Correct it.") from None
