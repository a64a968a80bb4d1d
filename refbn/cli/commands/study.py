"""Run an experiment that tests a well-known claim about attention.

The exit status is 1 if the claim does not hold. With no NAME, the command lists the studies and
their claims.

Example: refbn study from-construction
"""

from argparse import ArgumentParser, Namespace

from refbn.cli.arguments import options
from refbn.cli.terminal import print_json, progress_line
from refbn.errors import InputError
from refbn.report import study as report
from refbn.report.text import paragraph
from refbn.studies import STUDIES, study


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(has_verdict=True)
    about = f"the study to run: {', '.join(STUDIES)}"
    parser.add_argument("name", metavar="NAME", nargs="?", help=about)
    options.add_plot(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    if arguments.name is None:
        return _list(arguments)
    with progress_line("part") as progress:
        finding = study(arguments.name, seed=arguments.seed, progress=progress)
    if arguments.plot is not None:
        report.plot(arguments.plot, finding, arguments.name)
    if arguments.json:
        print_json({"study": arguments.name, "seed": arguments.seed, **report.as_json(finding)})
    else:
        print(report.describe(finding))
    return 0 if finding.holds else 1


def _list(arguments: Namespace) -> int:
    if arguments.plot is not None:
        raise InputError("--plot needs the name of a study")
    claims = {name: module.CLAIM for name, module in STUDIES.items()}
    if arguments.json:
        print_json({"studies": claims})
    else:
        print(
            "\n\n".join(f"refbn study {name}\n{paragraph(claim)}" for name, claim in claims.items())
        )
    return 0
