"""Train a transformer to estimate any network on a graph from the rows in its prompt.

With any-table in place of a graph, train the model that serves every graph.
"""

import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from refbn import api
from refbn.cli.arguments import options, outputs, training
from refbn.cli.terminal import print_json, progress_line
from refbn.emulation.construction import construct
from refbn.errors import InputError
from refbn.learning.kinds import TRAINERS
from refbn.learning.training import train
from refbn.report.text import paragraph


def add_arguments(parser: ArgumentParser) -> None:
    training.add_graph(parser)
    about = "the checkpoint, .npz; it is saved as training goes"
    options.add_output(parser, check_name=outputs.check_checkpoint, required=True, help=about)
    parser.set_defaults(resumes=True)
    about = "go on with the run in FILE, with its settings, as repeating a stopped command does; "
    about += "more --steps extend a finished one"
    parser.add_argument("--resume", action="store_true", help=about)
    choice = parser.add_mutually_exclusive_group()
    about = "begin from this model's weights and settings"
    options.add_input(choice, "--start", metavar="MODEL", help=about)
    about = "begin from the construction for add-one counting, at this sharpness, such as 2"
    choice.add_argument("--start-sharpness", metavar="C", type=float, help=about)
    options.add_json(parser)
    training.add_settings(parser)


def run(arguments: Namespace) -> int:
    path, start = arguments.output, time.monotonic()
    given, first_model = training.given(arguments), arguments.start
    kind = arguments.network if arguments.network in TRAINERS else None
    if kind and arguments.data is not None:
        raise InputError(f"{kind} is trained on synthetic tables alone, so it takes no --data")
    graph = api.load_graph("chain") if kind else training.graph(arguments)  # a kind ignores it
    if arguments.start_sharpness is not None:
        first_model = construct(graph, prior=1, sharpness=arguments.start_sharpness)
    with progress_line("step") as progress:
        model = train(
            graph,
            kind=kind,
            start=first_model,
            checkpoint=path,
            resume=arguments.resume,
            progress=progress,
            **given,
        )
    seconds, tenth = time.monotonic() - start, max(1, len(model.losses) // 10)
    first, last = float(model.losses[:tenth].mean()), float(model.losses[-tenth:].mean())
    if arguments.json:
        figures = {"seconds": seconds, "first_loss": first, "last_loss": last}
        print_json({"settings": asdict(model.settings), **figures})
    else:
        earlier = f", after {model.earlier_steps:,} earlier ones" * bool(model.earlier_steps)
        print(
            paragraph(
                f"{path} is trained for {len(model.losses):,} steps{earlier}; this took "
                f"{seconds:.0f} s. "
                f"The {model.settings.loss} loss was {first:.4f} over the first tenth of them and "
                f"{last:.4f} over the last. To score it:"
            )
        )
        print(f"  refbn evaluate {path}" + " --data TABLE" * bool(kind))
    return 0
