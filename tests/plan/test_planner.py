"""A plan is a value: making one leaves nothing behind in the process that asked for it."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from torchkeel import TorchkeelError, find_profile
from torchkeel.plan.answer import answer as make_plan
from torchkeel.plan.request import Request


def request(source, **options):
    return Request([sys.executable, "-c", source], find_profile("t4"), **options)


def state_of_this_process():
    process = psutil.Process()
    children = {child.pid for child in process.children()}
    return process.num_fds(), children, signal.getsignal(signal.SIGTERM), dict(os.environ)


def test_plans_side_by_side_keep_to_their_own_processes():
    requests = [request(f"import sys, time; time.sleep(0.2); sys.exit({n})") for n in range(1, 5)]
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as running,
        subprocess.Popen(["sh", "-c", "exit 7"]) as ended,
    ):
        make_plan(requests[0])
        before = state_of_this_process()
        with ThreadPoolExecutor(4) as pool:
            plans = list(pool.map(make_plan, requests))
        assert state_of_this_process() == before
        assert (running.poll(), ended.wait()) == (None, 7)
    assert [plan.exit_status for plan in plans] == [1, 2, 3, 4]


def test_an_interrupted_plan_still_has_a_result():
    reader, writer = os.pipe()
    interrupt = threading.Event()
    threading.Thread(target=lambda: os.read(reader, 1) and interrupt.set()).start()
    source = "import time; print(flush=True); time.sleep(200)"
    plan = make_plan(request(source, stdout=writer), interrupt)
    assert (plan.stop.reason, plan.exit_status, plan.fits) == ("signal", None, False)


def test_a_killed_supervisor_is_an_error_and_no_verdict():
    with pytest.raises(TorchkeelError, match="killed by signal 9"):
        make_plan(request("import os; os.kill(os.getppid(), 9)"))


def test_a_process_that_becomes_another_program_is_not_waited_for():
    source = """if True:
        import os, subprocess, sys
        child = "import os; os.execvp('sh', ['sh', '-c', 'echo; exec sleep 500'])"
        subprocess.Popen([sys.executable, "-c", child], stdout=-1).stdout.readline()
    """
    assert make_plan(request(source)).exit_status == 0
