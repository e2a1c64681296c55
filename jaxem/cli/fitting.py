"""What the subcommands that fit share: their options, reading, fitting and showing."""

import argparse
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jaxem
from jaxem.cli import cache, models, options
from jaxem.cli.options import ReadOptions, at_least

if TYPE_CHECKING:
    from jaxem.cli.counts import Counts
    from jaxem.cli.table import Table

FIT_OPTIONS = ("restarts", "seed", "max_iter", "tol")


def add_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """Declare the options, for one model or for `several` to choose among."""
    parser.usage = "%(prog)s FILE -k K [options]"
    parser.add_argument(
        "file",
        metavar="FILE",
        help="CSV, TSV or other delimited text, Parquet, .npy, or - for text on standard input; "
        "for topic models, also SciPy .npz or Matrix Market .mtx",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every parameter")
    models.add_arguments(parser, several)
    add = parser.add_argument_group("search").add_argument
    add("--restarts", type=at_least(1), metavar="N", help="run exactly this many starts to the end")
    add("--seed", type=at_least(0), metavar="N", help="the seed of the starts (default: 0)")
    add("--max-iter", type=at_least(0), metavar="N", help="the most steps for a restart")
    add("--tol", type=float, metavar="NATS", help="stop when at most this much is left to gain")
    cache.add_arguments(parser)
    options.add_arguments(parser)


def call(
    function: Callable, model: Any, source: "Table | Counts", args: argparse.Namespace, **more: Any
) -> Any:
    """`jaxem.fit` or `jaxem.select` on what was read, with the options of the command line."""
    from jaxem.cli import files
    from jaxem.cli.table import Table
    from jaxem.core.data import Dataset

    x = Dataset(source.x, tuple(source.columns)) if isinstance(source, Table) else source.x
    with warnings.catch_warnings(), files.naming_data(args.file):
        # The summary and the JSON both hold the notes.
        warnings.simplefilter("ignore", jaxem.FitWarning)
        return function(model, x, weights=source.weights, **models.given(args, FIT_OPTIONS), **more)


def _with_words(fit: "jaxem.Fit", words: Sequence[str] | None) -> "jaxem.Fit":
    """The fit with names for its columns, which a sparse matrix cannot carry."""
    facts = fit.restarts.facts._replace(columns=tuple(words) if words else None)
    return dataclasses.replace(fit, restarts=dataclasses.replace(fit.restarts, facts=facts))


def read(args: argparse.Namespace, choice: models.Choice) -> "Table | Counts":
    """Read the file, say what was read, and make ready to fit."""
    from jaxem.cli import counts, formats

    source: Table | Counts
    if choice.topics:
        source = counts.read_counts(
            args.file, ReadOptions.of(args), args.vocabulary, bool(args.transpose)
        )
    else:
        source = formats.read_table(args.file, ReadOptions.of(args))
    if not args.json:
        print(*source.describe(), "", sep="\n", flush=True)
    cache.configure(not args.no_cache)
    return source


def read_and_fit(
    args: argparse.Namespace, choice: models.Choice
) -> "tuple[Table | Counts, jaxem.Fit]":
    """`read`, and fit one model."""
    from jaxem.cli.counts import Counts

    source = read(args, choice)
    fit = call(jaxem.fit, models.build(choice, args), source, args)
    return source, _with_words(fit, source.vocabulary) if isinstance(source, Counts) else fit


def as_record(fit: "jaxem.Fit", choice: models.Choice, args: argparse.Namespace) -> dict:
    """What `--json` says of a fit."""
    from jaxem.cli import report

    record = report.of_fit(fit, choice.scores)
    if choice.topics:
        record["top_words"] = fit.top_words(**({"n": args.top} if args.top else {}))
    return record


def show(fit: "jaxem.Fit", args: argparse.Namespace) -> None:
    """Print the summary, and any words that were asked for."""
    print(fit)
    if args.top:
        print()
        for j, words in enumerate(fit.top_words(n=args.top)):
            print(f"Topic {j}:", ", ".join(map(str, words)))
