"""Runs Python and the torchkeel command in fresh processes, as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TORCHKEEL = str(Path(sys.executable).with_name("torchkeel"))


def execute(*command, env=None, timeout=240, **options):
    """Run a command to its end. `env` is added to the environment."""
    return subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def torchkeel(*arguments, **options):
    return execute(TORCHKEEL, *arguments, **options)


def python(source, **options):
    """Run `source` in a fresh interpreter, which must succeed."""
    result = execute(sys.executable, "-c", textwrap.dedent(source), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result
