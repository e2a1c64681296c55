"""Imports run one way, and the engine knows no model."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "jaxem"
# A part may import those in later rows, but none in its own.
LAYERS = [
    {"__main__"},
    {"cli", "estimators"},
    {"plot"},
    {"study", "storage", "testing", "sampling"},
    {"engine"},
    {"models", "algorithms"},
    {"families"},
    {"constraints", "priors"},
    {"core"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
# `fit.save` and `selection.plot` are shortcuts for users, imported when they are called.
SHORTCUTS = {("engine/results.py", "storage"), ("study/comparison.py", "plot")}
OPTIONAL = {"sklearn": "estimators", "matplotlib": "plot"}
FILES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_imports_run_one_way():
    wrong = {
        (path.relative_to(PACKAGE).as_posix(), name[1])
        for path in FILES
        for name in imported(path)
        if name[0] == "jaxem" and name[1:2] and name[1] in DEPTH and name[1] != part_of(path)
        if DEPTH[name[1]] <= DEPTH[part_of(path)]
    }
    assert wrong <= SHORTCUTS


def test_optional_libraries_stay_in_the_front_ends():
    for path in FILES:
        for library, *_ in imported(path):
            assert OPTIONAL.get(library, part_of(path)) == part_of(path), path


def test_the_engine_names_no_model():
    for path in FILES:
        if part_of(path) in ("engine", "algorithms"):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            names = " ".join(n.id for n in ast.walk(tree) if isinstance(n, ast.Name))
            assert not re.search("Gaussian|Mixture|KMeans|PLSA|LDA|HMM|Factor|LogJoint", names), (
                path
            )
            assert not [name for name in imported(path) if name[1:2] in (["models"], ["families"])]
