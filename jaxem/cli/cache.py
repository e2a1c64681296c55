"""Keep compiled programs between runs, since compiling is most of what a small fit costs."""

import argparse
import os
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the option."""
    parser.add_argument(
        "--no-cache", action="store_true", help="neither read nor keep compiled programs"
    )


def folder() -> Path:
    """jaxem's place in the user's cache folder."""
    if os.path.isabs(base := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(base, "jaxem")
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or Path.home(), "jaxem", "Cache")
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "jaxem"


def _own_folder() -> Path | None:
    """`folder()`, unless it cannot be used, which only makes a fit slower."""
    try:
        (place := folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    # What is found there is run, so nobody else may write to it.
    status = place.stat()
    shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022)
    return place if os.access(place, os.W_OK) and not shared else None


def release() -> None:
    """Leave a process that goes on after the command to compile as usual."""
    if compiling := sys.modules.get("jaxem.core.compiling"):
        compiling.Program.shelf = None


def configure(enabled: bool) -> None:
    """Set up the cache. JAX's own environment variables come first."""
    import jax

    from jaxem.cli.shelf import Shelf
    from jaxem.core.compiling import Program

    if not enabled:
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        if (place := _own_folder()) is None:
            return
        if jax.default_backend() == "cpu" and jax.device_count() == 1:
            Program.shelf = Shelf(place)
            return
        jax.config.update("jax_compilation_cache_dir", str(place))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's default of a second would leave out most of a fit's programs.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
