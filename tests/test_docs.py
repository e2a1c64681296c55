"""The code in the README and the docs runs, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxem
from jaxem import cli

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@by_page
@pytest.mark.thorough
def test_code_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    if not blocks:
        pytest.skip("no code")
    exec(compile("\n".join(blocks), page.name, "exec"), {})


@pytest.mark.parametrize("name", ["command.md", "optima.md"])
@pytest.mark.thorough
def test_commands_run(name, monkeypatch, tmp_path):
    monkeypatch.setattr(cli.cache, "configure", lambda enabled: None)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    sparse.save_npz("counts.npz", sparse.csr_array(np.random.default_rng(0).poisson(1, (40, 30))))
    Path("words.txt").write_text("".join(f"word{j}\n" for j in range(30)))
    lines = re.findall(r"^(?:\$ )?jaxem (.*)", (ROOT / "docs" / name).read_text(), re.M)
    assert {cli.main(shlex.split(line)) for line in lines} == {0}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::jaxem.FitWarning")
def test_the_script_for_several_hosts_runs_on_one(monkeypatch, tmp_path):
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)
    monkeypatch.chdir(tmp_path)
    np.save("part0.npy", np.random.default_rng(0).normal(size=512) + 30 * (np.arange(512) % 64))
    (script,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/scale.md").read_text(), re.M | re.S)
    exec(script, {})
    assert jaxem.load("gmm.fit").model.k == 64


@by_page
def test_links_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
