"""Check someone else's implementation, and name its mistake."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from refbn.cli.arguments import checks, options
from refbn.cli.terminal import progress_line
from refbn.errors import InputError, listing

KINDS = (
    *("attention", "packed-attention", "paged-attention", "softmax", "multi-head", "sinusoids"),
    *("rotary", "layer-norm", "rms-norm", "adam", "gradient", "sampler", "fitter", "predictor"),
    *("inference", "em-step", "model"),
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(has_verdict=True)
    about = "such as my_kernel.py:attention; the file is run, as an import would run it"
    parser.add_argument("target", metavar="FILE_OR_MODULE:FUNCTION", help=about)
    about = f"what it computes: {', '.join(KINDS)} (default: attention, or model with --model)"
    parser.add_argument(
        "--kind",
        choices=KINDS,
        default="attention",
        metavar="K",
        help=about,
        type=lambda text: text.replace("_", "-"),
    )
    about = "for attention, the conventions of a library (default: torch's, with any options)"
    parser.add_argument("--preset", choices=("torch", "jax", "onnx", "flash"), help=about)
    about = "hand it this library's arrays (default: NumPy's, or another's if it refuses those)"
    parser.add_argument("--library", choices=("torch", "jax"), help=about)
    parser.add_argument(
        "--device", help="with --library: where, such as cuda or gpu (default: cpu)"
    )
    about = "a separate backward function of (*inputs, d_out, **options)"
    parser.add_argument(
        "--backward", metavar="FILE_OR_MODULE:FUNCTION", type=options.path, help=about
    )
    checks.add_settings(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from refbn import oracle  # this loads Hypothesis, which is slow

    settings: dict[str, Any] = checks.settings(arguments)
    if arguments.model is not None and arguments.kind == "attention":
        arguments.kind = "model"
    if (arguments.kind == "model") != (arguments.model is not None):
        raise InputError("--kind model and --model NAME go together")
    if arguments.model is not None:
        given = [*settings, *(flag for flag in ("preset", "backward") if getattr(arguments, flag))]
        own = "lengths", "returns", "stream", "angles", "allow_inconclusive"
        if others := [name for name in given if name not in ("dtype", "seed", *own)]:
            raise InputError(
                f"the check of a model takes {listing(own)}, and not {listing(others)}"
            )
        settings["lm"] = checks.model(arguments)
    if arguments.preset:
        settings["preset"] = arguments.preset
    if arguments.kind == "gradient" and not isinstance(settings.get("inputs"), list):
        raise InputError('give the shapes of the inputs, such as --set "inputs=[(3, 4), (4,)]"')
    check = getattr(oracle, f"check_{arguments.kind.replace('-', '_')}")

    def work() -> oracle.Report:
        # Whatever the user's code prints must not end up in a report that a program will read.
        with (
            redirect_stdout(sys.stderr),
            progress_line("stage" if arguments.model else "case") as progress,
        ):
            function = oracle.load(arguments.target)
            if arguments.backward:
                settings["backward"] = oracle.load(arguments.backward)
            loaded = [name for name in ("torch", "jax") if name in sys.modules]
            if arguments.device and not arguments.library and len(loaded) != 1:
                raise InputError("--device needs --library torch or --library jax")
            if arguments.library or arguments.device:
                adapt = getattr(oracle, f"from_{arguments.library or loaded[0]}")
                function = adapt(function, device=arguments.device or "cpu")
            report: oracle.Report = check(function, **{"progress": progress, **settings})
        return report

    return checks.conclude(work, arguments.json)
