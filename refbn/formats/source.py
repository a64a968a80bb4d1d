"""A file's bytes as text, whatever its compression and encoding."""

import codecs
import gzip
import io
import os
import sys
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, TypeAlias, cast

from refbn.errors import InputError

Path: TypeAlias = str | os.PathLike[str]
MEGABYTE = 2**20

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook; save the sheet as CSV",
    b"PAR1": "a Parquet file; save it as CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2; unpack it, or use gzip",
    b"RDX": "an R workspace; export from R with write.csv or write.bif",
    b"X\n\0\0\0": "an R object (.rds); export from R with write.csv or write.bif",
    b"\x80\x04\x95": "a pickle, which refbn never opens",
    b"\x80\x05\x95": "a pickle, which refbn never opens",
}


@dataclass(frozen=True)
class Source:
    data: bytes
    encoding: str

    def lines(self) -> IO[str]:
        """The text from its start, decoded as it is read, with line ends as they are."""
        return io.TextIOWrapper(io.BytesIO(self.data), self.encoding, "refbn.latin", newline="")

    def text(self) -> str:
        return unix_lines(self.lines().read())


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def label(path: Path) -> str:
    return "standard input" if path == "-" else os.fspath(path)


def short_label(path: Path) -> str:
    return os.path.basename(label(path))


def read_source(path: Path, limit: int) -> Source:
    return as_source(read_bytes(path, limit))


def as_source(data: bytes) -> Source:
    return Source(data, _encoding(data))


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a file, or standard input for "-", of at most `limit` bytes once decompressed."""
    try:
        with ExitStack() as files:
            stream = sys.stdin.buffer if path == "-" else files.enter_context(open(path, "rb"))
            data = _read_at_most(stream, limit)
        if data.startswith(b"\x1f\x8b"):
            data = _read_at_most(cast(IO[bytes], gzip.GzipFile(fileobj=io.BytesIO(data))), limit)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"the gzip data is damaged or cut short ({error})") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    return data


def _read_at_most(stream: IO[bytes], limit: int) -> bytes:
    data = io.BytesIO()
    while block := stream.read(MEGABYTE):
        if data.tell() + len(block) > limit:
            raise InputError(f"too large: the limit is {limit // MEGABYTE:,} MB, uncompressed")
        data.write(block)
    return data.getvalue()


def _encoding(data: bytes) -> str:
    if data.startswith(b"PK") and b"about.npy" in data[:64]:
        raise InputError("this is a trained model; it goes after --model, or to refbn evaluate")
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic) and b"\0" in data:
            raise InputError(f"this is {what}")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        declared = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        declared = "utf-16"
    elif data.startswith(codecs.BOM_UTF8):
        declared = "utf-8-sig"
    elif b"\0" in data:  # UTF-16 without a mark has a zero byte beside each ASCII letter
        even, odd = data[:200:2], data[1:200:2]
        if (even.count(0) > len(even) / 2) == (odd.count(0) > len(odd) / 2):
            raise InputError("this is not a text file")
        declared = "utf-16-be" if even.count(0) > odd.count(0) else "utf-16-le"
    else:
        return "utf-8" if _decodes(data, "utf-8") else "cp1252"
    if not _decodes(data, declared):
        raise InputError(f"the text starts as {declared.removesuffix('-sig')} but is damaged")
    return declared


def _decodes(data: bytes, encoding: str) -> bool:
    blocks = (data[start : start + MEGABYTE] for start in range(0, len(data), MEGABYTE))
    try:
        for _ in codecs.iterdecode(blocks, encoding):
            pass
    except UnicodeError:
        return False
    return True


def _as_latin(error: UnicodeError) -> tuple[str, int]:
    """Windows-1252 leaves five bytes undefined. Windows reads them as Latin-1, and so do we."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("latin-1"), error.end


codecs.register_error("refbn.latin", _as_latin)
