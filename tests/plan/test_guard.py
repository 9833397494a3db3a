"""A plan ends before it harms a file. These programs need no torch, so they are quick."""

import functools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from plans import contents, line_of, plan
from processes import TORCHKEEL, python

PROGRAM = """
import ctypes, os, pathlib, shutil, sqlite3, subprocess, threading
try:
    {}
except BaseException:
    print("except")
finally:
    print("finally")
"""

IN_PYTHON = {
    "open('old/file', 'w')": "overwrite",
    "open('link', 'a')": "append to",
    "open('old/file', 'r+b')": "write to",
    "os.truncate('old/file', 0)": "overwrite",
    "shutil.rmtree('old')": "delete",
    "os.rename('old', 'new')": "rename",
    "pathlib.Path('draft').touch(); os.replace('draft', 'old/file')": "overwrite",
    "t = threading.Thread(target=os.remove, args=['old/file']); t.start(); t.join()": "delete",
    "sqlite3.connect('old/file')": "write to",
}
BEHIND_PYTHONS_BACK = {
    "ctypes.CDLL(None).fopen(b'old/file', b'w')": "overwrite",
    "ctypes.PyDLL(None).unlink(b'old/file')": "delete",  # which keeps the GIL
    "os.system('rm -rf old')": "delete",
    "subprocess.run(['/bin/sh', '-c', 'cd old; echo >> file'], env={})": "append to",
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/file").write_text("precious")
    (tmp_path / "link").symlink_to("old/file")
    return tmp_path


@pytest.fixture(scope="module")
def kernel():
    source = "from torchkeel.plan.guard import syscalls; print(bool(syscalls.watch_this_thread()))"
    if python(source).stdout.strip() != "True":
        pytest.skip("this system has no seccomp notifications")


def assert_stopped_in_time(folder, statement, action, **options):
    before = contents(folder)
    result = plan(folder, PROGRAM.format(statement), **options)
    assert contents(folder) == before
    assert result.stdout == ""
    ended = result.json["ended"]
    assert (ended["by"], ended["action"]) == ("file", action)
    assert ended["path"].startswith(str(folder / "old"))
    if "Thread" not in statement:
        assert ended["site"]["line"] == line_of(folder, statement)
    assert f"about to {action} old" in result.text
    assert (result.returncode, result.codes) == (4, ["gpu_unused"])
    return result


@pytest.mark.parametrize(("statement", "action"), (IN_PYTHON | BEHIND_PYTHONS_BACK).items())
def test_the_kernel_holds_every_writer(kernel, folder, statement, action):
    assert assert_stopped_in_time(folder, statement, action).json["guard"] == "kernel"


@pytest.mark.parametrize(("statement", "action"), IN_PYTHON.items())
def test_python_is_held_without_the_kernel(folder, statement, action):
    result = assert_stopped_in_time(folder, statement, action, kernel=False)
    assert "guarded only from Python" in result.text


def test_a_shell_script_is_held_before_any_python(kernel, folder):
    before = contents(folder)
    result = plan(folder, "", program=["--", "sh", "-c", "rm -r old; echo went on"])
    assert contents(folder) == before
    assert (result.stdout, result.json["ended"]["by"]) == ("", "file")


@pytest.mark.parametrize("has_kernel", [True, False])
def test_new_files_caches_and_allowed_files_are_the_programs_to_change(folder, has_kernel):
    (folder / "cache").mkdir()
    (folder / "cache/entry").write_text("stale")
    (folder / "train.log").write_text("earlier\n")
    result = plan(
        folder,
        """
        import os, shutil, tempfile
        os.makedirs("old", exist_ok=True)
        os.makedirs("new/deep")
        for path in "new/deep/a", "new/deep/a", "cache/entry", "train.log", os.devnull, "runs":
            with open(path, "a") as file:
                file.write("x")
        os.rename("new", "moved")
        shutil.copy("old/file", "moved/deep/a")
        shutil.rmtree("moved")
        with tempfile.TemporaryDirectory(), tempfile.TemporaryFile(), open("/dev/stdout", "w"):
            pass
        """,
        "--allow-writes=train.log",
        kernel=has_kernel,
        env={"TORCH_HOME": str(folder / "cache")},
    )
    assert (result.json["ended"]["by"], result.json["ended"]["exit_status"]) == ("exit", 0)
    found = contents(folder)
    assert (found["cache/entry"], found["train.log"]) == (b"stalex", b"earlier\nx")
    assert found["runs"] == b"x"
    assert "moved" not in found


def test_a_stopped_program_leaves_no_process_and_no_temporary_file(folder):
    (folder / "tmp").mkdir()
    result = plan(
        folder,
        """
        import os, subprocess, tempfile
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        subprocess.run(["sh", "-c", "sleep 600 & echo $!"])
        with tempfile.TemporaryDirectory() as scratch:
            open(scratch + "/file", "w")
            os.remove("old/file")
        """,
        env={"TMPDIR": str(folder / "tmp")},
    )
    pids = list(map(int, result.stdout.split()))
    assert len(pids) == 2
    assert not any(map(is_alive, pids))
    assert not os.listdir(folder / "tmp")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_program_does_not_outlive_an_interrupted_plan(folder, number):
    source = "import os, time; print(os.getpid(), flush=True); time.sleep(100)"
    command = [TORCHKEEL, "plan", "--device", "t4", "--", sys.executable, "-c", source]
    environment = os.environ | {"TMPDIR": str(folder)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background jobs inherit an ignored SIGINT, which a plan respects.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env=environment, preexec_fn=heed, **pipes) as supervisor:
        pid = int(supervisor.stdout.readline())
        supervisor.send_signal(number)
        _, errors = supervisor.communicate(timeout=60)
    deadline = time.monotonic() + 30
    while is_alive(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_alive(pid)
    if number != signal.SIGKILL:
        assert supervisor.returncode == 130
        assert "interrupted" in errors
