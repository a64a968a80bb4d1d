"""The command line: the only code that prints or exits. Each command is one file.

Little is imported at the top, so that Ctrl-C is handled while NumPy is still loading.
"""

import argparse
import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import refbn
from refbn.cli.terminal import (
    HelpFormatter,
    Stopped,
    closed_pipe_ignored,
    prepare_streams,
    signals_as_interrupts,
    tell,
)
from refbn.errors import ClosedFormError, InputError, InputNotice, running_command

COMMANDS = (
    *("emulate", "explain", "sample", "fit", "generate", "query", "impute", "log-likelihood"),
    *("discover", "compare", "convert", "train", "evaluate", "sweep", "export"),
    *("check", "vectors", "text", "study", "forecast", "order-book", "translate"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 success, 1 a check or claim failed, 2 bad input, 128 + a signal stopped it."""
    try:
        with signals_as_interrupts():
            prepare_streams()
            return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt as stop:
        return 128 + stop.signal if isinstance(stop, Stopped) else 130


def _run(argv: Sequence[str]) -> int:
    from refbn.cli.arguments.outputs import check_paths
    from refbn.training import keep_freed_memory

    wanted = [name for name in COMMANDS if name in argv[:1]]  # so that no other is imported
    status = 0  # if the reader leaves while the results are still being written
    try:
        try:
            arguments = build_parser(wanted or COMMANDS).parse_args(argv or ["--help"])
            keep_freed_memory()
            with warnings.catch_warnings(), running_command(arguments.flags):
                warnings.simplefilter("always", InputNotice)
                warnings.simplefilter("ignore", DeprecationWarning)  # between other libraries
                tell_once = functools.cache(tell)
                warnings.showwarning = lambda message, *_, **__: tell_once(f"notice: {message}")
                check_paths(arguments)
                with closed_pipe_ignored() if arguments.has_verdict else nullcontext():
                    return (status := int(arguments.run(arguments)))
        finally:
            sys.stdout.flush()
    except ClosedFormError as error:
        tell(f"error: {error}")
        return 1
    except InputError as error:
        tell(f"error: {error}")
    except MemoryError:
        tell("error: out of memory; try fewer rows or a smaller network")
    except OSError as error:
        # Python flushes standard output again on its way out, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return status
        tell(f"error: {error}" if error.filename else f"error: cannot write: {error.strerror}")
    return 2


def build_parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="refbn",
        description="refbn runs transformers that read rows of data in their prompt, and compute "
        "the maximum likelihood estimate (MLE) of a Bayesian network's probability tables.",
        epilog="`refbn COMMAND --help` explains a command.\n\nStart with: refbn emulate",
        formatter_class=HelpFormatter,
        allow_abbrev=False,  # a new flag must not change what an old abbreviation means
    )
    parser.add_argument("--version", action="version", version=f"refbn {refbn.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"refbn.cli.commands.{name.replace('-', '_')}")
        about = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=re.split(r"(?<=\.)\s", about)[0],  # the first sentence
            description=about,
            formatter_class=HelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(
            run=module.run, inputs=[], outputs={}, resumes=False, has_verdict=False
        )
        module.add_arguments(command)
        command.set_defaults(flags=set(re.findall("--[a-z-]+", command.format_usage())))
    return parser
