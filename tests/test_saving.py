"""`fit.save` and `jaxem.load`."""

import dataclasses
import functools
import io
import json
import pickle
import zipfile

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.scipy.stats import poisson

import jaxem
from jaxem import families
from jaxem.core import archive
from jaxem.models.joint import LogJoint
from jaxem.storage import values
from jaxem.storage.fits import VERSION
from tests import saved
from tests.saved import CASES, COUNTS, X

# Saving does not depend on the steps, and without them there is far less to compile.
fitted = functools.cache(functools.partial(saved.make, max_iter=0))
FILES = sorted(saved.FOLDER.glob("format-*/*.npz"))


@pytest.fixture
def path(tmp_path):
    fitted("gaussian").save(tmp_path / "fit.npz")
    return tmp_path / "fit.npz"


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def rewrite(path, change):
    header, arrays = archive.read(path, "fit", VERSION)
    change(header, arrays)
    archive.write(path, "fit", VERSION, header, arrays)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thorough
def test_loaded_fit_is_the_saved_one(name, tmp_path):
    fit, x = fitted(name), CASES[name][1]
    fit.save(tmp_path / "fit")
    loaded = jaxem.load(tmp_path / "fit")
    assert repr(loaded) == repr(fit)
    assert eqx.tree_equal(loaded.model, fit.model)
    for field in ("params", "log_likelihood", "objective", "score", "trace", "status", "n_iter"):
        assert_same(getattr(loaded, field), getattr(fit, field))
        assert_same(getattr(loaded.restarts, field), getattr(fit.restarts, field))
    assert (loaded.bic, loaded.columns, loaded.index) == (fit.bic, fit.columns, fit.index)
    np.testing.assert_allclose(loaded.log_prob(x), fit.log_prob(x), rtol=1e-9)


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_files_of_every_release_open(file, tmp_path):
    expected = json.loads(file.with_suffix(".json").read_text())
    fit = jaxem.load(file)
    np.testing.assert_allclose(saved.answers(fit, file.stem), expected, rtol=1e-8)
    assert (fit.converged, len(fit.trace), fit.trace[-1]) == (True, fit.n_iter + 1, fit.objective)
    fit.save(tmp_path / "again")
    assert_same(jaxem.load(tmp_path / "again", CASES[file.stem][0]).params, fit.params)


@pytest.mark.thorough
def test_levels_and_draws_survive(tmp_path):
    (fit := fitted("product")).save(tmp_path / "fit")
    loaded = jaxem.load(tmp_path / "fit")
    assert loaded.levels == fit.levels
    ours, theirs = loaded.sample(9, seed=1), fit.sample(9, seed=1)
    assert (ours[:, 2:] == theirs[:, 2:]).all()
    np.testing.assert_allclose(ours[:, :2].astype(float), theirs[:, :2].astype(float))


def test_no_pickle_and_no_cell_of_the_rows(path):
    arrays = np.load(path, allow_pickle=False)
    assert json.loads(arrays["header"].tobytes())["format"] == "jaxem fit"
    content = path.read_bytes()
    assert not any(cell.tobytes() in content or str(cell).encode() in content for cell in X.flat)
    assert pickle.loads(pickle.dumps(jaxem.load(path))).bic == fitted("gaussian").bic


def test_one_restart_alone(path):
    other = fitted("gaussian").restarts[1]
    other.save(path, restarts=False)
    loaded = jaxem.load(path)
    assert (len(loaded.restarts), loaded.objective) == (1, other.objective)
    assert_same(loaded.params, other.params)


class Shifted(families.Poisson):
    """Counts above the least that the training data had, less a margin."""

    margin: int = eqx.field(static=True, default=0)
    least: object = None

    def bind(self, data, k):
        bound, data = super().bind(data, k)
        return bound.replace(least=data.x.min(axis=0) - self.margin), data

    def encode(self, x):
        return x - self.least[:, None]


@pytest.mark.thorough
def test_own_class_is_passed_back_in(path):
    model = jaxem.Mixture(Shifted(margin=1), 2)
    (fit := jaxem.fit(model, COUNTS + 50, restarts=1, tol=0, max_iter=0)).save(path)
    with pytest.raises(
        ValueError, match=r"fit.npz holds a fit of Mixture\(Shifted.*pass the model"
    ):
        jaxem.load(path)
    with pytest.raises(ValueError, match="not a fit of this model: its margin is 1, not 2"):
        jaxem.load(path, jaxem.Mixture(Shifted(margin=2), 2))
    loaded = jaxem.load(path, model)
    assert loaded.log_prob(COUNTS + 50).sum() == pytest.approx(fit.log_likelihood)


