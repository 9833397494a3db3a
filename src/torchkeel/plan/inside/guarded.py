"""What a Python process does so that the plan's guard can do its work."""

import contextlib
import ctypes
import os
import threading
from typing import Any

from torchkeel.base import guard, patching
from torchkeel.plan.guard.requests import HEAD_BYTES


def install(scratch: str) -> None:
    ctypes.CDLL(None).signal(guard.PARK_SIGNAL, _park)
    guard.tell("runtime")
    os.register_at_fork(after_in_child=lambda: guard.tell("runtime"))
    _show_plaintext()
    # Its sockets need a folder that the kernel knows where another filter takes `bind`, as in WSL.
    patching.replace("multiprocessing.util:get_temp_dir", lambda: scratch)


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _park(_: int) -> None:
    """A handler for C: one for Python would wait until native code had returned."""
    while True:
        with contextlib.suppress(BaseException):
            threading.Event().wait()


def _show_plaintext() -> None:
    """Under TLS, the guard couldn't otherwise tell a download from an upload."""

    def show(socket: Any, data: Any) -> None:
        if socket is not None and (view := memoryview(data)).nbytes:
            start = bytes(view.cast("B")[:HEAD_BYTES]).decode("latin-1")
            guard.tell("plaintext", socket.fileno(), start, view.nbytes)

    @patching.wrap("ssl:SSLSocket.do_handshake")
    def do_handshake(original: Any, socket: Any, *args: Any, **kwargs: Any) -> Any:
        guard.tell("tls", socket.fileno())
        return original(socket, *args, **kwargs)

    @patching.wrap("ssl:SSLSocket.send")
    @patching.wrap("ssl:SSLSocket.write")
    def send(original: Any, socket: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        show(socket, data)
        return original(socket, data, *args, **kwargs)

    @patching.wrap("asyncio.sslproto:SSLProtocol.connection_made")
    def connection_made(original: Any, protocol: object, transport: Any) -> Any:
        if socket := transport.get_extra_info("socket"):
            guard.tell("tls", socket.fileno())
        return original(protocol, transport)

    @patching.wrap("asyncio.sslproto:SSLProtocol._write_appdata")
    def write(original: Any, protocol: Any, data: Any) -> Any:
        pieces = [data] if isinstance(data, bytes | bytearray | memoryview) else list(data)
        show(protocol._get_extra_info("socket"), b"".join(pieces))
        return original(protocol, data if pieces and pieces[0] is data else pieces)
