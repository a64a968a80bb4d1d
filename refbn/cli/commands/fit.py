"""Estimate a network's probability tables from data, with no transformer.

The command counts the rows, which gives the maximum likelihood estimate (MLE). With --missing em,
it uses expectation maximisation (EM), so that rows with missing cells count too.

Example: refbn fit asia --data rows.csv -o fitted.json
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from refbn import api
from refbn.bayes.checking import notice_left_out
from refbn.bayes.counting import estimate
from refbn.bayes.em import UNCHOSEN, Schedule, describe_convergence, fit_em
from refbn.bayes.fast_counting import fast_counts
from refbn.bayes.network import Network
from refbn.bayes.wording import describe_rows
from refbn.cli.arguments import inputs, options
from refbn.cli.terminal import progress_line, tell
from refbn.formats.networks.files import network_formatter
from refbn.formats.networks.network_json import format_json
from refbn.report.text import describe_tables


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser)
    options.add_prompt(parser)
    options.add_prior(parser)
    options.add_missing(parser)
    options.add_seed(parser)
    about = "save the network, as .bif or .json, instead of printing its tables"
    options.add_output(parser, check_name=network_formatter, help=about)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    schedule = Schedule(**inputs.em_settings(arguments), rng=arguments.seed)
    examples = inputs.load_examples(arguments)
    graph, rows = examples.graph, examples.rows
    network: Network
    counts: Mapping[str, NDArray[Any]]
    how = ""
    if inputs.wants_em(arguments):
        with progress_line("step") as progress:
            network = found = fit_em(graph, rows, arguments.prior, schedule, progress)
        ended = describe_convergence(found.converged_after, found.steps, "step")
        counts, how = found.counts, f", by EM: it {ended}"
        how += f", at a log-likelihood of {found.log_likelihoods[-1]:,.4f}"
    else:
        counts = observed = fast_counts(graph, rows)
        network = estimate(graph, observed, arguments.prior)
        if arguments.missing in UNCHOSEN:
            notice_left_out(rows)
    if arguments.output is not None:
        api.save_network(network, arguments.output)
    if arguments.json:
        sys.stdout.writelines(format_json(network))
    elif arguments.output is None:
        sys.stdout.writelines(describe_tables(network, counts))
    tell(f"fitted to {describe_rows(rows)} {inputs.origin(arguments)}{how}")
    return 0
