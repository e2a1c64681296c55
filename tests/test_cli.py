"""The command from its arguments to what it prints."""

import ast
import importlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxem
from jaxem.cli import cache, main, models, shelf
from jaxem.core import compiling
from jaxem.families.gaussian.forms import FORMS

ROOT = Path(__file__).parents[1]
PENGUINS = ROOT / "examples" / "penguins.csv"
FRAME = pd.read_csv(PENGUINS).drop(columns="species").dropna()
BEST = -5150.688
TOPICS = [["ice", "snow", "wind"], ["krill", "squid", "fish"]]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """The command in this process, in a folder that has penguins.csv."""
    monkeypatch.setattr(cache, "configure", lambda enabled: None)
    monkeypatch.chdir(tmp_path)
    Path("penguins.csv").write_bytes(PENGUINS.read_bytes())

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        out, err = capsys.readouterr()
        assert bool(err) == bool(status)
        return err or out

    return run


def python(*arguments, **environment):
    inherited = {k: v for k, v in os.environ.items() if not re.match("JAX_.*CACHE", k)}
    return subprocess.run(
        [sys.executable, *arguments],
        env=inherited | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )


def test_penguins(run):
    out = run("fit penguins.csv -k 3")
    assert out.startswith("Columns: bill_length_mm, bill_depth_mm, flipper_length_mm, body_mass_g")
    assert "Rows: 342 of 344" in out
    assert f"log-likelihood {BEST}" in out


def test_json_is_the_librarys_fit(run):
    record = json.loads(run("fit penguins.csv -k 3 --json --seed 7 --restarts 32"))
    fit = jaxem.fit(jaxem.GaussianMixture(3), FRAME, seed=7, restarts=32)
    assert record["data"]["columns"] == list(FRAME.columns)
    assert record["data"]["rows_left_out"] == {"with no values": [5, 273]}
    assert (record["status"], record["converged"], record["n_params"]) == ("converged", True, 44)
    assert record["bic"] == pytest.approx(fit.bic, rel=1e-9)
    np.testing.assert_allclose(record["restarts"]["objective"], fit.restarts.objective, rtol=1e-9)
    covariances = record["params"]["components"]["covariances"]
    np.testing.assert_allclose(covariances, fit.params.components.covariances, rtol=1e-6)


def test_json_has_null_for_what_is_not_finite():
    from jaxem.cli import report

    record = {"a": np.array([[1.5, np.nan]]), "b": float("-inf"), "c": np.int64(3), "d": None}
    assert json.loads(report.as_json(record)) == {"a": [[1.5, None]], "b": None, "c": 3, "d": None}


def test_standard_input(run, monkeypatch):
    text = FRAME.to_csv(sep=";", decimal=",").encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    assert f"log-likelihood {BEST}" in run("fit - -k 3")


def test_weights_column_of_a_mapped_array(run):
    np.save("a.npy", np.column_stack([np.full(len(FRAME), 2), FRAME]))
    out = run("fit a.npy -k 3 --weights x0")
    total = float(re.search(r"log-likelihood (\S+),", out)[1])
    assert total == pytest.approx(2 * BEST, abs=0.002)
    assert re.search("weight +x1 +x2 +x3 +x4", out)


def test_options_reach_the_fit(run, monkeypatch):
    def refuse(model, x, **options):
        raise ValueError(f"{model.name} {x.columns} {options}")

    monkeypatch.setattr(jaxem, "fit", refuse)
    flags = "--covariance tied -c body_mass_g --restarts 5 --seed 9 --max-iter 0 --tol 0.5"
    assert run(f"fit penguins.csv -k 2 {flags}", 1) == (
        "jaxem: error: GaussianMixture(2, 'tied') ('body_mass_g',) "
        "{'weights': None, 'restarts': 5, 'seed': 9, 'max_iter': 0, 'tol': 0.5}\n"
    )


def test_unfinished_fit_says_so_once(run):
    assert run("fit penguins.csv -k 3 --max-iter 2").count("Not converged") == 1


def test_kmeans(run):
    record = json.loads(run("fit penguins.csv -k 3 --model kmeans --json"))
    offsets = FRAME.to_numpy()[:, None] - record["params"]["centers"]
    assert record["inertia"] == pytest.approx((offsets**2).sum(axis=2).min(axis=1).sum())


