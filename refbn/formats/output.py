"""The one place that writes files. Each appears whole or not at all, and never over a run."""

import gzip
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from refbn.errors import InputError, excerpt
from refbn.formats.source import Path
from refbn.formats.unfinished import require_no_run


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Write beside the path, and take its place only when the block has finished."""
    with _explained(path):
        if is_stream(path):
            descriptor = _descriptor(path)
            with open(path if descriptor is None else os.dup(descriptor), "wb") as file:
                yield file
            return
        with _draft(path) as (file, final):
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            if os.path.exists(final):
                shutil.copymode(final, file.name)
            os.replace(file.name, final)


@contextmanager
def atomic_folder(path: Path) -> Iterator[pathlib.Path]:
    """The same for a folder, which must be new or empty."""
    with _explained(path):
        final = pathlib.Path(path).resolve()
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise OSError(0, "it exists, and is not an empty folder")
        draft = final.parent / f".refbn-{secrets.token_hex(6)}.tmp"
        draft.mkdir()
        try:
            yield draft
            if final.exists():
                # It may be someone's working directory, so it is filled, not swapped.
                for entry in sorted(draft.iterdir(), key=pathlib.Path.is_file):
                    entry.rename(final / entry.name)
            else:
                draft.rename(final)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def require_writable(path: Path) -> None:
    """Find out, before the work, whether atomic_file would fail after it."""
    with _explained(path):
        if (descriptor := _descriptor(path)) is not None:
            os.write(descriptor, b"")
        elif not is_stream(path):
            with _draft(path):
                pass


def write_text(path: Path, pieces: Iterable[str]) -> None:
    """UTF-8 text, gzipped if the name ends in .gz."""
    with atomic_file(path) as file:
        encoded = (piece.encode() for piece in pieces)
        if os.fspath(path).lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed:
                compressed.writelines(encoded)
        else:
            file.writelines(encoded)


def extension(path: Path) -> str:
    """The extension that names the format: ".bif" for "Alarm.BIF.gz"."""
    if not isinstance(path, str | os.PathLike) or path in ("", "-"):
        raise InputError(f"expected the name of a file to write, not {excerpt(path)}")
    return os.path.splitext(os.fspath(path).lower().removesuffix(".gz"))[1]


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor must be written to, and never replaced."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or _descriptor(path) is not None


def _descriptor(path: Path) -> int | None:
    """1 for /dev/stdout, or a link to it. Opened again, it would lose its place in a log."""
    for _ in range(40):  # links may form a loop
        folder, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(name)
        if os.path.islink(path):
            path = os.path.join(folder, os.readlink(path))
    return None


@contextmanager
def _draft(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    final = os.path.realpath(path)  # so that a link is written through, not replaced
    if os.path.isdir(final) or os.fspath(path).endswith(("/", os.sep)):
        raise OSError(0, "it is a folder")
    with suppress(FileNotFoundError):
        os.close(os.open(final, os.O_WRONLY))  # fails on a read-only file, and changes nothing
    if not os.path.isdir(os.path.dirname(final)):
        raise OSError(0, "its folder does not exist")
    require_no_run(path)
    draft = os.path.join(os.path.dirname(final), f".refbn-{secrets.token_hex(6)}.tmp")
    with open(draft, "xb") as file:
        try:
            yield file, final
        finally:
            with suppress(OSError):
                file.close()
            with suppress(FileNotFoundError):
                os.remove(draft)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
    except UnicodeEncodeError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error}") from None
