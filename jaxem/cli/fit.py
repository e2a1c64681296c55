"""Fit a model to a file, and print a summary."""

import argparse

import jaxem


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("file", metavar="FILE", help="a CSV file")
    parser.add_argument("-k", type=int, required=True, help="the number of components")


def run(args: argparse.Namespace) -> None:
    """Read, fit and print."""
    import pandas as pd

    frame = pd.read_csv(args.file)
    x = frame.select_dtypes("number").dropna(how="all")
    print(f"Columns: {', '.join(x.columns)}")
    print(f"Left out: {', '.join(frame.columns.difference(x.columns)) or 'none'}")
    print(f"Rows: {len(x)} of {len(frame)}\n")
    print(jaxem.fit(jaxem.GaussianMixture(args.k), x))
