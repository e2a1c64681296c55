import os
import signal
import tempfile

import jax
import pytest

from jaxem.core import compiling

# These need the CUDA plugin, and run only when they are named.
collect_ignore = ["h100"]
# A shell starts a background job with Ctrl-C ignored, and some tests end only by it.
signal.signal(signal.SIGINT, signal.default_int_handler)
THOROUGH = bool(os.environ.get("JAXEM_THOROUGH"))
# For the pure layer and the tests' own programs. Those that `fit` launches keep their options.
jax.config.update("jax_disable_most_optimizations", not THOROUGH)


def pytest_configure(config):
    """Compiling is most of the time, so the workers of one run share what they compile."""
    if not jax.config.jax_compilation_cache_dir:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not THOROUGH:
        pytest.skip("JAXEM_THOROUGH is not set")
    compiling.make_room()  # Tests compile programs of their own too.


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
