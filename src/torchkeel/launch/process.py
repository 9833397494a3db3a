"""The runtime of `run` in each Python process: it waits for torch, and reports at the end."""

import atexit
import sys

from torchkeel.base.errors import TorchkeelError
from torchkeel.base.import_hook import when_imported
from torchkeel.base.text import tell
from torchkeel.launch.job import Job
from torchkeel.launch.runtime import Runtime


def start() -> None:
    job = Job()
    if job.virtual_gpu:
        from torchkeel import adapters, virtual_gpu

        gpu = virtual_gpu.activate(
            job.virtual_gpu, compute_values=True, record=job.records, max_entries=_max_entries(job)
        )
        adapters.install(gpu)
    # The first to be registered are the last to run.
    atexit.register(_remember_interrupt)
    atexit.register(_wait_for_gloo)
    when_imported("torch", _Run(job).install)


def _max_entries(job: Job) -> int:
    from torchkeel.cpu.recording import DEFAULT_MAX_ENTRIES

    return job.options.get("max_entries") or DEFAULT_MAX_ENTRIES


def _remember_interrupt() -> None:
    """Python ends by SIGINT if the last source text that it ran raised KeyboardInterrupt.

    Our imports at exit run such text (each namedtuple does), which would turn that into status 1.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        try:
            exec("raise KeyboardInterrupt")
        except KeyboardInterrupt:
            return


def _wait_for_gloo() -> None:
    """Stock PyTorch may abort if a collective was the last thing that the program did."""
    if "torch" in sys.modules:
        from torchkeel.base.shutdown import wait_for_idle_threads

        wait_for_idle_threads("pt_gloo_runloop")


class _Run(Runtime):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._scope: int | None = None  # holds the peaks, which the program can't reset

    def install(self) -> None:
        from torchkeel.cpu import recording, settings
        from torchkeel.cpu.native import native
        from torchkeel.device_api.installation import install
        from torchkeel.fast import mode

        try:
            install()
        except TorchkeelError as error:
            if not settings.is_demanding():
                tell(f"{error}. The program continues on PyTorch's own allocator.")
                return
            tell(str(error))
            self.has_reported = True
            raise SystemExit(1) from None
        options = self.job.options
        if options.get("divide_among_ranks"):
            from torchkeel.launch.budget import take_share

            self.job.has_share = take_share()
        if not (options.get("quiet") or self.job.virtual_gpu):
            mode.watch()
        self._scope = native.open_scope()
        if self.job.records:
            recording.start(_max_entries(self.job))
        if self.job.is_rank:
            from torchkeel.launch.results import announce_rank

            self.job.take_rank()
            announce_rank(self.job)
        has_files = self.job.records or options.get("json")
        if has_files or not options.get("quiet"):
            # When one rank fails, torchrun terminates the others, which belong in the summary too.
            self.watch_exits(only_of_forks=True)
            if has_files or self.job.is_rank:
                self.postpone_termination()

    def after_fork(self) -> None:
        if self._scope is not None:
            from torchkeel.cpu.native import native

            self._scope = native.open_scope()  # the parent's earlier peaks aren't this process's
            self.job.inherited_bytes = native.scope_peaks(self._scope)[0]

    def hand_over(self, *, failed: bool) -> None:
        if self.job.is_leader or self._has_news():
            from torchkeel.launch.results import report

            report(self.job, self._scope)

    def _has_news(self) -> bool:
        """A worker that was forked with the parent's tensors counts only if it made its own."""
        if self._scope is None or self.job.inherited_bytes is None:
            return self._scope is not None
        from torchkeel.cpu.native import native

        is_loader = sys.modules["torch"].utils.data.get_worker_info() is not None
        return not is_loader and native.scope_peaks(self._scope)[0] > self.job.inherited_bytes
