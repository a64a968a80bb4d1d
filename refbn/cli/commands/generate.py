"""Generate new rows with a transformer that has example rows in its prompt.

The example rows come from --data, or are sampled from the network. If you give --data and no
NETWORK, the command first finds a graph in the table, as `refbn discover` does.

Example: refbn generate --data rows.csv -n 100 -o new.csv
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from refbn.bayes.bins import bins_among
from refbn.bayes.checking import as_evidence
from refbn.bayes.em import UNCHOSEN
from refbn.bayes.wording import describe_rows
from refbn.cli.arguments import inputs, options, outputs, prompts, search
from refbn.cli.arguments.pairs import parse_evidence
from refbn.cli.terminal import progress_line, tell
from refbn.emulation.passes import generate
from refbn.errors import InputError, listing, notify
from refbn.formats.examples import Examples
from refbn.formats.tables.columns.writing import draw_texts
from refbn.randomness import generator, independent


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="the graph of --model, or one found in --data")
    parser.set_defaults(network=None)
    options.add_prompt(parser, ("--context",))
    options.add_new_rows(parser)
    about = "write numbers and dates like those of --data, in place of the names of their bins"
    parser.add_argument("--values", action="store_true", help=about)
    choice = parser.add_mutually_exclusive_group()
    options.add_model(choice)
    options.add_prior(choice)
    about = "draw every row given these states, such as smoke=yes, from the probability tables "
    about += "that the model estimates"
    options.add_given(parser, about)
    options.add_plain(parser)
    options.add_missing(parser)
    options.add_seed(parser)
    search.add_search(parser)


def run(arguments: Namespace) -> int:
    settings, rng = inputs.em_settings(arguments), generator(arguments.seed)
    if arguments.values and arguments.data is None:
        raise InputError(
            "--values needs --data, because it imitates the numbers and dates of that table"
        )
    model, examples = prompts.model_and_examples(arguments, rng)
    outputs.check_rows(model.graph)
    given = as_evidence(model.graph, parse_evidence(model.graph, arguments.given))
    design = model.design.prepare(examples.rows, arguments.seed, **settings)
    with progress_line("step") as progress:
        rows = generate(
            design, examples.rows, arguments.rows, given, rng, arguments.plain, progress
        )
    if arguments.missing in UNCHOSEN:
        design.notice_gaps(examples.rows)
    outputs.write_rows(model.graph, [rows], arguments.output, _values(arguments, examples))
    tell(f"the prompt was {describe_rows(examples.rows)} {inputs.origin(arguments)}")
    return 0


def _values(arguments: Namespace, examples: Examples) -> dict[str, Any]:
    """What draws the cells of each column of numbers or dates, if that is wanted."""
    real = {} if examples.table is None else examples.table.columns
    measured = {name: column for name, column in real.items() if column.scale}
    if not arguments.values:
        if measured:
            notify(
                f"the new rows hold the names of bins in {listing(measured)}; --values would write "
                "numbers and dates"
            )
        return {}
    binned = [name for name, states in examples.graph.states.items() if bins_among(states)]
    if unknown := [name for name in binned if name not in measured]:
        notify(f"the table has no value of {listing(unknown)}, so the names of bins are written")
    rng = independent(arguments.seed, purpose=3)
    return {name: partial(draw_texts, column, rng=rng) for name, column in measured.items()}
