"""A plan harms no file. These programs need no torch, so they are quick."""

import functools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from plans import contents, line_of, plan
from processes import TORCHKEEL, execute
from torchkeel.base.cache import cache_folder

LISTENER = "foreign_listener.py"
PROGRAM = """
import ctypes, os, pathlib, shutil, sqlite3, subprocess, threading
try:
    {}
except BaseException:
    print("except")
finally:
    print("finally")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/file").write_text("precious")
    (tmp_path / "link").symlink_to("old/file")
    return tmp_path


def assert_ran_to_its_end(result):
    ended = result.json["ended"]
    assert (ended["by"], ended["exit_status"]) == ("exit", 0), result.stderr


def assert_stopped_in_time(folder, statement, action, **options):
    before = contents(folder)
    result = plan(folder, PROGRAM.format(statement), **options)
    assert contents(folder) == before
    assert result.stdout == ""
    ended = result.json["ended"]
    assert (ended["by"], ended["action"]) == ("file", action)
    assert ended["path"].startswith(str(folder / "old"))
    assert ended["site"]["line"] == line_of(folder, statement)
    assert f"about to {action} old" in result.text
    return result


def test_the_program_reads_back_its_changes_and_the_verdict_names_them(folder):
    with sqlite3.connect(folder / "runs.db") as database:
        database.execute("create table runs as select 1 as number")
    with open(folder / "huge", "wb") as file:
        file.truncate(100 << 30)
    source = """
        import os, shutil, sqlite3
        open("link", "a").write(" and more")
        os.chmod("old/file", 0o600), os.chmod("old", 0o700), os.chown("old", -1, os.getgid())
        os.rename("old", "moved")
        assert open("moved/file").read() == "precious and more" and not os.path.exists("link")
        shutil.rmtree("moved")
        with sqlite3.connect("runs.db") as database:
            database.execute("pragma journal_mode=wal")
            database.execute("insert into runs values (2)")
        assert sqlite3.connect("runs.db").execute("select sum(number) from runs").fetchone() == (3,)
        open("huge", "ab").write(b"end")
        assert os.stat("huge").st_size == (100 << 30) + 3 and os.stat("huge").st_blocks < 100
        assert sorted(os.listdir())[:3] == ["huge", "link", "program.py"]
        """
    names = ["huge", "old", "old/file", "runs.db"]
    times = [(folder / name).stat().st_ctime_ns for name in names if name != "old"]
    mode = (folder / "old").stat().st_mode
    result = plan(folder, source)
    assert_ran_to_its_end(result)
    assert [(folder / name).stat().st_ctime_ns for name in names if name != "old"] == times
    assert (folder / "old").stat().st_mode == mode
    assert sorted(os.listdir(folder)) == ["huge", "link", "old", "program.py", "runs.db"]
    assert result.json["unchanged"] == [str(folder / name) for name in ("huge", "old", "runs.db")]
    assert (
        "changes to huge, old, runs.db were dropped. To keep one, add --allow-writes" in result.text
    )


def test_new_folders_can_be_entered_run_from_and_listened_in(folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source = """
        import ctypes, multiprocessing, os, socket, subprocess, tempfile
        os.makedirs("build/deep")
        with tempfile.TemporaryDirectory() as temporary:
            for place in temporary, os.path.abspath("build/deep"):
                os.chdir(place)
                assert os.getcwd() == place
                open("a.c", "w").write("int main() { return 7; }")
                subprocess.run("cc a.c -o a && cc -shared a.c -o a.so", shell=True, check=True)
                assert subprocess.run("./a").returncode == ctypes.CDLL(place + "/a.so").main() == 7
                server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
                server.bind("socket"), server.listen(), client.connect("socket")
                pipe = "mkfifo pipe; echo through > pipe & cat pipe; rm a a.so"
                assert subprocess.check_output(pipe, shell=True) == b"through\\n"
                open("script", "w").write('#!/bin/sh -e\\necho "$0" "$@"')
                os.chmod("script", 0o755)
                assert subprocess.check_output(["./script", "a b"]) == b"./script a b\\n"
        with multiprocessing.get_context("fork").Manager() as manager, multiprocessing.Lock():
            assert manager.list([1])[0] == 1
        """
    before = contents(folder)
    assert_ran_to_its_end(result := plan(folder, source))
    assert (contents(folder), result.json["removed"]) == (before, [str(folder / "build")])


@pytest.mark.parametrize(
    "statement",
    [
        "open('old/file', 'a')",
        "ctypes.PyDLL(None).fopen(b'old/file', b'a')",  # which keeps the GIL
        "subprocess.run(['/bin/sh', '-c', 'cd old; echo >> file'], env={})",
    ],
)
def test_a_file_too_large_to_copy_ends_the_plan_unless_it_is_truncated(folder, statement):
    smaller_limit = "from torchkeel.plan.guard import overlay; overlay.MAX_COPY_BYTES = 4;"
    if subprocess.run(["cp", "--reflink", "old/file", "copy"], cwd=folder).returncode == 0:
        pytest.skip("copies are free on this file system")
    (folder / "other").write_text("precious")
    statement = f"open('other', 'w'); {statement}"
    result = assert_stopped_in_time(folder, statement, "append to", setup=smaller_limit)
    assert "too large for a private copy" in result.text


def test_under_another_filters_listener_and_signals_two_plans_see_the_same(folder):
    source = """
        import multiprocessing, os, signal, subprocess
        open("train.log", "a").write("once")
        subprocess.run("echo ' and again' >> train.log; echo changed > old/file", shell=True)
        with multiprocessing.get_context("fork").Manager() as manager:
            assert manager.list([1])[0] == 1
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        for _ in range(500):
            os.mkdir("a"), os.rename("a", "b"), os.rmdir("b"), os.stat("link")
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(open("train.log").read(), end="")
        """
    before, prefix = contents(folder), [sys.executable, Path(__file__).with_name(LISTENER)]
    for _ in range(2):
        assert_ran_to_its_end(result := plan(folder, source, prefix=prefix))
        assert (result.stdout, contents(folder)) == ("once and again\n", before)


def test_a_process_can_be_stopped_and_continued(folder):
    source = """
        import os, signal, subprocess
        child = subprocess.Popen(["sh", "-c", "kill -STOP $$; exit 5"])
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]) and child.poll() is None
        child.send_signal(signal.SIGCONT)
        assert child.wait() == 5
        """
    assert_ran_to_its_end(plan(folder, source))


def test_a_plan_that_cannot_trace_is_refused_with_the_cause(folder):
    inner = ["--", TORCHKEEL, "plan", "--device", "t4", "--", "touch", "made"]
    result = plan(folder, "", program=inner)
    assert "traces it already, as a debugger or another plan would" in result.text
    assert result.json["removed"] == []


def test_a_python_without_torchkeel_is_refused_but_may_be_a_helper(folder):
    execute(sys.executable, "-m", "venv", "--without-pip", folder / "other")
    other = folder / "other/bin/python"
    (folder / "job.py").write_text("import torch; print('ran')")

    def planned(*command):
        return execute(TORCHKEEL, "plan", "--device", "t4", "--", *command, cwd=folder)

    refused = planned(other, "-c", "print('ran')")
    lost_on_the_way = planned("sh", "-c", f"PYTHONPATH=. {sys.executable} job.py; echo ran")
    for result, python in (refused, other), (lost_on_the_way, sys.executable):
        assert (result.returncode, result.stdout) == (2, "")
        assert f"starts {python} without torchkeel" in result.stderr
    assert planned("sh", "-c", f"{other} -c 'print(1)'; echo 2").stdout == "1\n2\n"


def test_only_allowed_paths_change_and_the_verdict_lists_them(folder):
    (folder / "cache").mkdir()
    (folder / "cache/entry").write_text("stale")
    (folder / "logs").mkdir()
    for name in "train.log", "logs/a.log", "logs/a.log.1", "logs/stale.log":
        (folder / name).write_text(f"{name}\n")
    source = """
        import os, shutil, sqlite3, tempfile
        os.makedirs("new/deep"), os.makedirs("data/parts")
        os.remove("logs/stale.log")
        os.rename("logs/a.log.1", "logs/a.log.2"), os.rename("logs/a.log", "logs/a.log.1")
        for path in "new/deep/a", "new/b", "cache/entry", "train.log", "logs/a.log", os.devnull:
            with open(path, "a") as file:
                file.write("x")
        open("data/parts/tokens", "wb").write(b"\\0\\1")
        with tempfile.TemporaryDirectory(), tempfile.TemporaryFile(), open("/dev/stdout", "w"):
            database = sqlite3.connect("study.db", isolation_level=None)
            database.executescript("pragma journal_mode=wal; create table t as select 7")
            os._exit(0)
        """
    options = [f"--allow-writes={p}" for p in ("train.log", "logs/", "new/b", "data", "study.db")]
    result = plan(folder, source, *options, env={"TORCH_HOME": str(folder / "cache")})
    assert_ran_to_its_end(result)
    assert sqlite3.connect(folder / "study.db").execute("select * from t").fetchall() == [(7,)]
    assert {n: data for n, data in contents(folder).items() if data and "study" not in n} == {
        "cache/entry": b"stale",
        "data/parts/tokens": b"\0\1",
        "link": b"precious",
        "logs/a.log": b"x",
        "logs/a.log.1": b"logs/a.log\n",
        "logs/a.log.2": b"logs/a.log.1\n",
        "new/b": b"x",
        "old/file": b"precious",
        "train.log": b"train.log\nx",
    }
    assert "stayed: data, logs/a.log, logs/a.log.1, logs/a.log.2, logs/stale.log," in result.text
    assert result.json["removed"] == [str(folder / "new/deep")]
    assert result.json["unchanged"] == [str(folder / "cache/entry")]


def test_an_interrupted_plan_keeps_a_log_and_no_half_of_a_data_set(folder):
    source = """
        import os, signal, time
        os.makedirs("out/images")
        open("out/images/1", "wb").write(b"\\0"), open("out/log", "a").write("begun")
        os.kill(os.getppid(), signal.SIGTERM), time.sleep(100)
        """
    result = plan(folder, source, "--allow-writes=out")
    assert contents(folder / "out") == {"log": b"begun"}
    assert "Of out, nothing but logs could stay, because it may be unfinished" in result.text


def test_the_bytecode_of_libraries_is_kept_in_our_cache(folder):
    (library := folder / "site-packages").mkdir()
    (library / "slow.py").write_text("print('first')")
    (cache := folder.with_name(f"{folder.name}-cache")).mkdir()
    for bridge in cache_folder().glob("bridge-*.so"):
        (cache / bridge.name).symlink_to(bridge)
    settings = {"PYTHONPATH": library, "TORCHKEEL_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""}
    settings = {name: str(value) for name, value in settings.items()}
    plan(folder, "import slow", env=settings)
    status = (library / "slow.py").stat()  # by which Python tells that its bytecode is current
    (library / "slow.py").write_text("print('other')")
    os.utime(library / "slow.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert plan(folder, "import slow", env=settings).stdout == "first\n"
    assert os.listdir(library) == ["slow.py"]


def test_sigkill_of_everything_leaves_the_files_as_they_were(folder):
    source = """
        import os, shutil, socket, tempfile, time
        open("link", "w").write("changed")
        shutil.rmtree("old")
        os.makedirs("deep/cache"), os.chdir("deep"), os.mkfifo("pipe"), tempfile.mkdtemp()
        socket.socket(socket.AF_UNIX).bind("socket")
        for path in "cache/entry", "cache/entry.lock", f"/dev/shm/test-{os.getpid()}":
            open(path, "w").write("new")
        print(path, flush=True)
        time.sleep(100)
        """
    before = contents(folder)
    command = [TORCHKEEL, "plan", "--device", "t4", "--allow-writes", ".", "--", sys.executable]
    with tempfile.TemporaryDirectory() as temporary:
        settings = {"TORCH_HOME": str(folder / "deep/cache"), "TMPDIR": temporary}
        with subprocess.Popen(
            [*command, "-c", textwrap.dedent(source)],
            cwd=folder,
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as group:
            shared_memory = group.stdout.readline().strip()
            os.killpg(group.pid, signal.SIGKILL)
            group.stdout.read()
        assert shared_memory.startswith("/dev/shm/")
        assert (contents(folder), os.path.exists(shared_memory)) == (before, False)
        assert len(os.listdir(temporary)) <= 1  # the private folder, unless this is in RAM
        plan(folder, "", env=settings)
        assert not os.listdir(temporary)


def test_it_needs_no_privilege_and_grants_none(folder):
    (folder / "old/file").chmod(0o444)
    (folder / "log").write_text("old")
    (folder / "old").chmod(0o555)
    source = """
        import os
        print(open("/proc/self/status").read().split("CapEff:")[1].split()[0])
        for act in 'open("link", "w")', 'os.remove("old/file")', 'os.mkdir("old/a")':
            try:
                eval(act)
            except PermissionError:
                print("denied")
        open("log", "a").write(" new")
        print(open("log").read())
        os.makedirs("locked/inner"), os.chmod("locked", 0o500)
        """
    prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("needs setpriv to drop root's capabilities")
    before = contents(folder)
    result = plan(folder, source, prefix=prefix)
    (folder / "old").chmod(0o755)
    assert_ran_to_its_end(result)
    assert result.stdout.split() == ["0" * 16, "denied", "denied", "denied", "old", "new"]
    assert (result.json["guard"], contents(folder)) == ("kernel", before)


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
            open("old/file", "w").close()
            os.chmod("old/file", 0o755)
            os.execv("old/file", ["file"])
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
