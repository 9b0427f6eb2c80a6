"""Read a column as the labels of runs or series."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import pandas as pd

from dynamics.tables.cells import fold_name, remove_invisible_characters
from dynamics.tables.sheet import Sheet


def fill_sparse_labels(cells: pd.Series) -> pd.Series:
    """Forward-fill `cells` if each label is written only in the first row of its block, as in merged cells."""
    is_filled = cells.notna().to_numpy()
    if not is_filled[0] or is_filled.all():
        return cells
    has_adjacent_labels = (is_filled[1:] & is_filled[:-1]).any()
    if has_adjacent_labels and not cells[is_filled].is_unique:
        return cells
    return cells.iloc[np.flatnonzero(is_filled)[is_filled.cumsum() - 1]].set_axis(cells.index)


def read_labels(sheet: Sheet, name: str) -> np.ndarray:
    """Return the column `name` as an object array of strings, with sparse labels filled and "" where it is blank."""
    cells = sheet.cells[name]
    codes, unique_labels = pd.factorize(fill_sparse_labels(cells.mask(cells.eq("").fillna(False))))
    is_float = cells.dtype.kind == "f"
    texts = [
        f"{label:.15g}" if is_float else " ".join(remove_invisible_characters(str(label)).split())
        for label in unique_labels
    ]
    return np.array([*texts, ""], dtype=object)[codes]  # NaN has the code -1


def merge_label_variants(labels: np.ndarray, keys: pd.DataFrame) -> np.ndarray:
    """Replace variants such as `Low`, `low` and `low.` by the most frequent one.

    `keys` has a row for each label. Variants that have a key in common stay distinct, as the species S and s do.
    """
    variants_by_folded_label = defaultdict(list)
    for label in pd.Series(labels, dtype=object).value_counts().index:
        variants_by_folded_label[fold_name(label, keep_unit=True).rstrip(".")].append(label)
    labels = labels.copy()
    for canonical_label, *variants in variants_by_folded_label.values():
        for variant in variants:
            if keys[labels == canonical_label].drop_duplicates().merge(keys[labels == variant]).empty:
                labels[labels == variant] = canonical_label
    return labels


def build_run_labels(sheet: Sheet, run_columns: list[str], keys: pd.DataFrame) -> np.ndarray:
    """Return each row's labels in `run_columns` joined by "/", or "1" if there are no such columns."""
    if not run_columns:
        return np.full(len(keys), "1", dtype=object)
    labels_by_column = []
    for name in run_columns:
        labels = read_labels(sheet, name)
        sheet.require_filled(name, labels == "")
        labels_by_column.append(labels)
    run_labels = labels_by_column[0]
    for labels in labels_by_column[1:]:
        run_labels = run_labels + "/" + labels
    return merge_label_variants(run_labels, keys)
