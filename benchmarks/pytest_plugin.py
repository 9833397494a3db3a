"""Times what the pytest plugin costs a suite that doesn't use it. The target is under 20 ms.

Sessions with and without the plugin take turns. Each is forked from a process that has imported
pytest but not torchkeel, since Python's start-up varies by more than the plugin costs.

    python benchmarks/pytest_plugin.py [--tests N] [--rounds N]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path

import pytest

OTHER_PLUGINS = entry_points(group="pytest11").names - {"torchkeel"}


def time_session(folder, disabled):
    start = time.perf_counter()
    if os.fork() == 0:
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(pytest.main(["-q", *(f"-pno:{name}" for name in disabled)]))
    if os.wait()[1] != 0:
        sys.exit("a session failed")
    return (time.perf_counter() - start) * 1000


def compare(folder, rounds):
    without, extra = [], []
    for _ in range(rounds):
        without.append(time_session(folder, OTHER_PLUGINS | {"torchkeel"}))
        extra.append(time_session(folder, OTHER_PLUGINS) - without[-1])
    low, median, high = statistics.quantiles(extra)
    return f"{median:+.1f} ms (quartiles {low:+.1f}, {high:+.1f}) on {min(without):.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tests", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=60)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tests = (f"def test_{number}(): pass\n" for number in range(arguments.tests))
        Path(folder, "test_nothing.py").write_text("".join(tests))
        sys.pycache_prefix, sys.dont_write_bytecode = os.path.join(folder, "cache"), False
        time_session(folder, OTHER_PLUGINS)
        print("with cached bytecode:", compare(folder, arguments.rounds))
        for cached in Path(sys.pycache_prefix).rglob("torchkeel/**/*.pyc"):
            cached.unlink()
        sys.dont_write_bytecode = True
        print("compiled every time: ", compare(folder, arguments.rounds))


if __name__ == "__main__":
    main()
