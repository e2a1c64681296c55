"""Run a function of a test module in a Python process of its own."""

import os
import subprocess
import sys
from pathlib import Path


def start(function, *arguments, **environment):
    code = f"import {function.__module__} as m; m.{function.__name__}(*{arguments!r})"
    return subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    """Wait for them, and fail with the output of any that fails."""
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs
