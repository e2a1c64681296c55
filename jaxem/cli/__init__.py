"""The `jaxem` command. NumPy, pandas and JAX are imported only once there is work for them."""

from jaxem.cli.command import main

__all__ = ["main"]