@pytest.mark.parametrize("model", ["plsa", "lda"])
def test_topic_models_print_the_planted_topics(run, model):
    counts = np.kron(np.eye(2), np.tile([9, 5, 2], (6, 1)))
    sparse.save_npz("counts.npz", sparse.csr_array(counts))
    Path("words.txt").write_text("\n".join(TOPICS[0] + TOPICS[1]))
    line = f"fit counts.npz -k 2 --model {model} --vocabulary words.txt --restarts 2"
    out = run(line)
    assert "12 documents (rows) x 6 words, 192 in total" in out
    assert all(" ".join(words) in out for words in TOPICS)
    assert re.search(r"(?m)^Topic \d: ice, snow$", run(f"{line} --top 2"))
    assert sorted(json.loads(run(f"{line} --top 3 --json"))["top_words"]) == TOPICS


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "required: COMMAND; see `jaxem --help`"),
        ("fit penguins.csv", 2, "required: -k; see `jaxem fit --help`"),
        ("fit penguins.csv -k 0", 2, "at least 1, not '0'"),
        ("fit penguins.csv -k 3 --skip-rows 5-2", 2, "expected rows such as"),
        ("fit penguins.csv -k 3 --sep ab", 2, "expected one character"),
        ("fit penguins.csv -k 3 --colour", 2, "unrecognized arguments: --colour"),
        ("fit absent.csv -k 3", 1, "absent.csv: No such file"),
        ("fit absent.npy -k 3", 1, "absent.npy: No such file"),
        ("fit absent.parquet -k 3", 1, "absent.parquet: No such file"),
        ("fit . -k 3", 1, ".: "),
        ("fit a.xlsx -k 3", 1, "save it as CSV"),
        ("fit a.npz -k 3", 1, "--model plsa or lda"),
        ("fit penguins.csv -k 500", 1, "penguins.csv has only 342 distinct rows"),
        ("fit penguins.csv -k 3 --tol nan", 1, "tol must be"),
        ("fit penguins.csv -k 3 -m kmeans --covariance diag", 1, "--covariance does not apply"),
        ("fit penguins.csv -k 3 --vocabulary a", 1, "--vocabulary does not apply"),
        ("fit penguins.csv -k 3 -m plsa --alpha auto", 1, "alpha must be"),
        ("fit penguins.csv -k 3 -m lda --eta 0", 1, "eta must be"),
    ],
)
def test_errors_are_one_line(run, line, status, message):
    (error,) = run(line, status).splitlines()
    assert error.startswith("jaxem: error: ")
    assert message in error


def test_interrupt_is_one_line(run, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(jaxem, "fit", interrupt)
    assert run("fit penguins.csv -k 3", 130) == "jaxem: error: interrupted.\n"


def imported(process):
    return set(re.findall(r"(?m)\| +(\w+)$", process.stderr))


def test_help_and_file_errors_do_not_wait_for_jax():
    process = python("-X", "importtime", "-m", "jaxem", "fit", "--help")
    assert (process.returncode, "--covariance" in process.stdout) == (0, True)
    assert imported(process) & {"argparse", "jax", "numpy", "pandas"} == {"argparse"}
    process = python("-X", "importtime", "-m", "jaxem", "fit", "absent.csv", "-k", "3")
    assert process.returncode == 1
    assert imported(process) & {"jax", "pandas"} == {"pandas"}


@pytest.mark.thorough
def test_second_run_traces_nothing_and_a_damaged_program_is_replaced(tmp_path):
    def fit(*options):
        line = ["-m", "jaxem", "fit", PENGUINS, "-k", "2", "-c", "body_mass_g", "--restarts", "1"]
        done = python(*line, *options, XDG_CACHE_HOME=str(tmp_path), JAX_LOG_COMPILES="1")
        assert done.returncode == 0
        return done.stdout, set(re.findall(r"Compiling jit\((\w+)\)", done.stderr))

    summary, compiled = fit()
    assert compiled == {"_draw", "segment"}
    assert fit() == (summary, set())
    (draw,) = (tmp_path / "jaxem").glob("*_draw*")
    draw.write_bytes(draw.read_bytes()[:1000])
    assert fit() == (summary, {"_draw"})


def test_kept_programs_differ_by_settings_shapes_and_static_arguments(tmp_path, monkeypatch):
    @compiling.program(static_argnames="power")
    def scaled(model, x, power):
        return model, model.k * x**power

    for k, x, power in 2 * [(2, 3.0, 1), (5, 3.0, 1), (2, 3.0, 2), (2, np.ones(2), 1)]:
        monkeypatch.setattr(compiling.Program, "shelf", shelf.Shelf(tmp_path))
        model, result = scaled(jaxem.KMeans(k), x, power)
        assert (model.k, np.array(result).tolist()) == (k, np.array(k * x**power).tolist())
    assert len(list(tmp_path.iterdir())) == 4


def test_the_shelf_ends_with_the_command(run, monkeypatch):
    monkeypatch.setattr(compiling.Program, "shelf", print)
    run("fit absent.csv -k 2", status=1)
    assert compiling.Program.shelf is None


def test_the_command_knows_every_covariance_form():
    assert tuple(FORMS) == models.FORMS


def test_cache_gives_way(monkeypatch, tmp_path):
    import jax

    class Settings(dict):
        jax_compilation_cache_dir = None
        update = dict.__setitem__

    monkeypatch.setattr(jax, "config", settings := Settings())
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    cache.configure(True)
    assert settings == {}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "jaxem").mkdir()
    (tmp_path / "jaxem").chmod(0o777)
    cache.configure(True)
    assert (settings, compiling.Program.shelf) == ({}, None)
    cache.configure(False)
    assert settings == {"jax_enable_compilation_cache": False}
    settings.jax_compilation_cache_dir = "the user's own"
    cache.configure(True)
    assert "jax_compilation_cache_dir" not in settings


def test_type_checkers_see_the_names_that_are_exported():
    tree = ast.parse(Path(jaxem.__file__).read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    homes = {alias.asname: node.module for node in block.body for alias in node.names}
    assert sorted(homes) == jaxem.__all__
    assert set(homes) <= set(dir(jaxem))
    for name, home in homes.items():
        assert getattr(jaxem, name) is getattr(importlib.import_module(home), name)
    assert not hasattr(jaxem, "absent")
