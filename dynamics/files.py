"""Read and decode a user's text file: a table, a model file, SBML or a part of a PEtab problem."""

from __future__ import annotations

import math
from pathlib import Path

import charset_normalizer

from dynamics.errors import InputError

# A table has too few letters to distinguish more code pages: given them all, the library decodes °C as Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def is_petab(path: object) -> bool:
    return isinstance(path, str | Path) and str(path).lower().endswith((".yaml", ".yml"))


def decode_text(content: bytes) -> str | None:
    """Return `content` as text with LF line endings, or None if it is not text in one of _ENCODINGS."""
    # Every byte must decode, but the natural-language score is disabled: it ranks Î± in cp1252 above α in UTF-8.
    text = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf
    ).best()
    if text is None or "\0" in str(text)[:2]:  # UTF-16 with no byte-order mark also decodes as UTF-8
        return None
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, max_bytes: int = 10_000_000) -> str:
    """Return the decoded content of `path`. An InputError's message omits the path, which the caller prepends."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"is larger than the limit of {max_bytes:,} bytes. Check that it is the right file.")
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}). Check the path.") from None
    if text is None:
        raise InputError("is not text in a known encoding. Save it again as UTF-8.")
    return text
