"""Fit a model to a file, or choose among several, and print a summary."""

import argparse
from typing import Any

import jaxem
from jaxem.cli import fitting, models, outputs

EXAMPLES = """\
examples:
  jaxem fit penguins.csv -k 3
  jaxem fit penguins.csv -k 2..8 --covariance all --save fit.npz --plot bic.png
  jaxem fit survey.tsv -k 4 --columns age:income --weights n --covariance diag --json
  jaxem fit vectors.npy -k 100 --model kmeans
  jaxem fit counts.npz -k 20 --model lda --vocabulary words.txt
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `jaxem fit`."""
    parser.epilog = EXAMPLES
    add = parser.add_argument
    add("--save", metavar="FILE", help="keep the fit, for `jaxem predict` or jaxem.load")
    add("--plot", metavar="FILE", help="draw the fit, or the choice, as .png, .svg or .pdf")
    fitting.add_arguments(parser, several=True)


def _draw(best: "jaxem.Fit", selection: Any, topics: bool, ax: Any) -> None:
    if selection is not None:
        selection.plot(ax)
    else:
        (jaxem.plot.traces if topics else jaxem.plot.components)(best, ax=ax)


def run(args: argparse.Namespace) -> None:
    """Read, fit, write and print."""
    choice = models.choose(args)
    each = [
        argparse.Namespace(**vars(args) | {"k": k, "covariance": form})
        for form in args.covariance or [None]
        for k in args.k
    ]
    if len(each) > 1 and "bic" not in choice.scores:
        raise ValueError(f"--model {args.model} has no BIC by which to choose k; give one number.")
    if args.criterion and len(each) == 1:
        raise ValueError("--criterion needs several models to choose among, such as -k 2..8.")
    outputs.check({"--save": args.save, "--plot": args.plot}, [args.file, args.vocabulary])
    ax = None if args.plot is None else outputs.new_plot(args.plot)

    selection = None
    if len(each) == 1:
        source, best = fitting.read_and_fit(each[0], choice)
    else:
        source = fitting.read(args, choice)
        from jaxem.study.selection import select

        candidates = [models.build(choice, one) for one in each]
        selection = fitting.call(select, candidates, source, args, criterion=args.criterion)
        best = selection.best
    if args.save is not None:
        best.save(args.save)
    if ax is not None:
        _draw(best, selection, choice.topics, ax)
        outputs.save_plot(ax, args.plot)

    if args.json:
        from jaxem.cli import report

        chosen = {} if selection is None else {"selection": report.of_selection(selection)}
        print(
            report.as_json(
                {"data": source.record()} | fitting.as_record(best, choice, args) | chosen
            )
        )
    else:
        if selection is not None:
            print(selection, end="\n\n")
        fitting.show(best, args)
