"""Run many starts on a file, and list the optima that they reach."""

import argparse
import textwrap

import jaxem
from jaxem.cli import fitting, models, outputs

EXAMPLES = """\
examples:
  jaxem optima galaxies.csv -k 4 --restarts 1000
  jaxem optima penguins.csv -k 3 --plot optima.png
  jaxem optima points.npy -k 10 --model kmeans --json
"""
RESTARTS, TOPIC_RESTARTS = 200, 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options: those of `jaxem fit`, and a picture."""
    parser.add_argument("--plot", metavar="FILE", help="draw the optima to a file")
    fitting.add_arguments(parser)
    defaults = f"By default there are {RESTARTS} restarts, or {TOPIC_RESTARTS} for a topic model."
    parser.epilog = f"{textwrap.fill(defaults)}\n\n{EXAMPLES}"


def run(args: argparse.Namespace) -> None:
    """Read, fit, group and print."""
    choice = models.choose(args)
    args.restarts = args.restarts or (TOPIC_RESTARTS if choice.topics else RESTARTS)
    outputs.check({"--plot": args.plot}, [args.file, args.vocabulary])
    axes = None if args.plot is None else outputs.new_plot(args.plot, panels=2)
    source, fitted = fitting.read_and_fit(args, choice)
    census = jaxem.optima(fitted)
    best = census[0].fit if census else fitted
    if args.json:
        from jaxem.cli import report

        optima = [
            record | {"reason": one.report.reason, "params": one.fit.params}
            for record, one in zip(census.records(), census, strict=True)
        ]
        study = {"optima": optima, "chance_of_new": census.chance_of_new, "notes": census.notes}
        record = {"data": source.record(), "best": fitting.as_record(best, choice, args)}
        print(report.as_json(record | study))
    else:
        print(census, "", "The best:", sep="\n")
        fitting.show(best, args)
    if axes is not None:
        jaxem.plot.traces(census, ax=axes[0])
        outputs.save_plot(jaxem.plot.optima(census, ax=axes[1]), args.plot)
