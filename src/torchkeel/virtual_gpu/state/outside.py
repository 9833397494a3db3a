"""Memory that is taken from the driver, past PyTorch's allocator and its counters."""

from collections import Counter

from torchkeel.virtual_gpu.state.memory import Memory

held: Counter[int] = Counter()  # bytes, by device


def take(memory: Memory, device: int, size: int) -> bool:
    """False if the card lacks that much. Unlike PyTorch, the driver frees no cache for it."""
    memory.start()
    with memory.settled():
        allocator = memory.allocators[device]
        if size > allocator.native.available:
            return False
        allocator.set_capacity(allocator.native.driver.capacity - size)
        held[device] += size
        return True


def give_back(memory: Memory, device: int, size: int) -> None:
    take(memory, device, -size)
