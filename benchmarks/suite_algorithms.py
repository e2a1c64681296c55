"""What acceleration costs on easy problems, what a log-joint costs, and what exploring finds."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import race

# Rows, columns, components and restarts.
EASY = [(300, 2, 3, 32), (200_000, 8, 8, 8)]
JOINT_ROWS, JOINT_RESTARTS = [300, 100_000], 8
# Fits that are this close have reached the same optimum.
SAME = 0.01


def _groups(n: int, d: int, k: int, gap: float) -> np.ndarray:
    """Unit normal groups whose centres are at least `gap` apart."""
    rng = np.random.default_rng(0)
    centres = gap * np.eye(k, d) if d > 1 else gap * np.arange(k)[:, None]
    return centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))


def _fitting(model: Any, x: Any, **options: Any) -> Callable:
    import jaxem

    def call(_: Any) -> tuple[float, float]:
        fit = jaxem.fit(model, x, **options)
        return fit.log_likelihood, float(fit.restarts.n_passes.mean())

    return call


def with_algorithm(name: str, n: int, d: int, k: int, restarts: int) -> Callable:
    import jaxem

    options = {"algorithm": getattr(jaxem, name)(), "restarts": restarts, "init": "kmeans++"}
    return _fitting(jaxem.GaussianMixture(k), _groups(n, d, k, gap=20), **options)


def with_normals(way: str, n: int) -> Callable:
    import jax.numpy as jnp
    from jax.scipy import stats

    import jaxem
    from jaxem.constraints import Positive, Real, Simplex

    def normals(p: Any, x: Any, z: Any) -> Any:
        return jnp.log(p["w"][z]) + stats.norm.logpdf(x, p["mean"][z], p["sd"][z])

    def m_step(totals: Any, _: Any) -> Any:
        n, sums, squares = totals
        return {"w": n / n.sum(), "mean": sums / n, "sd": jnp.sqrt(squares / n - (sums / n) ** 2)}

    sets = {"w": Simplex(3), "mean": Real(3), "sd": Positive(3)}
    closed = {"statistics": lambda p, x, z: (1.0, x, x**2), "m_step": m_step}
    model = {
        "GaussianMixture": jaxem.GaussianMixture(3),
        "LogJoint": jaxem.LogJoint(normals, 3, sets),
        "LogJoint with m_step": jaxem.LogJoint(normals, 3, sets, **closed),
    }[way]
    return _fitting(model, _groups(n, 1, 3, gap=3)[:, 0], restarts=JOINT_RESTARTS, init="kmeans++")


def with_table(way: str, table: str) -> Callable:
    """Covariance matrices, or more parameters than a Hessian is taken for."""
    import jax.numpy as jnp
    from jax.scipy import stats

    import jaxem
    from jaxem.constraints import PositiveDefinite, Real, Simplex, UnitInterval

    def normals(p: Any, x: Any, z: Any) -> Any:
        return jnp.log(p["w"][z]) + stats.multivariate_normal.logpdf(x, p["mean"][z], p["cov"][z])

    def items(p: Any, x: Any, z: Any) -> Any:
        return jnp.log(p["w"][z]) + jnp.log(jnp.where(x > 0, p["p"][z], 1 - p["p"][z])).sum()

    if table == "normal":
        x, family, fn = _groups(500, 4, 3, gap=3), jaxem.families.Gaussian(), normals
        sets = {"mean": Real((3, 4)), "cov": PositiveDefinite((3, 4, 4))}
    else:
        rng = np.random.default_rng(0)
        x = rng.binomial(1, rng.uniform(0.2, 0.5, (3, 200))[rng.integers(3, size=500)])
        family, fn, sets = jaxem.families.Bernoulli(), items, {"p": UnitInterval((3, 200))}
    joint = jaxem.LogJoint(fn, 3, sets | {"w": Simplex(3)})
    model = joint if way == "LogJoint" else jaxem.Mixture(family, 3)
    return _fitting(model, x, restarts=JOINT_RESTARTS, init="kmeans++")


def _compare(case: str, contenders: dict[str, tuple], rounds: int) -> Iterator[dict[str, Any]]:
    """Each contender against the first."""
    timings = race({name: (*one, [0]) for name, one in contenders.items()}, rounds)
    first = next(iter(timings.values()))
    for name, timing in timings.items():
        if timing.error or first.error:
            yield {"case": f"{case}, {name}", "ms": timing.error, "ok": False}
            continue
        yield {
            "case": f"{case}, {name}",
            "first call, s": timing.first_seconds,
            "ms": 1e3 * timing.seconds[0],
            "times the first": timing.seconds[0] / first.seconds[0],
            "mean passes": timing.values[0][1],
            "ok": abs(timing.values[0][0] - first.values[0][0]) < SAME,
        }


def _easy(small: bool) -> Iterator[dict[str, Any]]:
    for shape in EASY[: 1 if small else None]:
        contenders = {name: (with_algorithm, (name, *shape)) for name in ("EM", "Accelerated")}
        case = "easy: {}x{} k={}, {} restarts".format(*shape)
        yield from _compare(case, contenders, 1 if small else 40 if shape[0] < 1000 else 5)


def _joint(small: bool) -> Iterator[dict[str, Any]]:
    ways = ["GaussianMixture", "LogJoint", "LogJoint with m_step"][: 2 if small else None]
    for n in JOINT_ROWS[: 1 if small else None]:
        contenders = {way: (with_normals, (way, n)) for way in ways}
        yield from _compare(f"log-joint: {n} rows", contenders, 1 if small else 2)


def _tables(small: bool) -> Iterator[dict[str, Any]]:
    for table, width in {} if small else {"normal": 4, "binary": 200}.items():
        contenders = {way: (with_table, (way, table)) for way in ("Mixture", "LogJoint")}
        yield from _compare(f"tables: 500x{width} {table}", contenders, 1)


def _exploring(small: bool) -> Iterator[dict[str, Any]]:
    """How many of the same starts each algorithm takes to the best value that any finds."""
    from sklearn.datasets import load_iris

    import jaxem

    names = ["Accelerated", "AnnealedEM", "StochasticEM"]
    for k in [] if small else [3, 4]:
        model, x = jaxem.GaussianMixture(k, "diag" if k == 4 else "full"), load_iris().data
        with warnings.catch_warnings(action="ignore"):
            fits = {
                name: jaxem.fit(model, x, restarts=128, algorithm=getattr(jaxem, name)()).restarts
                for name in names
            }
        best = max(one.score.max() for one in fits.values())
        for name, one in fits.items():
            yield {
                "case": f"exploring: iris, {model.name}, {name}",
                "mean passes": float(one.n_passes.mean()),
                "best": float(one.score.max()),
                "hits of 128": int((one.score > best - SAME).sum()),
            }


def run(small: bool, only: str) -> Iterator[dict[str, Any]]:
    groups = {"easy": _easy, "log-joint": _joint, "tables": _tables, "exploring": _exploring}
    for name, cases in groups.items():
        if only in name:
            yield from cases(small)
