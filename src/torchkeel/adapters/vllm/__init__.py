"""vLLM: its own engine starts on the virtual GPU, in one process and without a socket.

`startup` follows the engine as it sizes its cache, `kernels` and `weights` stand in for what needs
a real card or a checkpoint, and `scheduling` runs its scheduler on the times of `step_times`.
`options` and `remedies` change its options: for the plan, and so that it may start.
"""

import functools
import os
from collections.abc import Callable
from importlib import metadata
from typing import Any, NoReturn

from torchkeel.adapters.servers import meeting
from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.virtual_gpu import VirtualGpu

RELEASES = ("0.19", "0.36")

_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it would find its address by a route to a public one
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # a real run's compiled kernels can't be loaded here
    "VLLM_USE_AOT_COMPILE": "0",
    # Then collectives go through torch.distributed, where one rank can stand for all.
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
}
_CANNOT_COMPUTE = "its kernels can't be computed on the CPU; `torchkeel plan` can size it"
_CHECKS_OF_SERVE = ("vllm.entrypoints.openai.cli_args", "vllm.entrypoints.common.cli_args")


def install_for_plans(gpu: VirtualGpu) -> None:
    _install(gpu, _obstacle)


def install_for_computing(gpu: VirtualGpu) -> None:
    _install(gpu, lambda *_: _CANNOT_COMPUTE)


def _install(gpu: VirtualGpu, find_obstacle: Callable[[VirtualGpu, str], str | None]) -> None:
    """Many programs import vLLM without using it, so nothing is refused before an engine is."""
    os.environ.update(_SETTINGS)
    version = next((each.version for each in metadata.distributions(name="vllm")), "")
    release = ".".join(version.split(".")[:2])
    if obstacle := find_obstacle(gpu, release):
        refuse = functools.partial(_refuse, gpu, f"vLLM {version}".strip(), obstacle)
        for target in ("EngineArgs.__post_init__", "EngineArgs.add_cli_args"):
            patching.replace(f"vllm.engine.arg_utils:{target}", refuse, optional=True)
        patching.replace("vllm.entrypoints.llm:LLM.__init__", refuse, optional=True)
    else:
        _adapt(gpu, is_old=release == RELEASES[0])


def _obstacle(gpu: VirtualGpu, release: str) -> str | None:
    if gpu.memory.profile.backend != "cuda":
        return f"it is planned on NVIDIA's cards only, and {gpu.profile.name} is not one"
    if release not in RELEASES:
        return (
            f"torchkeel follows vLLM {' and '.join(RELEASES)}, and each release sizes its memory "
            "in its own way. Plan in an environment that has one of those"
        )
    return None


def _refuse(gpu: VirtualGpu, name: str, reason: str, /, *_: object, **__: object) -> NoReturn:
    raise gpu.findings.refuse(name, reason)


def _adapt(gpu: VirtualGpu, *, is_old: bool) -> None:
    from torchkeel.virtual_gpu.vendors.nvidia import driver

    def install_parts() -> None:
        from torchkeel.adapters.vllm import kernels, startup, weights

        kernels.install(gpu, is_old=is_old)
        weights.install(gpu, is_old=is_old)
        startup.install(gpu, is_old=is_old)

    driver.load(gpu)
    when_imported("torch", install_parts)
    # It would import everything again, to keep CUDA out of this process.
    patching.replace("vllm.model_executor.models.registry:_run_in_subprocess", lambda call: call())
    patching.replace("vllm.utils.flashinfer:has_nvidia_artifactory", lambda: True)
    queue = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue"  # to other ranks
    patching.replace(f"{queue}.create_from_process_group", staticmethod(lambda *_, **__: None))
    reason = "it starts processes that serve for ever. Plan the same options with `vllm serve`"
    refuse = functools.partial(_refuse, gpu, "vLLM's AsyncLLM", reason)
    patching.replace("vllm.v1.engine.async_llm:AsyncLLM.__init__", refuse)
    patching.wrap(f"{_CHECKS_OF_SERVE[not is_old]}:validate_parsed_serve_args")(_serve)


def _serve(check: Any, arguments: Any) -> NoReturn:
    """Every way to start the server checks its arguments last. Its engine alone uses the card."""
    from vllm import AsyncEngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    check(arguments)
    meeting.is_the_program = True
    arguments.model = getattr(arguments, "model_tag", None) or arguments.model
    options = AsyncEngineArgs.from_cli_args(arguments)
    options.disable_log_stats = True
    _engine = LLMEngine.from_engine_args(options, UsageContext.OPENAI_API_SERVER)
    meeting.end_plan()
