"""The pytest plugin. It loads in every session, so the parts that work are imported on demand."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from torchkeel.testing.names import DEVICE_PARAMETER

if TYPE_CHECKING:
    from argparse import Namespace

    import torch

    from torchkeel.testing.scaling import ScalingCase
    from torchkeel.testing.tf32 import Tf32Mode

_GATE_MARKERS = {
    "requires": "(*gates, emulated=False): skip unless the hardware passes every gate",
    "xfail_on": "(*gates, reason='', raises=None, strict=True): expect failure where all hold",
}
_MEMORY_MARKERS = {
    "max_tensor_memory": "(size, device=None): fail if the test's tensors peak above the size",
    "no_tensor_leaks": "(allow=0, device=None): fail if tensors that the test made outlive it",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchkeel")
    group.addoption(
        "--require",
        action="append",
        default=[],
        dest="torchkeel_require",
        metavar="GATE[,GATE]",
        help="fail, rather than skip, if this machine doesn't pass the gate (such as cuda)",
    )
    group.addoption(
        "--hungriest",
        type=int,
        dest="torchkeel_hungriest",
        metavar="N",
        help="list the N tests with the highest peaks of tensor memory (0 for all)",
    )
    group.addoption(
        "--virtual-gpu",
        dest="torchkeel_virtual_gpu",
        metavar="NAME",
        help="run GPU tests on the CPU, as on this card (see `torchkeel devices`)",
    )
    group.addoption(
        "--virtual-gpu-count",
        type=int,
        dest="torchkeel_virtual_gpu_count",
        metavar="N",
        help="how many such cards there are (default: 1)",
    )


# Before any conftest imports torch, and before pytest captures the line that announces a build.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    _provide_virtual_gpu(early_config.known_args_namespace)
    yield


def pytest_configure(config: pytest.Config) -> None:
    _provide_virtual_gpu(config.option)  # for when a conftest loaded this plugin
    for name, usage in (_GATE_MARKERS | _MEMORY_MARKERS).items():
        config.addinivalue_line("markers", f"{name}{usage} (torchkeel)")
    if not any(map(_offers_a_device_fixture, config.pluginmanager.get_plugins())):
        config.pluginmanager.register(_DeviceFixture(), "torchkeel-device")
    if config.getoption("torchkeel_require"):
        _start_gating(config)
    if (count := config.getoption("torchkeel_hungriest")) is not None:
        from torchkeel.testing.hungriest import Hungriest

        config.pluginmanager.register(Hungriest(count), "torchkeel-hungriest")


def pytest_report_header() -> list[str]:
    # Under `torchkeel run --virtual-gpu` there is one without our option.
    if (virtual := sys.modules.get("torchkeel.virtual_gpu")) and (gpu := virtual.active()):
        from torchkeel.testing.virtual_gpu import describe

        return [f"virtual GPU: {describe(gpu)}"]
    return []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # The inner fixture is asked for only if `device` is ours, not overridden or parametrized away.
    if DEVICE_PARAMETER in metafunc.fixturenames and not _parametrizes_device(metafunc):
        from torchkeel.hardware.probe import visible_gpu_types

        metafunc.parametrize(DEVICE_PARAMETER, ["cpu", *visible_gpu_types()], indirect=True)


def pytest_collection_finish(session: pytest.Session) -> None:
    used = {mark.name for item in session.items for mark in item.iter_markers()}
    plugins = session.config.pluginmanager
    if not used.isdisjoint(_GATE_MARKERS):
        _start_gating(session.config)
    measures = plugins.has_plugin("torchkeel-hungriest") or not used.isdisjoint(_MEMORY_MARKERS)
    if measures and not plugins.has_plugin("torchkeel-memory"):
        from torchkeel.testing.memory import MemoryChecks

        plugins.register(MemoryChecks(), "torchkeel-memory")


def _provide_virtual_gpu(options: Namespace) -> None:
    if options.torchkeel_virtual_gpu and not options.help:
        from torchkeel.testing.virtual_gpu import provide

        provide(options.torchkeel_virtual_gpu, options.torchkeel_virtual_gpu_count)
    elif options.torchkeel_virtual_gpu is None and options.torchkeel_virtual_gpu_count is not None:
        raise pytest.UsageError("--virtual-gpu-count needs --virtual-gpu=NAME")


def _start_gating(config: pytest.Config) -> None:
    from torchkeel.testing.gating import Gating

    if not config.pluginmanager.has_plugin("torchkeel-gates"):
        config.pluginmanager.register(Gating(config), "torchkeel-gates")


def _offers_a_device_fixture(plugin: object) -> bool:
    """pytest-playwright has one too, and ours must not displace it. A conftest's wins anyway."""
    is_conftest = str(getattr(plugin, "__file__", "")).endswith("conftest.py")
    found = getattr(plugin, "device", None)
    return not is_conftest and callable(found) and not isinstance(found, type)


def _parametrizes_device(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        if "device" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


@pytest.fixture(name=DEVICE_PARAMETER)
def _device_type(request: pytest.FixtureRequest) -> str | None:
    return getattr(request, "param", None)


class _DeviceFixture:
    @pytest.fixture
    def device(
        self, request: pytest.FixtureRequest, _torchkeel_device_type: str | None
    ) -> torch.device:
        """Runs the test on the CPU and on each type of GPU that is present."""
        import torch

        from torchkeel.testing.devices import capabilities

        name = getattr(request, "param", _torchkeel_device_type) or capabilities().device_type
        device = torch.device(name)
        if device.type not in ("cuda", "xpu"):
            return device
        if not (found := capabilities(device).check("gpu")):
            pytest.skip(f"requires {device}: {found.reason}")
        # With its index, so that it equals the device of a tensor made on it.
        index = getattr(torch, device.type).current_device()
        return device if device.index is not None else torch.device(device.type, index)


@pytest.fixture(params=[False, True], ids=["tf32_off", "tf32_on"])
def tf32(request: pytest.FixtureRequest) -> Iterator[Tf32Mode]:
    """Runs the test with TF32 off, and again with it on where the device and dtype have it."""
    from torchkeel.testing.gating import parameters_of
    from torchkeel.testing.precision import tf32_allowed
    from torchkeel.testing.tf32 import Tf32Mode, why_tf32_changes_nothing

    if request.param and (reason := why_tf32_changes_nothing(parameters_of(request.node))):
        pytest.skip(reason)
    with tf32_allowed(request.param):
        yield Tf32Mode(request.param)


@pytest.fixture
def scaling_case(device: torch.device) -> ScalingCase:
    """Twin models and optimizers, with data, for testing a GradScaler on each `device`."""
    from torchkeel.testing.scaling import create_scaling_case

    return create_scaling_case(device)
