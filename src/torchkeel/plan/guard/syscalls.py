"""The system calls that take a path or send, and what their arguments mean."""

from typing import NamedTuple

from torchkeel.plan.guard.seccomp import MACHINE

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000


class Signature(NamedTuple):
    """`handler` is "send" or a method of `Emulator`. `arguments` has a letter for each argument:

    d  a descriptor, of the next path's folder if one follows      p  a path      t  a link's target
    f  flags      m  a mode      b  a buffer      v  an array      n  its size, or a number
    a  a socket's address      l  its length      h  a message's header      _  anything else
    """

    numbers: tuple[int | None, int | None]  # on x86-64 and on AArch64
    handler: str
    arguments: str
    flags: int = 0  # that the call implies


_LINK_ITSELF, _FOLDER, _AS_CREAT = AT_SYMLINK_NOFOLLOW, 0x200, 0o1101

_CALLS = {
    "openat": Signature((257, 56), "open", "dpfm"),
    "newfstatat": Signature((262, 79), "inspect", "dp_f"),
    "open": Signature((2, None), "open", "pfm"),
    "creat": Signature((85, None), "open", "pm", _AS_CREAT),
    "stat": Signature((4, None), "inspect", "p"),
    "lstat": Signature((6, None), "inspect", "p", _LINK_ITSELF),
    "statx": Signature((332, 291), "inspect", "dpf"),
    "statfs": Signature((137, 43), "inspect", "p"),
    "access": Signature((21, None), "inspect", "p"),
    "faccessat": Signature((269, 48), "inspect", "dp"),
    "faccessat2": Signature((439, 439), "inspect", "dp_f"),
    "readlink": Signature((89, None), "read_link", "pbn", _LINK_ITSELF),
    "readlinkat": Signature((267, 78), "read_link", "dpbn", _LINK_ITSELF),
    "getdents64": Signature((217, 61), "list_folder", "dbn"),
    "truncate": Signature((76, 45), "truncate", "pn"),
    "unlink": Signature((87, None), "remove", "p"),
    "unlinkat": Signature((263, 35), "remove", "dpf"),
    "rmdir": Signature((84, None), "remove", "p", _FOLDER),
    "rename": Signature((82, None), "rename", "pp"),
    "renameat": Signature((264, 38), "rename", "dpdp"),
    "renameat2": Signature((316, 276), "rename", "dpdpf"),
    "link": Signature((86, None), "link", "pp"),
    "linkat": Signature((265, 37), "link", "dpdpf"),
    "mkdir": Signature((83, None), "make", "pm"),
    "mkdirat": Signature((258, 34), "make", "dpm"),
    "symlink": Signature((88, None), "make", "tp"),
    "symlinkat": Signature((266, 36), "make", "tdp"),
    "mknod": Signature((133, None), "make", "p"),
    "mknodat": Signature((259, 33), "make", "dp"),
    "bind": Signature((49, 200), "bind", "dal"),
    "chdir": Signature((80, 49), "inspect", "p"),
    "execve": Signature((59, 221), "run", "pv"),
    "execveat": Signature((322, 281), "run", "dpv_f"),
    "chmod": Signature((90, None), "set_attribute", "pm"),
    "fchmod": Signature((91, 52), "set_attribute", "dm"),
    "fchmodat": Signature((268, 53), "set_attribute", "dpm"),
    "fchmodat2": Signature((452, 452), "set_attribute", "dpmf"),
    "chown": Signature((92, None), "set_attribute", "p"),
    "fchown": Signature((93, 55), "set_attribute", "d"),
    "lchown": Signature((94, None), "set_attribute", "p", _LINK_ITSELF),
    "fchownat": Signature((260, 54), "set_attribute", "dp__f"),
    "utime": Signature((132, None), "set_attribute", "p"),
    "utimes": Signature((235, None), "set_attribute", "p"),
    "futimesat": Signature((261, None), "set_attribute", "dp"),
    "utimensat": Signature((280, 88), "set_attribute", "dp_f"),
    "setxattr": Signature((188, 5), "set_attribute", "p"),
    "lsetxattr": Signature((189, 6), "set_attribute", "p", _LINK_ITSELF),
    "fsetxattr": Signature((190, 7), "set_attribute", "d"),
    "removexattr": Signature((197, 14), "set_attribute", "p"),
    "lremovexattr": Signature((198, 15), "set_attribute", "p", _LINK_ITSELF),
    "fremovexattr": Signature((199, 16), "set_attribute", "d"),
    "getxattr": Signature((191, 8), "inspect", "p"),
    "lgetxattr": Signature((192, 9), "inspect", "p", _LINK_ITSELF),
    "listxattr": Signature((194, 11), "inspect", "p"),
    "llistxattr": Signature((195, 12), "inspect", "p", _LINK_ITSELF),
    "inotify_add_watch": Signature((254, 27), "inspect", "_p"),
    "getcwd": Signature((79, 17), "working_folder", "bn"),
    "connect": Signature((42, 203), "connect", "dal"),
    "write": Signature((1, 64), "send", "dbn"),
    "writev": Signature((20, 66), "send", "dvn"),
    "pwritev2": Signature((328, 287), "send", "dvn"),
    "sendto": Signature((44, 206), "send", "dbn_al"),
    "sendmsg": Signature((46, 211), "send", "dh"),
    "sendmmsg": Signature((307, 269), "send", "dhn"),
    "sendfile": Signature((40, 71), "send", "d__n"),
    "splice": Signature((275, 76), "send", "__d_n"),
}

CALLS = {
    number: call for call in _CALLS.values() if (number := call.numbers[MACHINE.column]) is not None
}

# The C library's fstat is one of these calls with an empty path, and needs no answer from us.
WATCHED = {
    number: (call.arguments.index("f"), AT_EMPTY_PATH)
    if call.handler == "inspect" and "f" in call.arguments
    else None
    for number, call in CALLS.items()
}

# io_uring, openat2, and setxattrat and its kin. Their callers fall back on the above.
ABSENT = (425, 437, 463, 464, 465, 466, 469)
