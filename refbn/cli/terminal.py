"""The process's streams and signals. Results go to standard output, and the rest to error."""

import argparse
import io
import json
import os
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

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


class Stopped(KeyboardInterrupt):
    def __init__(self, signal: int) -> None:
        self.signal = signal


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """A kill, or a closed terminal, saves the run and removes the drafts, as Ctrl-C does."""

    def stop(number: int, _: object) -> None:
        raise Stopped(number)

    is_main = threading.current_thread() is threading.main_thread()
    known = [each for each in signal.Signals if is_main and each.name in ("SIGTERM", "SIGHUP")]
    taken = [each for each in known if signal.getsignal(each) == signal.SIG_DFL]  # not by nohup
    for each in taken:
        signal.signal(each, stop)
    try:
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)


def prepare_streams() -> None:
    """Python makes a closed stream None, and print then sends the notices into the results."""
    if sys.stdout is None:  # opened for reading, so that a result is not lost in silence
        sys.stdout = io.TextIOWrapper(io.FileIO(os.open(os.devnull, os.O_RDONLY), "w"))
    if sys.stderr is None:
        sys.stderr = io.TextIOWrapper(io.FileIO(os.devnull, "w"), errors="backslashreplace")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output is a data file, and must hold any name whatever the locale.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8")
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def closed_pipe_ignored() -> Iterator[None]:
    """Hold the report back until the verdict is known, so that a closed pipe cannot hide that."""
    with redirect_stdout(io.StringIO()) as report:
        yield
    try:
        sys.stdout.write(report.getvalue())
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def ignore_interrupts() -> None:
    """In a worker, which its parent will stop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class HelpFormatter(argparse.HelpFormatter):
    """Help that keeps paragraphs apart, and never breaks an example or a flag across lines."""

    def _split_lines(self, text: str, width: int) -> list[str]:
        words = " ".join(text.split())
        return textwrap.wrap(words, width, break_long_words=False, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = (
            [each] if each.startswith("Example:") else self._split_lines(each, width - len(indent))
            for each in text.strip().split("\n\n")
        )
        return "\n\n".join("\n".join(indent + line for line in lines) for lines in paragraphs)
