"""Streams and events.

`device` defaults to the current accelerator if there is one, else the CPU.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from torchkeel.base.errors import UsageError
from torchkeel.cpu._torch import never_compiled
from torchkeel.device_api.accelerator import started
from torchkeel.device_api.resolution import Device, resolve

if TYPE_CHECKING:
    import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Interface(metaclass=abc.ABCMeta):  # noqa: B024 (it serves `isinstance`)
    """Creating one gives an object of the device's own class, which PyTorch accepts as it is."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__:
            name = cls.__mro__[1].__name__
            raise TypeError(f"torchkeel.{name} can't be subclassed; subclass torch.cpu.{name}")


class Stream(_Interface):
    """An ordered queue of work on one device.

    On the CPU it has a worker thread, whose operators use `threads` threads and may be pinned to
    `cores`; either one implies the CPU. `priority` is a GPU's, and has no effect there.
    `threads` defaults to the number of `cores`, or else to PyTorch's. Neither affects other threads
    or a `with stream(s):` block. The worker starts at the first launch, and ends when the stream
    has been dropped and its queue is empty. A launch can be cancelled until it starts.

    Making the current stream wait blocks the caller, whose next line is that stream's later work.
    A wait that could never end raises a RuntimeError, unless it goes through
    `concurrent.futures.wait` or the program's own locks. Each `synchronize` raises one exception
    that nobody has seen, the oldest, and later launches still run.

    On cuda and xpu it is a subclass of PyTorch's. `launch` waits for the current stream, calls the
    function on the calling thread and keeps its inputs alive. Its future can't be cancelled, and a
    changed input isn't noticed. A wait between a CPU's stream and a GPU's blocks the caller. That
    is tested on the virtual GPU and on mocks, not on a real card.

    After `install()`, `torch.cpu.Stream(priority=0, *, threads=None, cores=None)` is such a stream
    too. Its `record_event` returns an event, except to FSDP, which takes one as proof of a GPU. A
    copy or a pickle of it is a new, idle stream. `torch.compile` breaks its graph at these calls.
    """

    device: torch.device
    priority: int
    stream_id: int

    @never_compiled
    def __new__(
        cls,
        device: Device = None,
        priority: int = 0,
        *,
        threads: int | None = None,
        cores: Iterable[int] | None = None,
    ) -> Stream:
        from torchkeel.cpu.streams import handles
        from torchkeel.device_api import gpu_streams

        is_placed = threads is not None or cores is not None
        resolved = resolve("cpu" if device is None and is_placed else device)
        made: Any
        if resolved.type == "cpu":
            made = handles.CpuStream(priority, threads=threads, cores=cores)
        elif is_placed:
            raise UsageError(f"threads and cores are for a CPU stream, not for {resolved}")
        else:
            made = gpu_streams.new_stream(started(resolved), priority)
        return made  # type: ignore[no-any-return]

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        import torch

        from torchkeel.device_api.gpu_streams import GpuStream

        return other is cls or issubclass(other, torch.cpu.Stream | GpuStream)

    def launch(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """Run `fn(*args, **kwargs)` after this stream's earlier work, without waiting for it."""
        raise NotImplementedError

    def query(self) -> bool:
        """Whether all work given to this stream is done."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for this stream's work. Raises a launch's exception that nobody has seen yet."""
        raise NotImplementedError

    def wait_stream(self, stream: Stream) -> None:
        """Make this stream's later work wait for all that `stream` has been given so far."""
        raise NotImplementedError

    def wait_event(self, event: Event) -> None:
        """Make this stream's later work wait for `event`."""
        raise NotImplementedError

    def record_event(self, event: Event | None = None) -> Event:
        """Record `event`, or a new one, on this stream, and return it."""
        raise NotImplementedError


class Event(_Interface):
    """A point in a stream's order. `blocking` and `interprocess` are CUDA's."""

    @never_compiled
    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        *,
        device: Device = None,
    ) -> Event:
        import torch

        from torchkeel.cpu.streams import handles

        resolved = resolve(device)
        made: Any
        if resolved.type == "cpu":
            made = handles.CpuEvent(enable_timing, blocking, interprocess)
        elif started(resolved).type == "cuda":
            made = torch.cuda.Event(enable_timing, blocking, interprocess)
        elif interprocess:
            raise UsageError("an xpu event can't be shared between processes")
        else:
            made = torch.xpu.Event(enable_timing)
        return made  # type: ignore[no-any-return]

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        import torch

        return other is cls or issubclass(
            other, torch.cpu.Event | torch.cuda.Event | torch.xpu.Event
        )

    def record(self, stream: Stream | None = None) -> None:
        """Mark the work that `stream`, or else the current stream, has been given so far."""
        raise NotImplementedError

    def query(self) -> bool:
        """Whether the marked work is done."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for the marked work."""
        raise NotImplementedError

    def wait(self, stream: Stream | None = None) -> None:
        """Make the later work of `stream`, or else of the current stream, wait for this event."""
        raise NotImplementedError

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`. Both need `enable_timing`."""
        raise NotImplementedError


class StreamContext:
    """Makes a stream the current one of this thread. None does nothing.

    On the CPU it first waits for the stream's work, and the block then runs eagerly.
    """

    @never_compiled
    def __init__(self, stream: Stream | None) -> None:
        import torch

        from torchkeel.cpu.streams import handles

        self.stream = stream
        self._context: contextlib.AbstractContextManager[object]
        if stream is None or isinstance(stream, torch.cpu.Stream):
            self._context = handles.CpuStreamContext(stream)  # type: ignore[no-untyped-call]
        elif isinstance(stream, torch.Stream):
            self._context = torch.get_device_module(stream.device.type).stream(stream)
        else:
            raise TypeError(f"expected a stream or None, not {type(stream).__name__}")

    @never_compiled
    def __enter__(self) -> None:
        self._context.__enter__()

    @never_compiled
    def __exit__(self, type: Any, value: Any, traceback: Any) -> None:
        self._context.__exit__(type, value, traceback)


@never_compiled
def stream(stream: Stream | None) -> StreamContext:
    """`with stream(s):` makes `s` the current stream of this thread. See `StreamContext`."""
    return StreamContext(stream)


@never_compiled
def current_stream(device: Device = None) -> Stream:
    """This thread's current stream. Inside a launch, that is the launch's."""
    from torchkeel.cpu.streams import handles
    from torchkeel.device_api import gpu_streams

    resolved = resolve(device)
    if resolved.type == "cpu":
        return handles.current_stream()  # type: ignore[no-any-return]
    return gpu_streams.current_stream(started(resolved))  # type: ignore[no-any-return]


@never_compiled
def synchronize(device: Device = None) -> None:
    """Wait for all streams of the device. Raises a launch's exception that nobody has seen yet."""
    from torchkeel.cpu.streams import lanes
    from torchkeel.device_api import gpu_streams

    resolved = resolve(device)
    if resolved.type == "cpu":
        lanes.synchronize_all("cpu")
    else:
        gpu_streams.synchronize(started(resolved))
