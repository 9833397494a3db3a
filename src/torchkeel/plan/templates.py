"""The supervisor's side of `inside.template`: which plans are forked from which copy."""

import contextlib
import dataclasses
import fcntl
import os
import re
import threading
from collections.abc import Hashable, Sequence

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.launch.spool import FIRST_DESCRIPTOR
from torchkeel.plan import handover
from torchkeel.plan.channel import POLL_SECONDS
from torchkeel.plan.guard.guard import Guard
from torchkeel.plan.request import Request

_MAX_TEMPLATES = 6  # each idle one holds the RAM of its imports
_OPTIONS_WITH_A_VALUE = ("-W", "-X")  # of Python
_FREE_TO_DIFFER = (
    *("profile", "conf", "keep_going", "price_per_hour", "total_steps"),
    *("allow_writes", "remedies", "watches", "edits", "stdin", "stdout", "stderr"),
)


class Template:
    """It is awaited from the start of the plan that may leave it, until that has or has not."""

    def __init__(self, request: Request) -> None:
        self.guard: Guard | None = None
        self.is_awaited = True
        self._socket, self.program_end = handover.pair()
        self.card: DeviceProfile | None = request.profile  # None if it suits any
        self._forking = threading.Lock()

    def invite(self, command: Sequence[str]) -> str:
        """Call this in the process that is about to become the first program."""
        descriptor = fcntl.fcntl(self.program_end, fcntl.F_DUPFD, FIRST_DESCRIPTOR)
        return f"{descriptor} {len(split_command(command)[1])} {os.path.basename(command[0])}"

    def suits(self, request: Request) -> bool:
        return self.card in (None, request.profile)

    def fork(self, guard: Guard, order: object, streams: handover.Streams) -> int:
        """Returns the id of the new process, or 0 if the copy has died."""
        assert self.guard
        ours = {number: number for number in range(3) if os.path.exists(f"/proc/self/fd/{number}")}
        with self._forking, contextlib.suppress(ConnectionError):
            self.guard.heir = guard
            with handover.send(self._socket, {**ours, **streams}) as connection:
                connection.send(order)
            while self.guard.is_running and not guard.has_started.wait(POLL_SECONDS):
                continue
        return guard.program

    def close(self) -> None:
        self._socket.close()
        self.program_end.close()
        if self.guard:
            self.guard.close()


class Templates:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[Template]] = {}
        self._changed = threading.Condition()

    def find(self, request: Request) -> Template | None:
        """One to fork from; or an awaited one, which the caller's plan must `settle`; or none."""
        if request.allow_writes:  # what stays is judged from the program's start
            return None
        with self._changed:
            known = self._by_key.setdefault(template_key(request), [])
            self._changed.wait_for(lambda: not any(each.is_awaited for each in known))
            if suitable := next((each for each in known if each.suits(request)), None):
                return suitable if suitable.guard else None
            alive = [t for each in self._by_key.values() for t in each if t.guard or t.is_awaited]
            is_altered = request.watches or request.edits  # and so would its forks be
            if is_altered or len(alive) >= _MAX_TEMPLATES:
                return None
            known.append(template := Template(request))
            return template

    def settle(self, template: Template, guard: Guard | None, knows_its_card: bool) -> None:
        """`guard` is that of the copy, if the program has left one. Only the first call counts."""
        with self._changed:
            if template.is_awaited:
                template.guard, template.is_awaited = guard, False
                template.card = template.card if knows_its_card else None
                self._changed.notify_all()

    def close(self) -> None:
        for templates in self._by_key.values():
            for template in templates:
                template.close()


def split_command(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words that name the program, and its arguments."""
    end = 1
    if os.path.basename(command[0]).startswith("python"):
        while end < len(command) and re.match(r"-[^mc]", command[end]):
            end += 2 if command[end] in _OPTIONS_WITH_A_VALUE else 1
        end += 2 if list(command[end : end + 1]) in (["-m"], ["-c"]) else 1
    return list(command[:end]), list(command[end:])


def template_key(request: Request) -> Hashable:
    """All that a fork can't change. An option that isn't named here counts as such."""
    fixed = {field.name: getattr(request, field.name) for field in dataclasses.fields(request)}
    for name in _FREE_TO_DIFFER:
        del fixed[name]
    command, _ = split_command(request.command)
    return repr(fixed | {"command": command, "platform": request.profile.backend})