def test_log_joint_is_passed_back_in(path):
    def counts(params, row, z):
        return jax.numpy.log(params["w"][z]) + poisson.logpmf(row, params["rate"][z])

    sets = {"w": jaxem.constraints.Simplex(2), "rate": jaxem.constraints.Positive(2)}
    model, x = LogJoint(counts, 2, sets), COUNTS[:, 0]
    (fit := jaxem.fit(model, x, init={"w": [0.5, 0.5], "rate": [3, 9]}, tol=0, max_iter=0)).save(
        path
    )
    with pytest.raises(ValueError, match=r"LogJoint\(counts, 2\), which has your own code"):
        jaxem.load(path)
    with pytest.raises(ValueError, match="its name is 'counts', not '<lambda>'"):
        jaxem.load(path, LogJoint(lambda *_: 0.0, 2, sets))
    assert jaxem.load(path, model).log_prob(x).sum() == pytest.approx(fit.log_likelihood)


def test_another_model_is_refused(path):
    with pytest.raises(ValueError, match=r"not a fit of this model.*'full'.*'diag'"):
        jaxem.load(path, jaxem.GaussianMixture(2, "diag"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, _: h.update(version=VERSION + 1), "is from a newer jaxem"),
        (lambda h, _: h.update(format="jaxem checkpoint"), "but a jaxem checkpoint"),
        (lambda h, _: h["model"].update(type="os.system"), "'os.system', which this jaxem does"),
        (lambda h, _: h["model"]["settings"].update(k=3), "is damaged: its parameters have"),
        (lambda h, _: h["learned"].update(__class__=1), "is damaged"),
        (lambda h, _: h.update(index=2), "is damaged"),
        (lambda h, _: h.pop("traces"), "is damaged"),
        (lambda _, arrays: arrays.pop(), "is damaged"),
    ],
)
def test_altered_file_is_refused_by_name(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"fit.npz .*{message}"):
        jaxem.load(path)


def test_damaged_or_foreign_file_is_refused_by_name(path):
    whole, pickled = path.read_bytes(), io.BytesIO()
    np.savez(pickled, header=np.array([print], object))
    first = zipfile.ZipFile(path).infolist()[1].header_offset + 200
    flipped = whole[:first] + bytes([whole[first] ^ 1]) + whole[first + 1 :]
    for content in (b"", whole[:-30], flipped, pickle.dumps(1), pickled.getvalue()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"fit\.npz is damaged, or is not a jaxem fit"):
            jaxem.load(path)


def test_failed_save_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="Cannot write the fit: No space"):
        fitted("kmeans").save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_replaced_file_stays_private(path):
    path.chmod(0o600)
    fitted("kmeans").save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(ValueError, match="not a plain file"):
        fitted("kmeans").save(path.parent)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_fit_that_float64_cannot_hold_is_not_saved(tmp_path, scale):
    model = CASES["prior"][0].replace(family=families.Gaussian("spherical"))
    with pytest.warns(jaxem.FitWarning):
        fit = jaxem.fit(model, scale * COUNTS, restarts=2, max_iter=1)
    with pytest.raises(ValueError, match="Rescale the data"):
        fit.save(tmp_path / "fit")
    assert not list(tmp_path.iterdir())


def test_values_come_back_as_they_were():
    value = {"$array": [1, (2.5, float("inf"))], "b": {3: b"x", None: True}}
    assert (
        values.unpack(json.loads(json.dumps(values.pack(value, []), allow_nan=False)), []) == value
    )
    with pytest.raises(values.NotPlain):
        values.pack({1}, [])


def test_notebook_display_escapes_names():
    fit = saved.make("gaussian", max_iter=1)
    facts = fit.restarts.facts._replace(columns=("<script>", "b", "c", "d"))
    page = dataclasses.replace(fit.restarts, facts=facts)[0]._repr_html_()
    assert ("&lt;script&gt;" in page, "<script>" in page) == (True, False)
    assert page.count("Not converged") == 1
    assert f"<td>{fit.objective:.3f}</td>" in fit.restarts._repr_html_()
