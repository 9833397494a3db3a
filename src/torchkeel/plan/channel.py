"""Typed messages between the supervisor and the program's processes, over the job's spool.

Only this user's processes can open the spool, so pickles are safe here.
"""

import errno
import os
import pickle
import threading
from collections.abc import Iterator
from typing import Any

from torchkeel.launch.spool import close_spool, create_spool, open_spool

POLL_SECONDS = 0.05


class Closed(Exception):
    """The supervisor has gone."""


class Channel:
    def __init__(self, address: list[Any]) -> None:
        self.address = address
        self._lock = threading.RLock()  # the spool's own lock is for a whole process
        os.register_at_fork(after_in_child=self._forget_lock)

    @classmethod
    def create(cls) -> "Channel":
        if (address := create_spool(inheritable=False)) is None:
            raise OSError(errno.ENOENT, "no folder is usable")
        return cls(address)

    def post(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._lock, open_spool(self.address) as spool:
            if spool is None:
                raise Closed
            spool.append({"kind": type(message).__name__}, message=data)

    def follow(self, *kinds: type) -> Iterator[list[Any]]:
        """Each turn yields the new messages of these kinds, or of all. It never waits for one."""
        names, position = {kind.__name__ for kind in kinds}, 0
        while True:
            with self._lock, open_spool(self.address) as spool:
                if spool is None:
                    raise Closed
                records, position = spool.records(position), spool.length()
                data = [each["message"]() for each in records if not names or each["kind"] in names]
            yield list(map(pickle.loads, data))

    def close(self) -> None:
        """For the process that created it."""
        close_spool(self.address)

    def _forget_lock(self) -> None:
        self._lock = threading.RLock()
