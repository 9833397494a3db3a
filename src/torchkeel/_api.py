"""The public names. `torchkeel` imports this module when one of them is first used."""

from torchkeel.base.errors import InputError, TorchkeelError, UnsupportedError, UsageError
from torchkeel.device.allocators import (
    PluggableAllocator,
    change_current_allocator,
    get_current_allocator,
)
from torchkeel.device.counters import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torchkeel.device.history import (
    _dump_snapshot,
    _record_memory_history,
    _snapshot,
    dump_snapshot,
    memory_snapshot,
    record_memory_history,
)
from torchkeel.device.installation import install, is_installed, set_idle_seconds
from torchkeel.device.limits import (
    attach_out_of_memory_observer,
    get_memory_limit,
    get_per_process_memory_fraction,
    mem_get_info,
    memory_limit,
    set_memory_limit,
    set_per_process_memory_fraction,
)
from torchkeel.device.measurement import Measurement, measure

__all__ = [
    "InputError",
    "Measurement",
    "PluggableAllocator",
    "TorchkeelError",
    "UnsupportedError",
    "UsageError",
    "_dump_snapshot",
    "_record_memory_history",
    "_snapshot",
    "attach_out_of_memory_observer",
    "change_current_allocator",
    "dump_snapshot",
    "empty_cache",
    "get_current_allocator",
    "get_memory_limit",
    "get_per_process_memory_fraction",
    "install",
    "is_installed",
    "max_memory_allocated",
    "max_memory_reserved",
    "measure",
    "mem_get_info",
    "memory_allocated",
    "memory_limit",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "record_memory_history",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "set_idle_seconds",
    "set_memory_limit",
    "set_per_process_memory_fraction",
]
