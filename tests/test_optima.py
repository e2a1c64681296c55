"""The census of optima, its pictures and its command."""

import json
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxem
from jaxem.cli import cache, main
from jaxem.study.census import share_interval
from tests import reference
from tests.study_cases import MIRRORED, OVERLAPPING, PAIR, RESTARTS, mirrored, overlapping

CORNERS = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])


def test_mirror_images_are_distinct_and_relabellings_are_not():
    census = jaxem.optima(mirrored())
    a, b = census[:2]
    assert a.log_likelihood == pytest.approx(b.log_likelihood, abs=1e-6)
    means = [np.sort(one.fit.params.components.means[:, 0]) for one in (a, b)]
    np.testing.assert_allclose(means[0], -means[1][::-1], atol=1e-3)
    assert abs(means[0] - means[1]).min() > 1
    assert all(one.log_likelihood < a.log_likelihood - 1 for one in census[2:])
    every = census.restarts.params.components.means[..., 0]
    assert len(set(every[a.restarts].argmax(axis=1))) == 2
    assert (a.kind, b.kind) == ("maximum", "maximum")


def test_the_table_accounts_for_every_restart():
    census = jaxem.optima(mirrored())
    frame = census.to_frame()
    assert sorted(np.concatenate([one.restarts for one in census])) == list(range(RESTARTS))
    assert frame.share.sum() == pytest.approx(1)
    assert ((frame.low < frame.share) & (frame.share < frame.high)).all()
    by_start = frame.filter(like="hits_")
    assert by_start.sum(axis=1).tolist() == frame.hits.tolist()
    assert by_start.sum().tolist() == [RESTARTS // by_start.shape[1]] * by_start.shape[1]
    assert census.chance_of_new == (frame.hits == 1).sum() / RESTARTS
    best = census[0].fit
    assert len(best.trace) == best.n_iter + 1
    assert best.log_prob(MIRRORED).sum() == pytest.approx(census[0].log_likelihood)
    assert repr(pickle.loads(pickle.dumps(census))) == repr(census)
    assert f"{census[0].share:.1%}" in repr(census)


@pytest.mark.parametrize("hits", [0, 1, 40, 100])
def test_intervals_are_exact(hits):
    expected = stats.binomtest(hits, 100).proportion_ci()
    assert share_interval(hits, 100) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("limits", [{"tol": 10.0}, {"tol": 1e-10}, {"max_iter": 1, "tol": 0}])
def test_the_census_does_not_depend_on_the_tolerance(limits):
    usual, other = (jaxem.optima(fit).to_frame() for fit in (mirrored(), mirrored(**limits)))
    pd.testing.assert_frame_equal(usual, other)


def test_restarts_that_do_not_settle_are_owned_up_to():
    census = jaxem.optima(pickle.loads(pickle.dumps(mirrored())), MIRRORED, max_iter=0)
    assert any("did not settle" in note for note in census.notes)
    with pytest.raises(ValueError, match="max_iter must be"):
        jaxem.optima(mirrored(), max_iter=-1)


def test_a_search_has_hits_but_no_shares():
    fit = jaxem.fit(PAIR, MIRRORED, restarts=jaxem.Search(effort=RESTARTS / 64))
    census = jaxem.optima(fit)
    assert census[0].objective == pytest.approx(fit.objective, abs=1e-4)
    assert (census[0].share, census[0].interval, census.chance_of_new) == (None, None, None)
    assert "share" not in census.to_frame()
    assert "%" not in repr(census)
    assert "not the size of a basin" in jaxem.plot.optima(census, ax=axes()).get_xlabel()


def test_kmeans_tells_apart_optima_at_which_every_row_scores_the_same():
    across, down = [[0.1, 0.5], [0.9, 0.5]], [[0.5, 0.2], [0.5, 0.7]]
    starts = np.array([across, across[::-1], down, down[::-1], across])
    census = jaxem.optima(jaxem.fit(jaxem.KMeans(2), CORNERS, init={"centers": starts}))
    assert [one.restarts.tolist() for one in census] == [[0, 1, 4], [2, 3]]
    assert {(one.kind, one.fit.inertia) for one in census} == {("inconclusive", 1.0)}
    assert "cannot be told from a saddle" in " ".join(census.notes)


def test_a_ridge_of_topics_is_one_optimum():
    counts = np.array([[3, 1], [2, 2], [1, 3]]) @ [[9, 6, 3, 2], [2, 4, 6, 8]]
    census = jaxem.optima(jaxem.fit(jaxem.PLSA(2), counts, restarts=2, init="random"))
    a, b = np.sort(census.restarts.params.topic_word, axis=1)
    assert abs(a - b).max() > 1e-3
    assert [(one.kind, one.hits) for one in census] == [("inconclusive", 2)]
    assert "Every document" in census[0].report.reason


@pytest.mark.parametrize("record", reference.records(id="gmm-galaxies-full-k4"))
def test_the_galaxies_have_many_optima_and_no_spike_leads(record):
    x, model = reference.table(record), jaxem.GaussianMixture(4)
    usual, rough = (jaxem.optima(jaxem.fit(model, x, restarts=1000, tol=t)) for t in (None, 0.1))
    assert usual[0].kind == "maximum"
    assert usual[0].log_likelihood == pytest.approx(record["value"], abs=1e-4)
    (spike,) = (one for one in usual if abs(one.log_likelihood + 196.85) < 0.01)
    assert spike.kind == "collapsed"
    assert [one.hits for one in usual] == [one.hits for one in rough]


def axes():
    return Figure().add_subplot()


def test_pictures_of_restarts_show_every_one():
    census = jaxem.optima(mirrored())
    for result in census, mirrored():
        ax = jaxem.plot.traces(result, ax=axes())
        ends = [path[-1, 1] for lines in ax.collections for path in lines.get_segments()]
        np.testing.assert_allclose(np.sort(ends), np.sort(result.restarts.objective))
    points = jaxem.plot.optima(census, ax=axes()).lines[0].get_xydata()
    assert points[0].tolist() == [census[0].share, census[0].objective]


def test_curves_are_the_fitted_density():
    grid, density = jaxem.plot.components(overlapping(), ax=axes()).lines[-1].get_data()
    np.testing.assert_allclose(density, np.exp(overlapping().log_prob(grid)), rtol=1e-3)
    with pytest.raises(ValueError, match="columns must be one or two of x0"):
        jaxem.plot.components(overlapping(), columns="mass", ax=axes())


def test_components_without_ellipses_are_drawn_by_their_rows():
    starts = np.array([[[0.1, 0.5], [0.9, 0.5]]] * 5)
    fit = jaxem.fit(jaxem.KMeans(2), CORNERS, init={"centers": starts})
    one_sd, two_sd, centre = jaxem.plot.components(fit, columns=[1, 0], ax=axes()).lines[:3]
    assert centre.get_xydata().tolist() == [[0.5, 0.0]]
    reaches = [np.ptp(line.get_xydata(), axis=0) for line in (one_sd, two_sd)]
    np.testing.assert_allclose(reaches, [[1, 0], [2, 0]], atol=1e-3)


@pytest.mark.parametrize("parameter", [None, "weights[1]", "covariances[0,0,0]"])
def test_bounds_touch_the_objective_from_below_and_climb_to_the_fit(parameter):
    ax = jaxem.plot.bounds(overlapping(), parameter, steps=4, ax=axes())
    grid, objective = ax.lines[0].get_data()
    touches = np.array([line.get_xydata()[0] for line in ax.lines[2::3]])
    close = 0.01 * np.ptp(ax.get_ylim())
    for line, (value, height) in zip(ax.lines[1::3], touches, strict=True):
        assert np.nanmax(line.get_ydata() - objective) < 1e-8
        assert np.interp(value, *line.get_data()) == pytest.approx(height, abs=close)
        assert np.interp(value, grid, objective) == pytest.approx(height, abs=close)
    assert (np.diff(touches[:, 1]) > 0).all()
    gaps = overlapping().objective - touches[:, 1]
    assert 0 < gaps[-1] < gaps[0] / 10


def test_bounds_refuse_what_is_not_a_slice():
    with pytest.raises(ValueError, match="must name one free entry"):
        jaxem.plot.bounds(overlapping(), "means", ax=axes())
    with pytest.raises(ValueError, match=r"start must be a value of weights\[0\]"):
        jaxem.plot.bounds(overlapping(), "weights[0]", start=1.5, ax=axes())


def test_the_animation_alternates_e_and_m_steps():
    ax = axes()
    animation = jaxem.plot.animate(PAIR, OVERLAPPING, steps=2, init={"means": [1, 2]}, ax=ax)
    titles = []
    ax.figure.savefig = lambda *_, **__: titles.append(
        (ax.get_title("left"), ax.get_title("right"))
    )
    animation.to_jshtml()
    steps, scores = zip(*titles, strict=True)
    assert steps == ("E step 1", "M step 1", "E step 2", "M step 2")
    assert np.sign(np.diff([float(score.split()[1]) for score in scores])).tolist() == [1, 0, 1]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "configure", lambda enabled: None)
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"speed": MIRRORED}).to_csv("x.csv", index=False)

    def run(*options):
        status = main(["optima", "x.csv", "-k", "2", "--restarts", str(RESTARTS), *options])
        return status, "".join(capsys.readouterr())

    return run


