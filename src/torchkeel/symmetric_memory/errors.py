"""What can go wrong between ranks. Both are RuntimeErrors, as PyTorch's own would be.

A group is finished once a rank dies, or fails or times out in a collective call or a barrier. It
stays usable after a mismatch, after a rank had no room for a signal pad or a staging buffer (all
get torch.OutOfMemoryError), and after one rank's `put_signal` or `wait_signal` timed out.
"""

from torchkeel.base.errors import TorchkeelError, UsageError


class GroupError(TorchkeelError, RuntimeError):
    """A rank has exited, has given up, or didn't come in time."""


class MismatchError(UsageError, RuntimeError):
    """The ranks made different calls. Every rank gets this error, and the group stays usable."""
