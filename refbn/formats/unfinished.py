"""Training that is not finished is work that can be lost, so no other write may replace its file.

A run that has stopped is known by its checkpoint. A run that is going on also holds a lock, which
the operating system gives up when the process ends, however it ends.
"""

import json
import os
import sqlite3
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from refbn.errors import InputError
from refbn.formats.source import Path

_own: ContextVar[frozenset[str]] = ContextVar("own_runs", default=frozenset())
NPY_HEADER = 128  # bytes before the numbers of a small array
MAX_ABOUT = 2**26  # bytes


def is_unfinished(about: Mapping[str, Any], has_moments: bool, has_no_step: bool) -> bool:
    """A release that wrote neither "run" nor "order" kept moments for unfinished runs alone."""
    return "run" in about or ("order" not in about and (has_moments or has_no_step))


def require_no_run(path: Path) -> None:
    """Refuse a path that some run needs, unless the caller is that run."""
    if (final := os.path.realpath(path)) in _own.get():
        return
    if os.path.exists(_lock_file(final)):
        with _locked(path):
            pass
    if _holds_run(final):
        raise InputError(
            f"cannot write {os.fspath(path)}: it holds an unfinished run, which would be lost; "
            "finish that run, or delete the file"
        )


@contextmanager
def running(*paths: Path) -> Iterator[None]:
    """For the run that saves to these paths: it alone may write them until the block ends."""
    with _locked(paths[0]):
        token = _own.set(_own.get().union(map(os.path.realpath, paths)))
        try:
            yield
        finally:
            _own.reset(token)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """SQLite is the one lock on a file that Python has on every system. Nothing is stored in it."""
    lock = _lock_file(os.path.realpath(path))
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(closing(sqlite3.connect(lock, timeout=0)))
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.Error as error:  # of any other cause, the write itself says more
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise InputError(
                    f"cannot write {os.fspath(path)}: another run is writing it now"
                ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                os.remove(lock)


def _lock_file(final: str) -> str:
    folder, name = os.path.split(final)
    return os.path.join(folder, f".{name[:200]}.lock")


def _holds_run(final: str) -> bool:
    """It reads only the archive's description. A file that is damaged holds no run."""
    if not (os.path.isfile(final) and zipfile.is_zipfile(final)):
        return False
    with suppress(Exception), zipfile.ZipFile(final) as archive:  # as in archives.py
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        with archive.open("about.npy") as member:
            about = json.loads(member.read(MAX_ABOUT).partition(b"\n")[2])
        has_no_step = sizes.get("losses.npy") == NPY_HEADER
        return is_unfinished(about, "adam.mean.npy" in sizes, has_no_step)
    return False
