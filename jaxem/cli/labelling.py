"""A file's rows beside what a fit makes of each."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxem.cli import counts, files, formats
from jaxem.cli.cells import Dialect, distinct_names
from jaxem.cli.options import ReadOptions
from jaxem.core import text
from jaxem.core.data import Dataset
from jaxem.engine.results import Fit
from jaxem.models import KMeans, Mixture
from jaxem.models.topics.model import TopicModel

# The cells in one piece of the output.
PIECE_CELLS = 1 << 20


class Rows(NamedTuple):
    """The numbers to score, and the input's own columns for any slice of them."""

    x: Any
    own: Callable[[slice], pd.DataFrame]
    dialect: Dialect


def check(fit: Fit) -> None:
    """Refuse a fit that needs more than rows of numbers."""
    model = fit.restarts.bound_model
    plain = isinstance(model, Mixture) and not model.family.expects_text
    if not (plain or isinstance(model, KMeans | TopicModel)):
        raise ValueError(
            f"this fit of {model.name} does not give labels to single rows of numbers; "
            "use jaxem.load in Python."
        )


def read(fit: Fit, name: str, options: ReadOptions, transpose: bool) -> Rows:
    """The columns that the fit needs, for every row of the file."""
    topics, width = isinstance(fit.model, TopicModel), fit.restarts.facts.width
    if topics and (transpose or files.format_of(name) in files.SPARSE):
        x = counts.read_counts(name, options, None, transpose).x
        return Rows(x, lambda rows: pd.DataFrame(index=range(x.shape[0])[rows]), Dialect())
    if transpose:
        raise ValueError("--transpose applies only to word counts in a sparse matrix.")
    wanted = dataclasses.replace(options, fitted=fit.columns or (), every_row=True)
    table = formats.read_table(name, wanted)
    with files.naming(name):
        if len(table.columns) != width:
            raise ValueError(
                f"the fit has {text.counted(width, 'column')}, not {len(table.columns)} "
                f"({text.listing(table.columns)}); choose them with --columns."
            )
        assert table.own is not None
        return Rows(counts.from_table(table) if topics else table.x, table.own, table.dialect)


def _results(fit: Fit, x: Any, labels_only: bool) -> pd.DataFrame:
    """A row that has no values gets no results."""
    data = x if sparse.issparse(x) else Dataset(x)
    found = {"label": pd.array(fit.predict(data), "Int64")}
    if labels_only:
        pass
    elif isinstance(fit.model, KMeans):
        found["distance"] = np.sqrt(np.abs(2 * fit.log_prob(data)))
    else:
        found |= {f"posterior_{j}": shares for j, shares in enumerate(fit.posterior(data).T)}
        found["log_prob"] = fit.log_prob(data)
    empty = x.sum(axis=1) == 0 if sparse.issparse(x) else np.isnan(x).all(axis=1)
    return pd.DataFrame(found).mask(pd.Series(empty), axis=0)


def pieces(fit: Fit, rows: Rows, labels_only: bool) -> Iterator[pd.DataFrame]:
    """The output, in order. All rows are checked before the first piece."""
    n, stored = rows.x.shape[0], sparse.issparse(rows.x)
    if not stored:
        fit.restarts.bound_model.check(fit.restarts.bound_model.read(Dataset(rows.x, fit.columns)))
    size = max(1, PIECE_CELLS // (fit.model.k + rows.own(slice(1)).shape[1]))
    for start in range(0, n, size):
        part = slice(start, start + size)
        own = rows.own(part).reset_index(drop=True)
        piece = pd.concat([own, _results(fit, rows.x[part], labels_only)], axis=1)
        yield piece.set_axis(distinct_names(piece.columns), axis=1)
