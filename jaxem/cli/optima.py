"""Run many starts on a file, and list the optima that they reach."""

import argparse
import textwrap
from pathlib import Path

import jaxem
from jaxem.cli import fit, models

EXAMPLES = """\
examples:
  jaxem optima galaxies.csv -k 4 --restarts 1000
  jaxem optima penguins.csv -k 3 --plot optima.png
  jaxem optima points.npy -k 10 --model kmeans --json
"""
RESTARTS, TOPIC_RESTARTS = 200, 8
PICTURES = (".png", ".svg", ".pdf")


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in PICTURES:
        raise argparse.ArgumentTypeError(f"expected a name that ends in {', '.join(PICTURES)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options: those of `jaxem fit`, and a picture."""
    parser.add_argument("--plot", type=_picture, metavar="FILE", help="draw the optima to a file")
    fit.add_arguments(parser)
    defaults = f"By default there are {RESTARTS} restarts, or {TOPIC_RESTARTS} for a topic model."
    parser.epilog = f"{textwrap.fill(defaults)}\n\n{EXAMPLES}"


def _draw(census: "jaxem.Census", path: Path) -> None:
    from jaxem.core.writing import replacing

    figure = jaxem.plot.canvas.library("figure").Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    jaxem.plot.traces(census, ax=left)
    jaxem.plot.optima(census, ax=right)
    with replacing(path, "picture") as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def run(args: argparse.Namespace) -> None:
    """Read, fit, group and print."""
    choice = models.choose(args)
    args.restarts = args.restarts or (TOPIC_RESTARTS if choice.topics else RESTARTS)
    if args.plot:
        try:
            jaxem.plot.canvas.library("figure")
        except ImportError as error:
            raise ValueError(str(error).replace("jaxem.plot", "--plot")) from None
    source, fitted = fit.read_and_fit(args, choice)
    census = jaxem.optima(fitted)
    best = census[0].fit if census else fitted
    if args.json:
        from jaxem.cli import report

        optima = [
            record | {"reason": one.report.reason, "params": one.fit.params}
            for record, one in zip(census.records(), census, strict=True)
        ]
        study = {"optima": optima, "chance_of_new": census.chance_of_new, "notes": census.notes}
        record = {"data": source.record(), "best": fit.as_record(best, choice, args)}
        print(report.as_json(record | study))
    else:
        print(census, "", "The best:", sep="\n")
        fit.show(best, args)
    if args.plot:
        _draw(census, args.plot)
