"""matplotlib, which is imported only when something is drawn, and the colours."""

import importlib
from typing import Any

import numpy as np

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PALETTE = [BLUE, ORANGE, GREEN, RED, "#CC79A7", "#56B4E9", "#B8A800"]
GREY, INK = "#9A9A9A", "#222222"
LEGEND = {"fontsize": "small", "edgecolor": "none", "handlelength": 1, "handletextpad": 0.4}


def library(name: str) -> Any:
    """A module of matplotlib, or an error that says how to get it."""
    try:
        return importlib.import_module(f"matplotlib.{name}")
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install 'jaxem[plot]'") from error


def axes(ax: Any) -> Any:
    """The caller's axes, or those of a new figure."""
    if ax is None:
        ax = library("pyplot").subplots(layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def colours(count: int) -> np.ndarray:
    """`[count, 3]`: a colour for each of some components or optima."""
    if count <= len(PALETTE):
        return library("colors").to_rgba_array(PALETTE[:count])[:, :3]
    golden_angles = np.arange(count) * (5**0.5 - 1) / 2 % 1
    values = np.resize([0.8, 0.6], count)
    return library("colors").hsv_to_rgb(np.c_[golden_angles, np.full(count, 0.75), values])
