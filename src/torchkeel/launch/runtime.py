"""What each Python process of a job does under any command: it reports once, however it ends."""

import _thread
import atexit
import os

from torchkeel.launch.job import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchkeel.launch.exits import Termination


class Runtime:
    """`run` and `plan` each say what a report is, which goes to the job's spool."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.has_reported = False
        self._reporting = _thread.RLock()
        self._termination: Termination | None = None
        os.register_at_fork(after_in_child=self._note_fork)
        atexit.register(self._finish)

    def hand_over(self, *, failed: bool) -> None:
        raise NotImplementedError

    def after_fork(self) -> None:
        """Runs in the child."""

    def report(self, *, failed: bool = False) -> None:
        with self._reporting:
            if not self.has_reported:
                try:
                    self.hand_over(failed=failed)
                finally:
                    self.has_reported = True

    def watch_exits(self, *, only_of_forks: bool = False) -> None:
        """Also report at `os._exit`, and at a SIGTERM that the process sends itself."""
        from torchkeel.launch.exits import Termination, before_os_exit

        def report(status: int) -> None:
            if self.job.is_forked or not only_of_forks:
                self.report(failed=status != 0)

        self._termination = Termination(self.report)
        before_os_exit(report)

    def postpone_termination(self) -> None:
        """Also report at another process's SIGTERM. A forked child has to ask again."""
        if self._termination:
            self._termination.postpone()

    def _note_fork(self) -> None:
        self._reporting = _thread.RLock()
        self.job.note_fork()
        self.after_fork()

    def _finish(self) -> None:
        try:
            self.report()
        finally:
            if self._termination:
                self._termination.resume()
