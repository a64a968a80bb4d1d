"""Forecast quantiles of a price series, beside an LSTM and two simple baselines."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

import numpy as np

from refbn.applications.forecast.backtest import compare
from refbn.applications.forecast.candles import Candles, planted_candles, read_candles, row_before
from refbn.applications.forecast.forecaster import load_forecaster, save_forecaster
from refbn.applications.forecast.news import Headlines, planted_news, read_headlines
from refbn.applications.forecast.options import NAMES, WINDOWED_CONTEXT, Options, choose_options
from refbn.cli.arguments import options, outputs
from refbn.cli.terminal import print_json, progress_line
from refbn.errors import InputError
from refbn.formats.source import short_label
from refbn.formats.tables.times import DATE_ORDERS
from refbn.formats.tables.writer import delimiter_for
from refbn.report import forecast as report

PLANTED = 3000


def add_arguments(parser: ArgumentParser) -> None:
    about = "a date and a close, or whole candles with their volume (default: a planted pattern)"
    options.add_input(parser, "table", metavar="TABLE", nargs="?", help=about)
    about = "dated headlines for the prices to attend to; with no TABLE and no file, planted ones"
    options.add_input(parser, "--news", metavar="HEADLINES", nargs="?", const=True, help=about)
    about = "show the attention behind this candle's forecast, as YYYY-MM-DD (default: the next)"
    parser.add_argument("--day", metavar="DATE", help=about)
    parser.add_argument("--dates", choices=DATE_ORDERS, help="for dates such as 01/02/2024")
    options.add_decimal(parser)
    options.add_encoding(parser)
    for flag, about in {
        "--context": f"candles in a prompt (default: {Options.context}, or {WINDOWED_CONTEXT})",
        "--window": "let a candle attend only this far back, which makes a long context cheap",
        "--steps": f"of training, for each network (default: {Options.steps:,})",
        "--ensemble": f"networks of each kind to average (default: {Options.ensemble})",
    }.items():
        parser.add_argument(flag, metavar="N", type=options.whole_number, help=about)
    about = "how many candles ahead, such as 1,5,20 (default: 1)"
    parser.add_argument("--horizons", metavar="H,H", type=options.whole_numbers, help=about)
    about = "such as 0.05,0.95; the median is added (default: 0.1,0.9)"
    parser.add_argument("--quantiles", metavar="Q,Q", type=_quantiles, help=about)
    about = "write every dated forecast of the test period, as .csv or .tsv"
    options.add_output(parser, "--predictions", check_name=delimiter_for, help=about)
    about = "save the transformers, as .npz"
    options.add_output(parser, check_name=outputs.check_checkpoint, help=about)
    about = "forecast from TABLE with this saved model, and do not train"
    options.add_input(parser, "--model", metavar="FILE", help=about)
    about = "train the transformer on raw prices, to see it fail"
    parser.add_argument("--raw", action="store_true", help=about)
    options.add_plot(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    table, news, rng = arguments.table, arguments.news, np.random.default_rng(arguments.seed)
    if news is not None and (news is True) != (table is None):
        raise InputError("give both files, as TABLE --news HEADLINES, or neither")
    given = {name: value for name in NAMES if (value := getattr(arguments, name)) is not None}
    chosen = choose_options(**given)
    if arguments.output:
        chosen.require_keepable()
    if arguments.model and (not table or chosen != Options() or arguments.output or arguments.day):
        raise InputError("--model is trained already; it needs a TABLE, and takes no setting")
    if table is None:
        origin = "with a planted pattern"
        candles, headlines = (
            planted_news(PLANTED, rng) if news else (planted_candles(PLANTED, rng), None)
        )
    else:
        origin = f"from {short_label(table)}"
        candles = read_candles(table, arguments.dates, arguments.decimal, arguments.encoding)
        headlines = read_headlines(news, arguments.dates, arguments.encoding) if news else None
    if arguments.model is not None:
        return _from_saved(arguments, candles, headlines, origin)
    day = None if arguments.day is None else row_before(candles, arguments.day, arguments.dates)
    with progress_line("step") as progress:
        found = compare(candles, headlines, chosen, progress)
    row = len(candles.times) - 1 if day is None else day
    if arguments.output is not None:
        save_forecaster(found.forecaster, arguments.output)
    if arguments.predictions is not None:
        outputs.write_columns(found.predictions(), arguments.predictions)
    if arguments.plot is not None:
        report.plot(arguments.plot, found, origin, day)
    if arguments.predictions == "-":
        return 0
    if arguments.json:
        print_json(report.as_json(found, row))
    else:
        print(report.describe(found, row, origin, shows_attention=day is not None))
    return 0


def _from_saved(
    arguments: Namespace, candles: Candles, headlines: Headlines | None, origin: str
) -> int:
    model = load_forecaster(arguments.model)
    candles = model.as_in_training(candles)
    quantiles = model.quantiles(candles, headlines)
    if arguments.predictions is not None:
        outputs.write_columns(model.columns(candles, quantiles), arguments.predictions)
    if arguments.plot is not None:
        report.plot_ahead(arguments.plot, candles, model.options, quantiles, origin)
    horizons = report.latest(candles, model.options, model.targets, quantiles)
    if arguments.predictions == "-":
        return 0
    if arguments.json:
        print_json({"candles": len(candles.times), **horizons[0], "horizons": horizons})
    else:
        print(report.describe_latest(candles, horizons))
    return 0


def _quantiles(text: str) -> list[float]:
    try:
        return list(map(float, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"expected numbers such as 0.05,0.95, not {text!r}") from None
