"""What can go wrong between ranks. Both are RuntimeErrors, as PyTorch's own would be."""

from torchkeel.base.errors import TorchkeelError, UsageError


class GroupError(TorchkeelError, RuntimeError):
    """A rank has exited, has given up, or didn't come in time."""


class MismatchError(UsageError, RuntimeError):
    """The ranks made different calls. Every rank gets this error, and the group stays usable."""
