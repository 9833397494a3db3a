"""The errors that torchkeel raises on purpose. Each message names the cause and the remedy."""

_REFUSED = "_refused_by_card"


class TorchkeelError(Exception):
    """The base of our errors. The command line prints one as a single line and exits with 1."""


class InputError(TorchkeelError, ValueError):
    """A file that we were given can't be read, written or understood."""


class UsageError(TorchkeelError, ValueError):
    """An argument or a setting is wrong. The command line exits with 2."""


class UnsupportedError(TorchkeelError, RuntimeError):
    """This platform, device or version of PyTorch can't do what was asked."""


def refused_by_card(error: Exception) -> Exception:
    """Mark the error with which a real card refuses a call. It keeps its type, for the program."""
    vars(error)[_REFUSED] = True
    return error


def is_refused_by_card(error: BaseException) -> bool:
    return _REFUSED in vars(error)
