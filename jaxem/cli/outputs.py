"""The files that the command writes, checked before any work is done."""

import errno
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

PICTURES = (".png", ".svg", ".pdf")
PLOT_INCHES, PLOT_DPI = (7.2, 4.8), 150


def _is_input(path: Path, name: str) -> bool:
    try:
        source = os.fstat(sys.stdin.fileno()) if name == "-" else os.stat(name)
        return os.path.samestat(path.stat(), source)
    except (OSError, ValueError):
        return False


def check(outputs: Mapping[str, str | None], inputs: Sequence[str | None]) -> None:
    """Refuse, by option, a file that is an input, is named twice or cannot be written."""
    taken: dict[Path, str] = {}
    for option, name in outputs.items():
        if name is None:
            continue
        path = Path(name).resolve()
        if any(_is_input(path, source) for source in inputs if source):
            raise ValueError(f"{option} {name} would overwrite the input; choose another name.")
        if taken.setdefault(path, option) != option:
            raise ValueError(f"{taken[path]} and {option} are both {name}; choose another name.")
        if name == "-" or name.endswith(os.sep) or (path.exists() and not path.is_file()):
            raise ValueError(f"{option} needs the name of a plain file, not {name!r}.")
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise OSError(errno.EACCES, "its folder does not exist or cannot be written to", name)


def new_plot(name: str, panels: int = 1) -> Any:
    """Axes for a picture of this name, or a row of them. They need no display."""
    if Path(name).suffix.lower() not in PICTURES:
        raise ValueError(f"--plot needs a name that ends in {', '.join(PICTURES)}, not {name!r}.")
    from jaxem.plot import canvas

    try:
        figure = canvas.library("figure").Figure(layout="constrained")
    except ImportError as error:
        raise ValueError(error) from None
    figure.set_size_inches(PLOT_INCHES[0] * panels**0.5, PLOT_INCHES[1])
    axes = figure.subplots(1, panels)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def save_plot(ax: Any, name: str) -> None:
    """Write the figure that the axes are in."""
    from jaxem.core.writing import replacing

    # Between two dollar signs, a column's name would be read as mathematics.
    for text in (ax.xaxis.label, ax.yaxis.label):
        text.set_parse_math(False)
    with replacing(Path(name), "plot") as file:
        ax.figure.savefig(file, format=Path(name).suffix[1:].lower(), dpi=PLOT_DPI)
