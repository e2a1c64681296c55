import os
import signal

import jax
import pytest

from jaxem.core import compiling

# These need the CUDA plugin, and run only when they are named.
collect_ignore = ["h100"]
# A shell starts a background job with Ctrl-C ignored, and some tests end only by it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("thorough") and not os.environ.get("JAXEM_THOROUGH"):
        pytest.skip("JAXEM_THOROUGH is not set")
    compiling.make_room()  # Tests compile programs of their own too.


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
