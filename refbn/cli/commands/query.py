"""Give the exact posterior of some variables, given the states of others."""

import itertools
from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.cli.arguments import inputs, options
from refbn.cli.arguments.pairs import parse_evidence
from refbn.cli.terminal import print_json
from refbn.errors import InputError
from refbn.markup import printable
from refbn.report.text import columns


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser)
    about = "a variable; for several, their joint posterior"
    parser.add_argument("targets", metavar="TARGET", nargs="+", help=about)
    options.add_given(parser, "the evidence")
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    network = inputs.load_tables(arguments)
    graph, targets = network.graph, arguments.targets
    if pairs := [name for name in targets if "=" in name and name not in graph.states]:
        raise InputError(f"{pairs[0]!r} is no variable; evidence goes after --given")
    given = parse_evidence(graph, arguments.given)
    probabilities = api.query(network, targets, given=given)
    states = [graph.states[name] for name in targets]
    if arguments.json:
        found = {"targets": targets, "states": states, "given": given}
        print_json({**found, "probabilities": probabilities.tolist()})
        return 0
    evidence = ", ".join(f"{name}={state}" for name, state in given.items())
    print(printable(f"P({', '.join(targets)}{' | ' * bool(given)}{evidence})"))
    cells = zip(itertools.product(*states), probabilities.flat, strict=True)
    lines = [[*names, f"{p:.6f}" if p >= 1e-4 or not p else f"{p:.3e}"] for names, p in cells]
    print(columns([*targets, "probability"], lines, left=len(targets)))
    return 0
