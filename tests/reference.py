"""Real data with outside answers, from the folder that JAXEM_REFERENCE names."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

FOLDER = os.environ.get("JAXEM_REFERENCE")


def records(**wanted):
    """Parameters for the records with these fields, or one skipped case without the folder."""
    if not FOLDER:
        return [pytest.param(None, marks=pytest.mark.skip(reason="JAXEM_REFERENCE is not set"))]
    every = json.loads(Path(FOLDER, "references.json").read_text())
    chosen = [r for r in every if all(r.get(key) == value for key, value in wanted.items())]
    assert chosen, f"no record has {wanted}"
    return [pytest.param(record, id=record["id"]) for record in chosen]


def path(record):
    return Path(FOLDER, "data", record["file"])


def table(record):
    return pd.read_csv(path(record))[record["columns"]]
