"""Write test vectors for attention or a published model, or judge the answers to them."""

from argparse import ArgumentParser, Namespace

from refbn.cli.arguments import checks, options
from refbn.cli.terminal import tell
from refbn.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(has_verdict=True)
    parser.add_argument(
        "folder", metavar="FOLDER", type=options.path, help="where the vectors go, or are"
    )
    about = "judge the arrays in RESULTS/<case>/ instead of writing"
    parser.add_argument("--judge", metavar="RESULTS", type=options.path, help=about)
    checks.add_settings(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    from refbn import oracle  # this loads Hypothesis, which is slow

    settings = checks.settings(arguments)
    model = checks.model(arguments)
    if arguments.judge is None:
        settings["model"] = model
        oracle.write_vectors(arguments.folder, **settings)
        tell(f"wrote the vectors; {arguments.folder}/manifest.json lists them")
        return 0
    if settings.keys() - {"seed"}:
        raise InputError("--judge takes its settings from the manifest, so give none")
    return checks.conclude(
        lambda: oracle.judge_vectors(arguments.folder, arguments.judge, model=model), arguments.json
    )