def test_the_command_prints_the_census_and_draws_it(command, tmp_path):
    census = jaxem.optima(mirrored())
    status, out = command("--plot", "optima.png")
    assert status == 0
    assert repr(census).splitlines()[0] in out
    assert (tmp_path / "optima.png").read_bytes().startswith(b"\x89PNG")
    record = json.loads(command("--json")[1])
    assert sorted(one["hits"] for one in record["optima"]) == sorted(one.hits for one in census)
    assert record["best"]["params"] == record["optima"][0]["params"]
    assert command("--plot", "x.csv")[0] == command("--plot", "nowhere/a.png")[0] == 1


def test_without_matplotlib_the_message_says_how_to_get_it(command, monkeypatch):
    for name in "figure", "pyplot", "collections", "animation":
        monkeypatch.setitem(sys.modules, f"matplotlib.{name}", None)
    for draw in jaxem.plot.traces, jaxem.plot.optima, jaxem.plot.components, jaxem.plot.bounds:
        with pytest.raises(ImportError, match=r"pip install 'jaxem\[plot\]'"):
            draw(mirrored())
    status, out = command("--plot", "optima.png")
    assert (status, out.count("\n")) == (1, 1)
    assert "pip install" in out


@pytest.mark.thorough
def test_the_example_runs_without_the_reference_data(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("JAXEM_REFERENCE", raising=False)
    monkeypatch.setattr(sys, "argv", ["", "--restarts", "64", "--plot", str(tmp_path / "a.png")])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "galaxies.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert all(words in out for words in ("generated", ": maximum.", ": saddle.", "replicates"))
    assert (tmp_path / "a.png").exists()
