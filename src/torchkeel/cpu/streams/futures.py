"""The future of a launch, and the exceptions that nobody has looked at yet."""

from __future__ import annotations

import _thread
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from torchkeel.base.text import tell
from torchkeel.cpu.streams.order import Ticket, Waiting, here, lock

Result = TypeVar("Result")

# Each holds its traceback, and so its tensors. Older ones are printed instead of kept.
MAX_UNSEEN = 64

_NOT_DONE = ("PENDING", "RUNNING")

_unseen: dict[Ticket, BaseException] = {}  # oldest first


class _Latch(_thread.RLock):  # type: ignore[misc]
    """What a Future needs of a Condition, which it notifies once. It saves a fifth of a launch."""

    __slots__ = ("gate",)
    gate: threading.Lock

    def notify_all(self) -> None:
        self.gate.release()

    def wait(self, timeout: float | None = None) -> None:
        """`pass_gate` has done the waiting, outside the lock, where Ctrl-C can do no harm."""

    def pass_gate(self, timeout: float | None) -> None:
        if timeout is None:
            with self.gate:
                pass
        elif self.gate.acquire(timeout=max(timeout, 0)):
            self.gate.release()


class LaunchFuture(Future[Result]):
    # With `_reset`, all that `Future.__init__` sets.
    _state = "PENDING"
    _result = _exception = None
    _condition: _Latch  # type: ignore[assignment]

    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        self._reset()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state in _NOT_DONE:
            if here.lane is None or (timeout is not None and timeout <= 0):  # these can't deadlock
                self._condition.pass_gate(timeout)
            else:
                with Waiting(self._ticket, lambda _: self.done()):
                    self._condition.pass_gate(timeout)
        error = Future.exception(self)
        if error is not None:
            with lock:
                _unseen.pop(self._ticket, None)
        return error

    def result(self, timeout: float | None = None) -> Result:
        if self.exception(timeout) is None:
            return self._result  # type: ignore[return-value]
        try:
            return super().result()
        finally:
            del self  # or the traceback and the future would keep each other alive

    def fail(self, error: BaseException) -> None:
        keep_unseen(self._ticket, error)
        self.set_exception(error)

    def orphan(self, error: BaseException) -> None:
        """In a forked child, where the lock's holder, the waiters and the worker are all gone."""
        self._reset()
        if not self.done():
            self.set_exception(error)

    def _reset(self) -> None:
        latch = _Latch()
        latch.gate = threading.Lock()
        latch.gate.acquire()
        self._condition = latch
        self._waiters = []
        self._done_callbacks: list[object] = []


def keep_unseen(ticket: Ticket, error: BaseException) -> None:
    with lock:
        _unseen.setdefault(ticket, error)
    if len(_unseen) > MAX_UNSEEN:
        _print(*_take(lambda _: True))


def raise_unseen(is_wanted: Callable[[Ticket], bool]) -> None:
    """Raises the oldest. Any others stay for the next call."""
    if _unseen:
        found = [error for _, error in _take(is_wanted)]
        if found:
            raise found.pop()  # leaves no reference in this frame, which the traceback holds


def print_unseen() -> None:
    while _unseen:
        _print(*_take(lambda _: True))


def forget_unseen() -> None:
    _unseen.clear()


def _take(is_wanted: Callable[[Ticket], bool]) -> list[tuple[Ticket, BaseException]]:
    with lock:
        ticket = next(filter(is_wanted, list(_unseen)), None)
        return [] if ticket is None else [(ticket, _unseen.pop(ticket))]


def _print(*failures: tuple[Ticket, BaseException]) -> None:
    for ticket, error in failures:
        heading = f"a launch on {ticket.lane.name} failed, and its result was never asked for:"
        tell(heading, *"".join(traceback.format_exception(error)).splitlines())
