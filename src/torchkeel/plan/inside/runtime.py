"""Gives a Python process its virtual GPU, and hands its evidence over however it ends.

A plan stops a program by never returning to it: the thread waits until the supervisor kills the
process. No exception is raised, so no handler can run.
"""

import _thread
import contextlib
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from torchkeel import adapters, virtual_gpu
from torchkeel.adapters import remedies
from torchkeel.adapters.remedies import edits
from torchkeel.adapters.remedies.changes import Change
from torchkeel.adapters.servers import meeting
from torchkeel.base.errors import TorchkeelError
from torchkeel.base.import_hook import when_imported
from torchkeel.base.text import tell
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.launch.job import Job
from torchkeel.launch.runtime import Runtime
from torchkeel.plan.channel import POLL_SECONDS, Channel, Closed
from torchkeel.plan.evidence import End, Halted, Started, Stop, StopReason
from torchkeel.plan.inside import guarded, launchers, template, tracebacks
from torchkeel.plan.inside.checkpoints import Checkpoints, watch_exports
from torchkeel.plan.inside.collector import Collector
from torchkeel.plan.ranks import planned_rank
from torchkeel.serving.workload import Workload
from torchkeel.virtual_gpu.state.stacks import current_lines, line_of_thread

if TYPE_CHECKING:
    from torchkeel.plan.inside.look_ahead.course import Course

# A search that takes a tenth off the batch each time gets from a million to one in fewer.
MAX_OVERFLOWS_IN_A_ROW = 200
# For a program that has just recovered from running out of memory, to show that it stays so.
MAX_EXTRA_STEPS = 20

_exit_at_once = os._exit


def start() -> None:
    job = Job()
    options, rank = job.options, planned_rank()
    try:
        gpu = virtual_gpu.activate(
            DeviceProfile(**options["profile"]),
            compute_values=False,
            device_count=rank.per_node if rank else options["cards"],
            conf=options["conf"],
            context_bytes=options["context_bytes"],
            keep_going=options["keep_going"],
            record=True,
        )
    except TorchkeelError as error:
        tell(str(error))
        _exit_at_once(1)
    guarded.install(options["scratch"])
    if options["keeps_files"]:
        watch_exports(gpu)
    if not options["verbose"]:
        tracebacks.install()
    adapters.install(gpu)
    launchers.install(options["rank"], options["world_size"])
    _Plan(job, gpu).start()


class _Plan(Runtime):
    def __init__(self, job: Job, gpu: virtual_gpu.VirtualGpu) -> None:
        self._gpu, self._channel = gpu, Channel(job.options["spool"])
        super().__init__(job)  # second, so that a fork renews the channel's lock before we post
        self._steps, self._look_ahead_seconds = job.options["steps"], job.options["look_ahead"]
        self._template: template.Template | None = None
        self._course: Course | None = None
        self._collector = Collector(gpu, self._after_step)
        self._offers: Callable[[], list[Change]] = list

    def start(self) -> None:
        gpu, collector = self._gpu, self._collector
        Checkpoints(gpu, self._after_save, lambda: self._stop("checkpoint")).install()
        when_imported("torch", lambda: collector.install(lambda: self._post(collector.figures())))
        when_imported("torch", self._simulate_other_ranks)
        when_imported("torch", self._look_ahead)
        gpu.on_overflow(self._after_overflow)
        self._prepare_remedies(self.job.options)
        meeting.workload = lambda: next(iter(next(self._channel.follow(Workload))), None)
        meeting.end_plan = lambda: self._stop("served")
        self.watch_exits()
        self._listen()
        self._template = template.offer(gpu, self.job, self._begin_again)

    def _begin_again(self, options: dict[str, Any]) -> None:
        """This process was forked for another plan, and has not used the GPU."""
        self._gpu.reconfigure(
            DeviceProfile(**options["profile"]),
            conf=options["conf"],
            context_bytes=options["context_bytes"],
            keep_going=options["keep_going"],
        )
        self._channel.address = options["spool"]
        self._prepare_remedies(options)
        if self._course:
            self._course.pid = os.getpid()  # unlike a worker, this fork has the program's future
        self._listen()

    def _prepare_remedies(self, options: dict[str, Any]) -> None:
        if options["watches"]:
            self._offers = remedies.watch(self._gpu)
        edits.apply(pickle.loads(bytes.fromhex(options["edits"])))

    def _listen(self) -> None:
        self.postpone_termination()  # a pool ends its workers by SIGTERM
        thread: queue.SimpleQueue[int] = queue.SimpleQueue()
        _thread.start_new_thread(self._wait_for_the_end, (thread,))
        self._post(Started(os.getpid(), thread.get()))

    def _simulate_other_ranks(self) -> None:
        from torchkeel.virtual_gpu import distributed

        self._collector.groups = distributed.install(
            self._gpu, lambda: self._stop("checkpoint"), every_backend=planned_rank() is not None
        )

    def _look_ahead(self) -> None:
        from torchkeel.plan.inside.look_ahead.course import Course

        if self._steps and self._look_ahead_seconds:
            steps, seconds = self._collector.steps, self._look_ahead_seconds
            self._course = Course(self._gpu, steps, self._steps, seconds, self._stop)
            self._course.install()
            meeting.unobserved = self._course.paused

    def _after_save(self) -> None:
        if self._course:
            self._course.note_checkpoint()

    def after_fork(self) -> None:
        if self._template and self._template.is_forking:
            return
        if self._collector.has_used_the_gpu:
            self.has_reported = True  # all that it could tell is its parent's
        else:
            self._listen()

    def _after_step(self, count: int) -> None:
        if self._course:
            self._course.note_step()
        if self._course or self._steps is None or count < self._steps:
            return
        # The first step after a restart has no optimizer state yet beside its activations.
        has_restarted = self._collector.has_caught_an_overflow and self._steps > 1
        is_unproven = has_restarted and self._collector.steps_since_overflow < 2
        if not is_unproven or count >= self._steps + MAX_EXTRA_STEPS:
            self._stop("steps")

    def _after_overflow(self, _: virtual_gpu.Overflow) -> None:
        if self._collector.overflows_in_a_row >= MAX_OVERFLOWS_IN_A_ROW:
            self._stop("out_of_memory")

    def _stop(self, reason: StopReason) -> NoReturn:
        self._post(Stop(reason, current_lines()[0]))
        while True:
            with contextlib.suppress(BaseException):  # which the program's signal handlers raise
                threading.Event().wait()

    def _post(self, message: object) -> None:
        try:
            self._channel.post(message)
        except Closed:
            _exit_at_once(1)

    def _wait_for_the_end(self, thread: queue.SimpleQueue[int]) -> None:
        thread.put(threading.get_native_id())
        told = None
        try:
            for ends in self._channel.follow(End):
                if ends:
                    self._post(Halted(os.getpid(), line_of_thread(ends[0].thread)))
                    self.report()
                elif (figures := self._collector.figures()) != told:
                    self._post(told := figures)
                if self._course and self._course.is_overdue():
                    self._post(Stop("time", line_of_thread(0)))
                self._collector.poll()
                time.sleep(POLL_SECONDS)
        except Closed:
            _exit_at_once(1)  # without its supervisor, nothing would stop the program

    def hand_over(self, *, failed: bool) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        evidence = self._collector.everything(failed=failed)
        if self._course:
            evidence.coverage = self._course.result()
        evidence.offers = self._offers() or list(meeting.offers)
        self._post(evidence)
