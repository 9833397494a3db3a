"""Under `run`, a program can't tell that it wasn't started by `python`."""

import os
import signal
import subprocess
import sys

import pytest

from processes import TORCHKEEL, execute, python, torchkeel

INTROSPECT = """
import os, signal, sys
print(__name__, sys.argv, sys.path, sys.flags, repr(sys.stdin.read()), "torch" in sys.modules)
print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)])
print(os.open(os.devnull, os.O_RDONLY))
"""


def outcome(result):
    return result.returncode, result.stdout, result.stderr


@pytest.mark.parametrize(
    "program",
    [
        ["folder/script.py", "--json", "x", "--", "-m", "", "two words", "--help"],
        ["-m", "folder.script", "--quiet", "--"],
        ["-u", "folder/script.py"],
        ["-c", "raise SystemExit(7)"],
        ["-c", "def f(): 1 / 0\nf()"],
        ["-c", "import os; os.abort()"],
        ["-c", "raise KeyboardInterrupt"],
        ["missing.py"],
    ],
    ids=" ".join,
)
def test_the_same_output_and_status(tmp_path, program):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/script.py").write_text(INTROSPECT)
    setting = {"cwd": tmp_path, "input": "typed\n", "env": {"PYTHONPATH": str(tmp_path / "extra")}}
    expected = outcome(execute(sys.executable, *program, **setting))
    assert outcome(torchkeel("run", "--quiet", *program, **setting)) == expected
    assert (
        outcome(torchkeel("run", "--quiet", "--", sys.executable, *program, **setting)) == expected
    )


def test_a_command_gets_default_signals():
    assert outcome(torchkeel("run", "--", "sh", "-c", "yes | head -1")) == (0, "y\n", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signals_reach_the_program_itself(number):
    program = "import os, time; print(os.getpid(), flush=True); time.sleep(200)"
    with subprocess.Popen(
        [TORCHKEEL, "run", "-c", program],
        stdout=subprocess.PIPE,
        # A shell starts its background jobs with SIGINT ignored, which children inherit.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait() == -number


def test_the_program_sets_its_threads_before_torch_is_imported():
    program = "import os; os.environ['OMP_NUM_THREADS'] = '1'; import torch\n"
    result = torchkeel(
        "run", "-c", program + "print(torch.get_num_threads(), torch.cpu.memory_allocated())"
    )
    assert result.stdout == "1 0\n"


def test_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine'); value = 3")
    program = "import sitecustomize; print(sitecustomize.value)"
    result = torchkeel("run", "--quiet", "-c", program, env={"PYTHONPATH": str(tmp_path)})
    assert outcome(result) == (0, "mine\nmine\n3\n", "")  # once in the launcher, too


def test_another_python_runs_untouched(tmp_path):
    python(f"import venv; venv.create({str(tmp_path)!r})")
    other = tmp_path / "bin/python"
    program = (
        "import sys; print(sys.path, sys.meta_path[0], [m for m in sys.modules if 'keel' in m])"
    )
    expected = execute(other, "-c", program).stdout
    as_child = torchkeel("run", "--", "sh", "-c", '"$0" -c "$1"; true', other, program)
    assert outcome(as_child) == (0, expected, "")
    as_program = torchkeel("run", "--", other, "-c", program)
    assert as_program.stdout == expected
    assert "runs without torchkeel" in as_program.stderr


def test_installing_the_package_changes_no_other_process():
    result = python("import sys; print([m for m in sys.modules if m.startswith('torchkeel')])")
    assert result.stdout == "[]\n"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "name a program"),
        (["--", "no-such-command"], 1, "can't start no-such-command"),
        (["--max-memory", "1,500M", "x.py"], 2, "comma is ambiguous"),
        (["--max-memory=-1G", "x.py"], 2, "negative"),
        (["--max-memory", "-1G", "x.py"], 2, "negative"),
        (["--memory-fraction", "nan", "x.py"], 2, "'nan' is not a fraction"),
        (["--memory-fraction", "0", "x.py"], 2, "'0' is not a fraction"),
        (["--max-memory", "1G", "--memory-fraction", "0.5", "x.py"], 2, "not allowed with"),
        (["--divide-among-ranks", "x.py"], 2, "needs --max-memory or --memory-fraction"),
        (["--idle-seconds", "soon", "x.py"], 2, "not a delay"),
        (["--allocator", "lib.so", "x.py"], 2, "not LIB:ALLOC:FREE"),
        (["--allocator", "./lib.so:a:b", "x.py"], 1, "No such file"),
        (["--cache-allocator", "x.py"], 2, "needs --allocator"),
        (["--json", "no/folder.json", "x.py"], 1, "doesn't exist"),
        (["--json", "train.py", "config.yaml"], 2, "train.py is a program"),
        (["--json", "a", "--html", "a", "x.py"], 2, "would overwrite"),
        (["--colour", "x.py"], 2, "unrecognized arguments: --colour"),
        (["-I", "x.py"], 2, "would keep torchkeel out"),
    ],
    ids=str,
)
def test_mistakes_are_named_before_the_program_starts(tmp_path, arguments, code, message):
    result = torchkeel("run", *arguments, cwd=tmp_path)
    assert result.returncode == code
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert os.listdir(tmp_path) == []


def test_a_mistake_in_the_environment_is_named_too():
    result = torchkeel("run", "-c", "print(1)", env={"TORCHKEEL_MAX_MEMORY": "4 gigs"})
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("torchkeel: TORCHKEEL_MAX_MEMORY: '4 gigs' is not a size")
