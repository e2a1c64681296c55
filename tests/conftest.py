import signal

import jax
import pytest

# These need the CUDA plugin, and run only when they are named.
collect_ignore = ["h100"]
# A shell starts a background job with Ctrl-C ignored, and some tests end only by it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
