"""Times what the pytest plugin costs a suite that doesn't use it. The target is under 20 ms.

Sessions with and without the plugin take turns, each in a fresh process. Start-up varies by more
than the plugin costs, so we compare the fastest sessions as well as the medians.

    python benchmarks/pytest_plugin.py [--tests N] [--rounds N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path

VARIANTS = {"without": ["-p", "no:torchkeel"], "with": []}
OTHER_PLUGINS = entry_points(group="pytest11").names - {"torchkeel"}


def time_session(folder, options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    command += [f"-pno:{name}" for name in OTHER_PLUGINS]
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - start) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    times = {name: [] for name in VARIANTS}
    with tempfile.TemporaryDirectory() as folder:
        tests = (f"def test_{number}(): pass\n" for number in range(arguments.tests))
        Path(folder, "test_nothing.py").write_text("".join(tests))
        time_session(folder, VARIANTS["with"])  # fills the caches of bytecode
        for _ in range(arguments.rounds):
            for name, options in VARIANTS.items():
                times[name].append(time_session(folder, options))
    for label, pick in (("fastest", min), ("median", statistics.median)):
        without, with_plugin = pick(times["without"]), pick(times["with"])
        print(
            f"{label:8} {without:6.1f} ms without the plugin, {with_plugin:6.1f} ms with it: "
            f"{with_plugin - without:+.1f} ms"
        )


if __name__ == "__main__":
    main()
