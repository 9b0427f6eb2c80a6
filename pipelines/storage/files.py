"""Atomic replacement of a set of files, which survives an error, a full disk, a kill or a concurrent writer.

No operating system renames several files at once. The new files are therefore written to a temporary directory, which
is renamed to the staging directory when it is complete. Then all old files move out, and only then the new files in.
The first file of the set moves out first and in last, so its presence means that the set is complete.
"""

from __future__ import annotations

import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from dynamics.errors import InputError

RESULT_FILE, CURVES_FILE, REPORT_FILE = OUTPUT_FILES = ("result.json", "curves.csv", "report.html")
ESTIMATES_FILE = "petab-estimates.tsv"  # written only for a fit of a PEtab problem

Content = bytes | Iterable[bytes]
_STALE_AGE_SECONDS = 3600  # a newer temporary directory may belong to a job that is still running


def check_writable(directory: Path, names: Iterable[str], sources: Any = ()) -> None:
    """Raise InputError if `directory` is not writable, or if one of the files `names` in it is an input of the job.

    `sources` is one input or a list of inputs. Those that are not paths are ignored.
    """
    ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write to {directory}: {ancestor} is not a writable directory. Choose another --out.")
    existing_paths = [(directory / name).resolve() for name in names if os.path.lexists(directory / name)]
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, str | os.PathLike) and Path(source).resolve() in existing_paths:
            raise InputError(f"Saving in {directory} would replace the input {source}. Choose another --out.")


def check_replaceable(directory: Path, names: Sequence[str], header_pattern: bytes, kind: str) -> None:
    """Raise InputError if any of the files `names` exists, unless the first starts with `header_pattern`.

    `kind` is what the message calls such a set of files, such as "result".
    """
    for _ in range(2):  # a concurrent writer may have started during the first check
        recover_pending_write(directory, names)
        existing_paths = [directory / name for name in names if os.path.lexists(directory / name)]
        if not existing_paths:
            return
        if has_header(directory / names[0], header_pattern) and all(path.is_file() for path in existing_paths):
            return
    raise InputError(
        f"{existing_paths[0]} is not part of a ratelaw {kind}, and would be replaced. Choose another --out."
    )


def has_header(path: Path, pattern: bytes) -> bool:
    """Return whether `path` is a file whose start, with white space removed, matches the regex `pattern`."""
    with suppress(FileNotFoundError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(re.match(pattern, b"".join(file.read(200).split())))
    return False


def write_files_atomically(directory: Path, contents: Mapping[str, Content]) -> None:
    """Write all of the files in `contents`, by file name, or leave all of them unchanged."""
    names = list(contents)
    temporary_directory = directory / f".ratelaw-{uuid.uuid4().hex}.part"
    temporary_directory.mkdir(parents=True)
    try:
        _remove_stale_temporary_directories(directory)
        for name, content in contents.items():
            with (temporary_directory / name).open("xb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
        if len(names) == 1:
            (temporary_directory / names[0]).replace(directory / names[0])
        else:
            with _create_lock(directory):
                _install_staged_files(directory, names)
                _swap_files(directory, names, temporary_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def recover_pending_write(directory: Path, names: Sequence[str]) -> None:
    """Wait for a writer that is replacing the files `names`, or complete the replacement of one that was killed."""
    if _get_staging_directory(directory, names).is_dir():
        try:
            with _create_lock(directory):
                _install_staged_files(directory, names)
        except OSError as error:
            raise InputError(
                f"{directory} holds no whole result: saving was interrupted, and cannot be finished ({error}). "
                "Close its files and make it writable, or copy it, then try again."
            ) from None


def _create_lock(directory: Path) -> FileLock:
    """Return the directory's lock, which the operating system releases when its holder exits.

    The lock file is never deleted, since two writers could then lock different files.
    """
    return FileLock(directory / ".ratelaw.lock", mode=0o666)


def _get_staging_directory(directory: Path, names: Sequence[str]) -> Path:
    return directory / f".{names[0]}.new"


def _swap_files(directory: Path, names: Sequence[str], temporary_directory: Path) -> None:
    """Stage and install the files in `temporary_directory`. Roll back if an old file cannot be moved."""
    staging_directory = _get_staging_directory(directory, names)
    try:
        temporary_directory.replace(staging_directory)
        _move_old_files(directory, names)
    except OSError as error:  # Windows cannot move a file that a spreadsheet has open
        if temporary_directory.exists():
            raise
        for name in reversed(names):
            if os.path.lexists(backup := staging_directory / f"{name}.old"):
                backup.replace(directory / name)
        unsaved_directory = staging_directory.replace(directory / f"unsaved-{uuid.uuid4().hex[:8]}")
        raise InputError(
            f"Cannot replace the files in {directory} ({error}). Close any program that has one open. "
            f"They are as they were, and the new ones are in {unsaved_directory}."
        ) from None
    finally:
        try:
            _install_staged_files(directory, names)
        except (KeyboardInterrupt, SystemExit):
            _install_staged_files(directory, names)
            raise


def _move_old_files(directory: Path, names: Sequence[str]) -> None:
    """Move each file whose replacement is still staged into the staging directory, as NAME.old."""
    staging_directory = _get_staging_directory(directory, names)
    for name in names:
        if (staging_directory / name).exists() and os.path.lexists(directory / name):
            (directory / name).replace(staging_directory / f"{name}.old")


def _install_staged_files(directory: Path, names: Sequence[str]) -> None:
    """Move any staged files into `directory`. This is idempotent, and can be repeated after any interruption."""
    staging_directory = _get_staging_directory(directory, names)
    if staging_directory.is_dir() and not staging_directory.is_symlink():
        _move_old_files(directory, names)
        for name in reversed(names):
            if (staging_directory / name).exists():
                (staging_directory / name).replace(directory / name)
        shutil.rmtree(staging_directory)


def _remove_stale_temporary_directories(directory: Path) -> None:
    for path in directory.glob(f".ratelaw-{'[0-9a-f]' * 32}.part"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _STALE_AGE_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
