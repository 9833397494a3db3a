"""Fuzzes one target with atheris, which steers by coverage. scripts/fuzz runs them all.

It goes on past a fault, and saves one input for each place that raised. A hang or runaway memory
ends it. Inputs that reached new code are kept in the same folder, for the next run to start from.
"""

import argparse
import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["torchkeel"]):
    from fuzz.targets import TARGETS

MAX_WORD_BYTES = 64  # libFuzzer's


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, default=30)
    arguments = parser.parse_args()
    check, seeds, words = TARGETS[arguments.target]
    folder = arguments.folder / arguments.target
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word[:MAX_WORD_BYTES]) for word in words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped) or '"\\x00"\n')
    for stale in folder.glob("fault-*"):
        stale.unlink()
    # libFuzzer exits without Python's clean-up, so the next run does that.
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir()
    tempfile.tempdir = str(scratch)

    def try_input(data):
        try:
            check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            path = (
                folder / f"fault-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            )
            if not path.exists():
                path.write_bytes(data)
                print(f"{path}:\n{traceback.format_exc(-3)}", flush=True)

    options = {
        "max_total_time": arguments.seconds,
        "len_control": 0,  # long inputs from the start, since runs are short
        "timeout": 10,
        "rss_limit_mb": 1024,
        "dict": folder / "words",
        "artifact_prefix": f"{folder}{os.sep}fault-",
    }
    flags = [f"-{name}={value}" for name, value in options.items()]
    atheris.Setup([sys.argv[0], str(corpus), *flags], try_input)
    atheris.Fuzz()


main()
