"""Runs a command as WSL's mirrored networking does: another filter's listener takes each `bind`."""

import ctypes
import fcntl
import struct
import subprocess
import sys
import threading

from torchkeel.plan.guard.seccomp import MACHINE, libc

BIND = (49, 200)[MACHINE.column]
NOTIFY, ALLOW, NEW_LISTENER, CONTINUE = 0x7FC00000, 0x7FFF0000, 8, 1
RECEIVE, SEND = 0xC0502100, 0xC0182101


def let_each_call_continue():
    while True:
        fcntl.ioctl(listener, RECEIVE, request := bytearray(80))
        fcntl.ioctl(listener, SEND, bytes(request[:8]) + struct.pack("qiI", 0, 0, CONTINUE))


code = [(0x20, 0, 0, 0), (0x15, 0, 1, BIND), (6, 0, 0, NOTIFY), (6, 0, 0, ALLOW)]
instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
program = struct.pack("HP", len(code), ctypes.addressof(instructions))
libc.prctl(*map(ctypes.c_ulong, (38, 1, 0, 0, 0)))
listener = libc.syscall(*map(ctypes.c_long, (MACHINE.seccomp, 1, NEW_LISTENER)), program)
if listener >= 0:  # or else this system has one already, or can have none
    threading.Thread(target=let_each_call_continue, daemon=True).start()
sys.exit(subprocess.run(sys.argv[1:]).returncode)
