"""Makes plans. It changes nothing in the calling process, so any number can be made at once."""

import contextlib
import os
import subprocess
import sys
import threading

from torchkeel import virtual_gpu
from torchkeel.base.errors import TorchkeelError
from torchkeel.plan import handover
from torchkeel.plan.channel import POLL_SECONDS
from torchkeel.plan.evidence import Outcome
from torchkeel.plan.guard.store import remove_abandoned
from torchkeel.plan.request import Request
from torchkeel.plan.result import Plan
from torchkeel.plan.verdict import judge

# Without the working folder on its path, where a file of the user's could shadow a module.
_SUPERVISOR = (
    "import sys; sys.path = [entry for entry in sys.path if entry];"
    "from torchkeel.plan.supervisor import main; main(*map(int, sys.argv[1:]))"
)


class Planner:
    """Makes plans, from any number of threads, in the folder and environment of its creation.

    Plans of one program are forked from a copy that the first one leaves after its imports. They
    may differ in their arguments, card, `conf`, `keep_going` and `edits`. For any other difference
    there is another copy, and where a fork isn't safe, a fresh process.
    """

    def __init__(self, *, forks: bool = True) -> None:
        self.most_memory = 0  # the RAM that the largest plan so far took, in all its processes
        self._socket, theirs = handover.pair()
        with theirs:
            command = [sys.executable, "-c", _SUPERVISOR, str(theirs.fileno()), str(int(forks))]
            self._supervisor = subprocess.Popen(command, pass_fds=[theirs.fileno(), *_inherited()])

    def plan(self, request: Request, interrupt: threading.Event | None = None) -> Plan:
        """Setting `interrupt` ends the plan early, with its verdict so far."""
        virtual_gpu.prepare(request.conf)
        try:
            outcome = self._outcome_of(request, interrupt or threading.Event())
        except (EOFError, ConnectionError):
            raise self._lost_supervisor() from None
        if isinstance(outcome, TorchkeelError):
            raise outcome
        return judge(outcome, request.profile, request.price_per_hour, request.total_steps)

    def close(self) -> None:
        self._socket.close()
        if self._supervisor.wait():
            remove_abandoned()

    def _outcome_of(self, request: Request, interrupt: threading.Event) -> Outcome | TorchkeelError:
        given = enumerate((request.stdin, request.stdout, request.stderr))
        streams = {number: descriptor for number, descriptor in given if descriptor is not None}
        with handover.send(self._socket, streams) as connection:
            connection.send(request)
            while not connection.poll(POLL_SECONDS):
                if interrupt.is_set():
                    with contextlib.suppress(ConnectionError):  # the plan has just ended
                        connection.send("interrupt")
                    break
            reply: tuple[Outcome | TorchkeelError, int] = connection.recv()
        self.most_memory = max(self.most_memory, reply[1])
        return reply[0]

    def _lost_supervisor(self) -> TorchkeelError:
        self._socket.close()
        status = self._supervisor.wait()
        how = f"was killed by signal {-status}" if status < 0 else "failed"
        return TorchkeelError(f"there is no verdict, because the plan's supervisor process {how}")


def _inherited() -> list[int]:
    """The descriptors that a program would get from its shell, as for `<(command)`."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found += [descriptor] * (descriptor > 2 and os.get_inheritable(descriptor))
    return found
