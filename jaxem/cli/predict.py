"""Write a file's rows again, with each one's label and posteriors under a saved fit."""

import argparse
from pathlib import Path

import jaxem
from jaxem.cli import cache, options, outputs
from jaxem.cli.options import ReadOptions

EXAMPLES = """\
The fit's columns are found by name, in any order. Where the file names them otherwise, list them
in the fit's order with --columns.

examples:
  jaxem fit penguins.csv -k 3 --save fit.npz
  jaxem predict fit.npz penguins.csv -o labelled.csv
  jaxem predict fit.npz vectors.npy --labels-only -o labels.parquet
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.usage = "%(prog)s FIT FILE [-o OUTPUT] [options]"
    parser.epilog = EXAMPLES
    add = parser.add_argument
    add("fit", metavar="FIT", help="a file from `jaxem fit --save`, or from `fit.save`")
    add("file", metavar="FILE", help="rows in any format that `jaxem fit` reads")
    add("-o", "--output", metavar="FILE", help=".csv, .tsv or .parquet (default: standard output)")
    add("--labels-only", action="store_true", help="add the label, and no other column")
    add("--transpose", action="store_true", help="a sparse matrix is words by documents")
    cache.add_arguments(parser)
    options.add_arguments(parser, fitting=False)


def run(args: argparse.Namespace) -> None:
    """Read, score and write."""
    output = None if args.output == "-" else args.output
    outputs.check({"--output": output}, [args.fit, args.file])
    Path(args.fit).stat()
    from jaxem.cli import files, labelling, sheets

    if output is not None:
        sheets.check_name(output)
    cache.configure(not args.no_cache)
    fit = jaxem.load(args.fit)
    with files.naming(args.fit):
        labelling.check(fit)
    rows = labelling.read(fit, args.file, ReadOptions.of(args), args.transpose)
    with files.naming_data(args.file):
        sheets.write(labelling.pieces(fit, rows, args.labels_only), output, rows.dialect)
