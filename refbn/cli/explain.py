"""Trace one prediction step by step, or write a page on which to explore them all."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from refbn.bayes.graph import Graph
from refbn.cli import inputs, options, outputs
from refbn.cli.terminal import print_json, progress_line, tell
from refbn.emulation.construction import construct
from refbn.emulation.explanation import explain, with_sharpness
from refbn.emulation.model import Model
from refbn.emulation.prompt import earlier
from refbn.emulation.questions import complete_query, example_variable
from refbn.errors import InputError, excerpt, nearest, notify
from refbn.formats.output import write_text
from refbn.learning.checkpoints import load_model
from refbn.randomness import generator
from refbn.report import explanation as report
from refbn.report.page import explore_page


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="asia, or the graph of --model")
    parser.set_defaults(network=None)
    options.add_prompt(parser, ("-n", "--rows"), n=12)
    about = "the variable to predict (default: one with a small table and several parents)"
    parser.add_argument("--target", metavar="X", help=about)
    about = "the query's values (default: the commonest in the rows)"
    parser.add_argument(
        "--given", metavar="A=a", nargs="+", action="extend", default=[], help=about
    )
    about = "also write one page, which needs no network, with every target and a sharpness slider"
    parser.add_argument("--html", metavar="FILE", help=about)
    about = "the score that an agreeing parent adds; with --model, a factor on its last scores"
    parser.add_argument("--sharpness", metavar="C", type=float, help=about)
    options.add_model(parser)
    options.add_construction(parser)
    options.add_prior(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    if arguments.html is not None:
        outputs.check_page(arguments.html, arguments.network, arguments.data, arguments.model)
    model, examples = _load(arguments)
    graph, rows, truth = examples.graph, examples.rows, examples.truth
    graph.require_tables_fit()
    given = _parse_given(graph, arguments.given)
    target = example_variable(graph, given) if arguments.target is None else arguments.target
    graph.column(target)
    _check_given(model.graph, target, given)
    query, sharpness = complete_query(model.graph, rows, target, given), arguments.sharpness
    tuned = model if sharpness is None else with_sharpness(model, sharpness)
    (found,) = explain(tuned, graph, rows, query[None], target, truth)
    if arguments.html is not None:
        with progress_line("variable") as progress:
            page = explore_page(model, found, sharpness, rows, truth, examples.origin, progress)
        write_text(arguments.html, [page])
    if arguments.json:
        print_json(report.as_json(found, rows))
    else:
        print(report.describe(found, rows, examples.origin, sharpness))
    if arguments.html is not None:
        tell(f"wrote {arguments.html}; open it in a browser")
    return 0 if found.distance <= found.bound else 1


def _load(arguments: Namespace) -> tuple[Model, inputs.Examples]:
    rng = generator(arguments.seed)
    if arguments.model is not None:
        if arguments.prior or arguments.construction != "general":
            raise InputError("--prior and --construction choose weights, and so does --model")
        return inputs.load_examples_for(load_model(arguments.model), arguments, rng)
    if arguments.network is None:
        arguments.network = "asia"
        if arguments.data is not None:
            tell("notice: no NETWORK was given, so it is asia")
    examples = inputs.load_examples(arguments, rng)
    return construct(examples.graph, kind=arguments.construction, prior=arguments.prior), examples


def _parse_given(graph: Graph, texts: Sequence[str]) -> dict[str, int]:
    given: dict[str, int] = {}
    for text in texts:
        # Either name may hold an equals sign of its own, as the state <=50K does.
        cuts = [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]
        if not cuts:
            raise InputError(
                f"--given takes VARIABLE=STATE, not {excerpt(text)}; NETWORK goes before it"
            )
        known = [(name, state) for name, state in cuts if name in graph.states]
        fitting = [(name, state) for name, state in known if state in graph.states[name]]
        name, state = (fitting or known or cuts)[0]
        graph.column(name)
        if state not in (states := graph.states[name]):
            hint = (
                "put a space between two pairs"
                if re.search(",.*=", state)
                else nearest(state, states)
            )
            raise InputError(f"unknown state {excerpt(state)} of {name!r}; {hint}")
        if given.setdefault(name, states.index(state)) != states.index(state):
            raise InputError(f"--given has two states for {name!r}")
    return given


def _check_given(graph: Graph, target: str, given: dict[str, int]) -> None:
    if target in given:
        raise InputError(f"{target!r} is the target, so it cannot be given too")
    for name in given:
        if name not in earlier(graph, target):
            notify(
                f"{name!r} is ignored: it is generated after {target!r}, and the model predicts a "
                "variable from its parents, not from later evidence"
            )
