"""`jaxem predict`, and the options of `jaxem fit` that choose or write."""

import functools
import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxem
from jaxem.cli import labelling
from tests import saved
from tests.test_cli import FRAME, PENGUINS, run  # noqa: F401

FILES = saved.FOLDER / "format-1"
ADDED = ["label", "posterior_0", "posterior_1", "posterior_2", "log_prob"]
HEADER = ",".join(FRAME.columns)


@functools.cache
def penguins():
    return jaxem.fit(jaxem.GaussianMixture(3), FRAME)


@pytest.fixture
def cli(run):  # noqa: F811
    penguins().save("fit.npz")
    return run


def read(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def test_fit_saves_what_predict_reads(cli):
    cli("fit penguins.csv -k 3 --save new.npz --plot fit.svg")
    assert "bill_depth_mm" in Path("fit.svg").read_text()
    out = cli("predict new.npz penguins.csv")
    lines = PENGUINS.read_text().splitlines()
    assert all(new.startswith(f"{old},") for old, new in zip(lines, out.splitlines(), strict=True))
    table = read(out)
    assert list(table.columns[5:]) == ADDED
    assert table.index[table.label.isna()].tolist() == [3, 271]
    np.testing.assert_array_equal(table.label.dropna(), penguins().predict(FRAME))
    np.testing.assert_allclose(table[ADDED[1:4]].dropna(), penguins().posterior(FRAME), atol=1e-8)
    assert table.log_prob.sum() == pytest.approx(penguins().log_likelihood)


def test_range_of_k_chooses(cli):
    record = json.loads(cli("fit penguins.csv -k 2..4 --json --save best.npz --plot bic.png"))
    assert [row["k"] for row in record["selection"]["table"]] == [2, 3, 4]
    assert (record["k"], record["selection"]["best"]) == (3, 1)
    assert jaxem.load("best.npz").bic == record["bic"] == pytest.approx(penguins().bic)
    assert Path("bic.png").read_bytes().startswith(b"\x89PNG")
    assert "Best of 2 models by ICL" in cli("fit penguins.csv -k 2,4 --criterion icl")


def test_columns_are_found_by_name(cli):
    expected = penguins().predict(FRAME).tolist()
    FRAME.iloc[:, ::-1].assign(label="old", year=2007).to_csv("a.csv", index=False)
    assert read(cli("predict fit.npz a.csv"))["label.1"].tolist() == expected
    FRAME.rename(columns=lambda name: name.title().replace("_", " ")).to_csv("a.csv")
    assert read(cli("predict fit.npz a.csv")).label.tolist() == expected
    FRAME.iloc[:, ::-1].to_csv("b.csv", index=False, header=False)
    assert "say --columns" in cli("predict fit.npz b.csv", 1)
    assert read(cli("predict fit.npz b.csv -c x3,x2,x1,x0")).label.tolist() == expected


def test_output_is_in_the_inputs_dialect(cli):
    names = HEADER.replace(",", ";")
    Path("a.csv").write_text(f"\ufeffMy title\n;zip;{names}\nå;007;39,10;NA;181;3750\n", "utf-8")
    cli("predict fit.npz a.csv -o out.csv")
    head, row = Path("out.csv").read_text("utf-8").splitlines()
    assert head == f"\ufeff;zip;{names};{';'.join(ADDED)}"
    assert row.startswith("å;007;39,10;NA;181;3750;")
    score = float(row.split(";")[-1].replace(",", "."))
    assert score == pytest.approx(penguins().log_prob([[39.1, np.nan, 181, 3750]])[0])


def test_text_stays_text_in_a_spreadsheet(cli):
    cells = ["=1+1", "@a", "-a", "+cmd|x", "\t=b", "-1.5", "-", "plain"]
    FRAME[:8].join(pd.DataFrame({"=x": cells, "self": "me"}, FRAME.index[:8])).to_csv(
        "a.csv", index=False
    )
    table = read(cli("predict fit.npz a.csv --labels-only"))
    assert list(table.columns[4:]) == ["'=x", "self", "label"]
    assert table["'=x"].tolist() == [f"'{cell}" for cell in cells[:5]] + cells[5:]


def test_arrays_and_parquet_go_a_piece_at_a_time(cli, monkeypatch):
    monkeypatch.setattr(labelling, "PIECE_CELLS", 7 * 171)
    np.save("a.npy", FRAME.to_numpy())
    cli("predict fit.npz a.npy -c x0:x3 -o a.parquet")
    cli("predict fit.npz a.parquet -c x0:x3 -o b.tsv.gz")
    table = read(gzip.decompress(Path("b.tsv.gz").read_bytes()).decode(), sep="\t")
    np.testing.assert_array_equal(table.iloc[:, :4], FRAME)
    assert table.label.tolist() == table["label.1"].tolist() == penguins().predict(FRAME).tolist()


def test_kmeans_and_topics(cli):
    np.save("a.npy", 16 * saved.X)
    table, fit = read(cli(f"predict {FILES}/kmeans.npz a.npy")), jaxem.load(FILES / "kmeans.npz")
    assert (table.distance**2).sum() == pytest.approx(fit.inertia)
    sparse.save_npz("counts.npz", sparse.csr_array(np.vstack([saved.COUNTS[1:], np.zeros(4)])))
    table, fit = read(cli(f"predict {FILES}/plsa.npz counts.npz")), jaxem.load(FILES / "plsa.npz")
    np.testing.assert_allclose(table.posterior_0[:-1], fit.posterior(saved.COUNTS)[1:, 0])
    assert table.iloc[-1].isna().all()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict fit.npz penguins.csv -o ./penguins.csv", "would overwrite the input"),
        ("predict fit.npz penguins.csv -o link.csv", "would overwrite the input"),
        ("predict fit.npz - -o penguins.csv", "would overwrite the input"),
        ("predict fit.npz penguins.csv -o fit.npz", "would overwrite the input"),
        ("fit penguins.csv -k 3 --save penguins.csv", "would overwrite the input"),
        ("fit penguins.csv -k 3 --save a.png --plot a.png", "are both a.png"),
        ("fit penguins.csv -k 3 --save absent/a", "absent/a: its folder does not exist"),
        ("fit penguins.csv -k 3 --plot a.csv", "ends in .png"),
        ("fit penguins.csv -k 2..4 -m kmeans", "no BIC"),
        ("fit penguins.csv -k 3 --criterion icl", "needs several models"),
        ("predict fit.npz penguins.csv -o a.xlsx", "cannot write .xlsx"),
        ("predict penguins.csv fit.npz", "penguins.csv is damaged, or is not a jaxem fit"),
        ("predict fit.npz penguins.csv -c body_mass_g", "has 4 columns, not 1"),
        ("predict fit.npz bad.csv -o out.csv", "row 3, column 'bill_depth_mm' has 'oops'"),
        ("predict fit.npz bad.npy -c x0:x3 -o out.csv", "bad.npy has an infinite value at row 1"),
        (f"predict {FILES}/product.npz penguins.csv", "use jaxem.load in Python"),
    ],
)
def test_refusal_changes_no_file(cli, monkeypatch, line, message):
    Path("link.csv").symlink_to("penguins.csv")
    Path("bad.csv").write_text(f"{HEADER}\n40,18,190,4000\n40,oops,190,4000\n")
    np.save("bad.npy", [[1, 2, 3, 4], [1, np.inf, 3, 4]])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with open("penguins.csv") as source:
        monkeypatch.setattr(sys, "stdin", source)
        (error,) = cli(line, 1).splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_missing_extras_name_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install 'jaxem[plot]'" in cli("fit penguins.csv -k 3 --plot a.png", 1)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in cli("predict fit.npz penguins.csv -o a.parquet", 1)
