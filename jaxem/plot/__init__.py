"""Pictures of fits, each on the matplotlib axes `ax` or on a new figure."""

from jaxem.plot import canvas as canvas
from jaxem.plot.choices import selection
from jaxem.plot.clusters import animate, components
from jaxem.plot.restarts import optima, traces
from jaxem.plot.slices import bounds

__all__ = ["animate", "bounds", "components", "optima", "selection", "traces"]
