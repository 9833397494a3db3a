from enum import IntEnum


class ExitCode(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    DOES_NOT_FIT = 3
    CANNOT_TELL = 4
    INTERRUPTED = 130
