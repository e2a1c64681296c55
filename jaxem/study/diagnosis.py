"""`diagnose`: what kind of point a fit is, how fast EM nears it, and its standard errors."""

import dataclasses
import enum
import functools
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxem.core import text
from jaxem.core.model import Params
from jaxem.core.numerics import double_precision
from jaxem.engine.results import Fit
from jaxem.study import errors
from jaxem.study.chart import Chart
from jaxem.study.curvature import Curvature, Products, Spectrum
from jaxem.study.errors import Errors
from jaxem.study.setting import POLISH, Setting

# A point is stationary if Newton's step would gain under this many nats, or default tolerances.
STATIONARY, STATIONARY_TOLS = 1e-3, 10
# Beside a ridge a fraction is off zero by about the slope for each row. One within this many times
# that, kept between these limits, is taken for zero.
FLAT_SLOPES, FLAT = 10.0, (1e-7, 1e-2)
# Steps off a saddle, in standard deviations of the complete data for one row.
ESCAPE_STEPS = np.array([0.03, -0.03, 0.1, -0.1, 0.3, -0.3, 0.6, -0.6])
PROBE_ITERATIONS = 200
# With less complete information than this, a parameter's value is all but arbitrary.
STARVED = 1e-3


class Kind(enum.StrEnum):
    """What kind of point some parameters are."""

    MAXIMUM = "maximum"
    SADDLE = "saddle"
    COLLAPSED = "collapsed"
    INCONCLUSIVE = "inconclusive"


@dataclasses.dataclass(eq=False, repr=False)
class Diagnosis:
    """What the objective's slope and curvature say of a fit's parameters."""

    fit: Fit
    kind: Kind
    reason: str
    """Why it is of that kind."""
    rate: float = np.nan
    """The factor by which a step of plain EM shrinks the distance left, in the slowest direction.
    It is the largest fraction of missing information, and is above 1 at a saddle."""
    remaining: float = np.nan
    """The nats that Newton's method expects to gain from here."""
    isolated: bool = False
    """Whether every parameter is known to be pinned down, but for the model's symmetries."""
    _exits: Params | None = None
    _find_errors: Callable[[], Errors] | None = None
    _costly: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # The function holds the data.
        return self.__dict__ | {"_errors": self._errors, "_find_errors": None}

    @functools.cached_property
    def _errors(self) -> Errors:
        if self._find_errors is None:
            return Errors(withheld=f"They hold only at a maximum. {self.reason}")
        with double_precision():
            return self._find_errors()

    @property
    def standard_errors(self) -> Params | None:
        """Shaped like `fit.params`, with 0 for a held value; or None, as `withheld` explains."""
        return None if self.withheld else self._errors.values

    @property
    def withheld(self) -> str:
        """Why there are no standard errors, if there are none."""
        return self._errors.withheld

    @property
    def boundary(self) -> tuple[str, ...]:
        """The entries of a maximum that are on a boundary, such as probabilities of 0."""
        return self._errors.boundary

    @property
    def conditional_errors(self) -> Params | None:
        """Standard errors as if the entries on a boundary were known, with NaN for those."""
        return self._errors.values

    @property
    def covariance(self) -> np.ndarray | None:
        """That of all the entries of `fit.params`, leaf after leaf, unless it is withheld."""
        root = self._errors.root
        return None if self.withheld or root is None else root @ root.T

    def escape(self, x: Any = None, *, weights: Any = None, labels: Any = None) -> Fit:
        """The best fit that EM reaches after a step along a saddle's rising direction."""
        if self._exits is None:
            raise ValueError(f"Only a saddle can be escaped; this fit's kind is '{self.kind}'.")
        with double_precision():
            setting = Setting(self.fit, x, weights, labels)
            # Near a saddle steps gain so little that the default tolerance would stop them.
            return setting.run(self._exits, "escape", POLISH * setting.tol).best

    def __repr__(self) -> str:
        lines = [f"{self.fit.model.name}: {self.kind}. {self.reason}"]
        if self.kind == Kind.MAXIMUM and 0 < self.rate < 1:
            steps = text.counted(int(np.ceil(np.log(0.1) / np.log(self.rate))), "step")
            lines.append(f"Rate {self.rate:.5f}: plain EM gains a digit in {steps}.")
        table = []
        if self.kind == Kind.MAXIMUM and self._costly and "_errors" not in self.__dict__:
            lines.append("There are many parameters, so standard_errors are found on first use.")
        elif self.kind == Kind.MAXIMUM:
            if self.withheld:
                lines.append(f"No standard errors. {self.withheld}")
            if self.conditional_errors is not None:
                name = "conditional error" if self.withheld else "standard error"
                table = [errors.estimates_table(self.fit.params, {name: self.conditional_errors})]
        return "\n".join([textwrap.fill(line, text.WIDTH) for line in lines] + table)


