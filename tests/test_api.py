"""The API reference names every public name, and every built-in model can be saved."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import jaxem
from jaxem.storage.settings import ARGUMENTS

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
NAMED = {
    name for code in re.findall("`(.*?)`", PAGE.read_text()) for name in re.findall(r"\w+", code)
}
MODULES = ["", ".constraints", ".estimators", ".families", ".plot", ".priors", ".testing"]


@pytest.mark.parametrize("module", MODULES)
def test_every_export_is_named(module):
    assert set(importlib.import_module(f"jaxem{module}").__all__) - NAMED == set()


def test_every_option_and_attribute_of_a_fit_is_named():
    public = {name for name in dir(jaxem.Fit) if not name.startswith("_")} - {"working_params"}
    assert (public | set(inspect.signature(jaxem.fit).parameters)) - NAMED == set()


def test_every_built_in_model_family_and_prior_can_be_saved():
    exported = [getattr(m, name) for m in (jaxem, jaxem.families) for name in m.__all__]
    kinds = [kind for kind in exported if inspect.isclass(kind) and not inspect.isabstract(kind)]
    parts = {kind for kind in kinds if issubclass(kind, jaxem.Model | jaxem.families.Family)}
    assert parts | {getattr(jaxem.priors, name) for name in jaxem.priors.__all__} == set(ARGUMENTS)
