"""Which other cards a plan's figures hold for, room aside."""

from collections.abc import Collection

from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.catalog import device_profiles
from torchkeel.hardware.features import format_obstacle
from torchkeel.hardware.profile import DeviceProfile

_CHOOSE_THE_KERNELS = ("bf16", "flash_attention", "efficient_attention")
_CARDS_IN_A_DESKTOP = 2


def stand_ins(
    planned: DeviceProfile, *, formats: Collection[str], largest_bytes: int, card_count: int
) -> list[DeviceProfile]:
    """For a job that computed in `formats`, and whose largest tensor had `largest_bytes`."""
    needed = [
        gate for gate in _CHOOSE_THE_KERNELS if Capabilities.from_profile(planned).check(gate)
    ]
    oldest = min(planned.compute_capability or (), (8, 0))

    def can_run(card: DeviceProfile) -> bool:
        return (
            card.platform is planned.platform  # another vendor's kernels need other amounts
            and (card.compute_capability or ()) >= oldest
            and all(map(Capabilities.from_profile(card).check, needed))
            and not any(format_obstacle(name, card) for name in formats)
            and largest_bytes <= (card.max_allocation or largest_bytes)
        )

    def is_sensible(card: DeviceProfile) -> bool:
        """Nobody buys a laptop or a Jetson for a job that wasn't meant for one."""
        if card.is_integrated or card.kind in ("laptop", "slice"):
            return card.kind == planned.kind and card_count == 1
        return card_count <= _CARDS_IN_A_DESKTOP or card.kind in ("data-center", "")

    cards = device_profiles()
    return [each for each in cards if can_run(each) and (each == planned or is_sensible(each))]
