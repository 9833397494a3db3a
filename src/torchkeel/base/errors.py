"""The errors that torchkeel raises on purpose. Each message names the cause and the remedy."""


class TorchkeelError(Exception):
    """The base of our errors. The command line prints one as a single line and exits with 1."""


class InputError(TorchkeelError, ValueError):
    """A file that we were given can't be read, written or understood."""


class UsageError(TorchkeelError, ValueError):
    """An argument or a setting is wrong. The command line exits with 2."""


class UnsupportedError(TorchkeelError, RuntimeError):
    """This platform, device or version of PyTorch can't do what was asked."""