class _Shape(NamedTuple):
    """The objective to second order."""

    curvature: Curvature
    products: Products
    spectrum: Spectrum
    flat: float
    """Fractions nearer to zero than this cannot be told from it."""

    @classmethod
    def at(cls, setting: Setting, params: Params, small_gain: float) -> "_Shape":
        curvature = Curvature(setting, Chart(setting.model, params, setting.not_estimated))
        if curvature.is_small:
            products = curvature.dense()
            spectrum = curvature.solve(products)
        else:
            products, spectrum = curvature.search(small_gain)
        slope = np.linalg.norm(spectrum.slopes) / setting.data.total_weight**0.5
        return cls(curvature, products, spectrum, np.clip(FLAT_SLOPES * slope, *FLAT))

    @property
    def remaining(self) -> float:
        fractions, _, slopes, _ = self.spectrum
        return float((slopes**2 / np.maximum(abs(fractions), self.flat)).sum() / 2)

    def exits(self, level: bool) -> Params:
        """Points off to the side: along the direction that rises most, or along `level` ones."""
        mixtures = np.repeat(self.spectrum.mixtures[:1], len(ESCAPE_STEPS), axis=0)
        if level:
            flat = self.spectrum.mixtures[self.spectrum.fractions <= self.flat]
            blends = np.random.default_rng(0).normal(size=(len(ESCAPE_STEPS) // 2, len(flat)))
            blends /= np.linalg.norm(blends, axis=1, keepdims=True)
            mixtures = np.repeat(blends @ flat, 2, axis=0)
        steps = ESCAPE_STEPS / (1 + level) * self.curvature.setting.data.total_weight**0.5
        return self.curvature.chart.reach(steps[:, None] * (mixtures @ self.products.moves))


def _judge_level(setting: Setting, fit: Fit, shape: _Shape, small_gain: float) -> dict[str, Any]:
    """Where the curvature is zero, higher orders decide, so look a short way off."""
    exits = shape.exits(level=True)
    probes = setting.run(exits, "escape", POLISH * setting.tol, PROBE_ITERATIONS)
    if probes.score.max() > fit.score + 2 * small_gain:
        reason = "The curvature is zero in some direction, along which the objective rises."
        return {"kind": Kind.SADDLE, "reason": reason, "_exits": exits}
    # The model may know the cause, such as a variance of zero, at which EM's rate is 1.
    size = setting.data.total_weight / setting.data.row_weight
    causes = setting.model.notes(fit.working_params, size) or [
        "The data do not determine every parameter, as when two components are alike."
    ]
    reason = " ".join(["Against EM's bound, the objective is flat in some direction.", *causes])
    return {"kind": Kind.INCONCLUSIVE, "reason": reason}


def judge(setting: Setting, fit: Fit) -> Diagnosis:
    """The diagnosis of one of the setting's fits."""
    if not np.isfinite(fit.score):
        return Diagnosis(fit, Kind.INCONCLUSIVE, "The objective is not finite.")
    if fit.collapsed:
        causes = text.listing([f"component {j} ({why})" for j, why in fit.collapsed.items()])
        return Diagnosis(fit, Kind.COLLAPSED, f"The likelihood is inflated by {causes}.")
    if why := setting.model.no_curvature:
        return Diagnosis(fit, Kind.INCONCLUSIVE, why, isolated=not setting.model.ridges)
    small_gain = max(STATIONARY * setting.data.row_weight, STATIONARY_TOLS * setting.tol)
    try:
        shape = _Shape.at(setting, fit.working_params, small_gain)
    except FloatingPointError:
        return Diagnosis(fit, Kind.INCONCLUSIVE, "The objective's derivatives are not finite.")
    curvature, fractions = shape.curvature, shape.spectrum.fractions
    lowest = float(fractions[0]) if len(fractions) else 1.0
    found = functools.partial(Diagnosis, fit, rate=max(1 - lowest, 0), remaining=shape.remaining)
    scale = curvature.scale[curvature.chart.free]

    if lowest < -shape.flat:
        sloping = ", and its slope is not zero either" * (shape.remaining > small_gain)
        reason = f"The objective curves upward in some direction{sloping}; escape() follows it."
        return found(Kind.SADDLE, reason, _exits=shape.exits(level=False))
    if shape.remaining > small_gain:
        reason = f"The slope is not zero: about {shape.remaining:.2g} nats are left to gain."
        return found(Kind.INCONCLUSIVE, reason)
    if lowest <= shape.flat:
        return found(**_judge_level(setting, fit, shape, small_gain))
    if not shape.spectrum.exact:
        return found(Kind.INCONCLUSIVE, "The least curvature is too near others to resolve.")
    if (scale > 0).sum() - len(curvature.chart.symmetries[0]) < setting.n_params:
        return found(Kind.INCONCLUSIVE, "Some parameter has no effect on the objective.")
    dense = shape.products if curvature.is_small else None
    return found(
        Kind.MAXIMUM,
        "The slope is zero, and the objective curves down in every direction.",
        isolated=bool((scale[scale > 0] ** 2 > STARVED * setting.data.row_weight).all()),
        _find_errors=functools.partial(errors.from_curvature, curvature, dense),
        _costly=dense is None,
    )


def diagnose(fit: Fit, x: Any = None, *, weights: Any = None, labels: Any = None) -> Diagnosis:
    """Judge a fit's parameters as they are, by the slope and curvature of its objective.

    The result has `kind`, `reason`, `rate` and `standard_errors`. For parameters of your own,
    pass `jaxem.fit(model, x, init=params, max_iter=0)`.

    Args:
        fit: any `Fit`, such as one of `fit.restarts`.
        x, weights, labels: the training data, for a fit that was loaded or unpickled.
    """
    with double_precision():
        setting = Setting(fit, x, weights, labels)
        return judge(setting, setting.fit)
