"""`torch.cuda.memory`'s recording and snapshots."""

import sys
from typing import Any

from torchkeel.virtual_gpu.gpu import VirtualGpu


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    memory = gpu.memory
    # While the whole run is being recorded, the program sees its own part of that one history.
    # Its part begins after this many events of each device.
    starts: list[int] = []
    most_entries = sys.maxsize
    metadata = [""]

    def record(enabled: bool, max_entries: int, clear: bool) -> None:
        nonlocal starts, most_entries
        memory.start()
        most_entries = max(1, max_entries)
        if not enabled:
            starts = []
            if not memory.always_records:
                memory.stop_recording()
        elif clear or not starts:
            if not memory.always_records:
                memory.record(most_entries)
            starts = memory.trace_lengths()

    def snapshot(pool: tuple[Any, ...] | None = None) -> dict[str, Any]:
        parts = zip(memory.allocators, starts, strict=False)
        with memory.settled():
            traces = [allocator.trace(start, most_entries).as_dicts() for allocator, start in parts]
            taken = memory.snapshot(packed=True)
        taken["device_traces"] = traces or [[] for _ in memory.allocators]
        if pool is not None and pool[:2] != (0, 0):
            taken["segments"] = [s for s in taken["segments"] if s["segment_pool_id"] == pool[:2]]
        return taken

    def traceback(address: int) -> object:
        with memory.settled():
            return memory.frames_of(address)

    return {
        "_cuda_record_memory_history": lambda enabled, _context, _stacks, entries, clear, *_: (
            record(enabled is not None, entries, clear)
        ),
        "_cuda_record_memory_history_legacy": lambda enabled, _context, entries, *_: record(
            enabled, entries, clear=False
        ),
        "_cuda_isHistoryEnabled": lambda: bool(starts),
        "_cuda_memorySnapshot": snapshot,
        "_cuda_allocationTraceback": traceback,
        "_cuda_setMemoryMetadata": lambda text: metadata.__setitem__(0, text),
        "_cuda_memoryMetadataSupported": lambda: False,
        "_cuda_annotateMemory": lambda *_: None,
        "_cuda_getMemoryMetadata": lambda: metadata[0],
    }
