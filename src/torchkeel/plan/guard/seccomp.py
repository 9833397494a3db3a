"""The filter that stops chosen system calls for the tracer (seccomp(2)).

Only the kernel sees every writer: Rust libraries bypass the C library, and a shell script has no
Python in it. Nothing here needs a privilege, and Docker's default profile allows all of it.
"""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Machine(NamedTuple):
    """The last five are positions among the registers that ptrace gives."""

    column: int  # in the table of system call numbers
    audit_arch: int
    seccomp: int
    registers: int
    number: int
    result: int
    stack: int
    arguments: tuple[int, ...]


X86_64 = Machine(0, 0xC000003E, 317, 27, 15, 10, 19, (14, 13, 12, 7, 9, 8))
AARCH64 = Machine(1, 0xC00000B7, 277, 34, 8, 0, 31, (0, 1, 2, 3, 4, 5))
MACHINES = {"x86_64": X86_64, "aarch64": AARCH64}
MACHINE = MACHINES.get(platform.machine(), X86_64)  # the tracer refuses any other

# From linux/seccomp.h, linux/bpf_common.h and linux/prctl.h.
_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRACE, _FAIL = 0x7FFF0000, 0x7FF00000, 0x00050000
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16

libc = ctypes.CDLL(None, use_errno=True)


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def watch_this_thread(watched: Mapping[int, tuple[int, int] | None], absent: Iterable[int]) -> None:
    """Watch the calling thread and every process that it starts, for good.

    `watched` maps each call's number to the argument and the bits in it that exempt a call, if any.
    The `absent` calls fail as on an older kernel, and so do the watched ones without a tracer.
    """
    code = _filter(watched, absent)
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in code))
    program = struct.pack("HP", len(code), ctypes.addressof(instructions))
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVS, 1, 0, 0, 0)))
    if libc.syscall(*map(ctypes.c_long, (MACHINE.seccomp, _SET_MODE_FILTER, 0)), program):
        raise failure(ctypes.get_errno())


def _filter(
    watched: Mapping[int, tuple[int, int] | None], absent: Iterable[int]
) -> list[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how far to jump if true and if false, and an operand."""
    allow, trace = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _TRACE)
    code = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, MACHINE.audit_arch), allow]
    code.append((_LOAD, 0, 0, _NUMBER_AT))
    for number, exemption in watched.items():
        body = [trace]
        if exemption:
            argument, bits = exemption
            load = (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument)
            body = [load, (_IF_ANY_BIT, 1, 0, bits), trace, allow]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    for number in absent:
        code += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    return [*code, allow]
