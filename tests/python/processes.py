"""Finds the checkout, and runs code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **environment):
    """Gives what it printed, and fails the test if it fails or hangs."""
    inherited = {name: value for name, value in os.environ.items() if "_NUM_THREADS" not in name}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def run_code(code, **environment):
    """The tests' helper modules can be imported."""
    prelude = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
    return run_python("-c", prelude + textwrap.dedent(code), **environment)
