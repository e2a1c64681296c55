import jax
import pytest

# These need the CUDA plugin, and run only when they are named.
collect_ignore = ["h100"]


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
