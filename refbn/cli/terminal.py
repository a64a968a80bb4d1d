"""Results go to standard output; notices and progress go to standard error."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from refbn.markup import printable
from refbn.progress import Progress


def tell(message: str) -> None:
    try:
        print(f"refbn: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:  # no one is listening, which is no reason to give up the work
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


@contextmanager
def progress_line(what: str) -> Iterator[Progress | None]:
    """A line with the time left, once work has taken half a second, if someone is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    start = shown = time.monotonic()
    first: int | None = None  # resumed work does not start from zero

    def show(done: int, total: int) -> None:
        nonlocal shown, first
        first = done - 1 if first is None else first
        now = time.monotonic()
        if now - start >= 0.5 and now - shown >= 0.1:
            shown = now
            minutes, seconds = divmod(round((now - start) / (done - first) * (total - done)), 60)
            line = f"{what} {done:,} of {total:,}, about {minutes}:{seconds:02} left"
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if shown != start:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
