"""Follows an engine's start: charges what it takes outside PyTorch, and reads its own figures."""

import functools
import re
import weakref
from typing import Any
from unittest import mock

import torch

from torchkeel.adapters.servers import meeting
from torchkeel.adapters.vllm import options, remedies
from torchkeel.adapters.vllm.allowances import GRAPH_BYTES_PER_KERNEL, allowances_for
from torchkeel.adapters.vllm.scheduling import plan_load
from torchkeel.base import patching
from torchkeel.serving.result import Server
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.events import Launch, OperatorCall
from torchkeel.virtual_gpu.state import outside
from torchkeel.virtual_gpu.state.values import leave_unwritten

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_LACK_OF_MEMORY = re.compile(
    "To serve at least one request|No available memory for the cache|Free memory on device"
    "|Cannot auto-fit max_model_len|(CUDA|driver) error.*: out of memory"
)
_ANSWER_TOKENS = 4
_LARGE_TABLE_BYTES = 16 << 20
_MARGIN_BYTES, _USUAL_GRAPH_BYTES = 1 << 30, 3 << 29  # vLLM's own, and a guess on the safe side


def install(gpu: VirtualGpu, *, is_old: bool) -> None:
    start = _Start(gpu, is_old)
    runner = "gpu_model_runner" if is_old else "gpu.model_runner"
    patching.wrap("vllm.engine.arg_utils:EngineArgs.create_engine_config")(start.configure)
    patching.wrap("vllm.v1.engine.core:EngineCore.__init__")(start.start_engine)
    patching.wrap(f"{_WORKER}.init_device")(start.init_device)
    patching.wrap(f"{_WORKER}.determine_available_memory")(start.run_trial_batch)
    patching.wrap(f"vllm.v1.worker.{runner}:GPUModelRunner.capture_model")(start.capture_model)
    patching.wrap("torch.cuda.graphs:CUDAGraph.capture_end")(start.end_capture)

    @patching.wrap("vllm.v1.engine.llm_engine:LLMEngine.step")
    def step(original: Any, engine: object) -> Any:
        with meeting.unobserved():
            return original(engine)

    @patching.wrap("vllm.v1.engine.core:EngineCore.add_request")
    def add_request(original: Any, core: object, request: Any, *args: Any, **kwargs: Any) -> Any:
        """The engine took all its memory at the start, so a longer answer would show no more."""
        if request.max_tokens > _ANSWER_TOKENS:
            request.max_tokens = _ANSWER_TOKENS
            gpu.findings.guess("value", f"vLLM's answers were {_ANSWER_TOKENS} made-up tokens")
        return original(core, request, *args, **kwargs)


def _unwritten_zeros(zeros: Any, *size: Any, **options: Any) -> Any:
    """The host has tables with a cell for each token of each request: gigabytes, if written."""
    like = torch.empty(*size, dtype=options.get("dtype"), device="meta")
    if like.nbytes < _LARGE_TABLE_BYTES or torch.device(options.get("device", "cpu")).type != "cpu":
        return zeros(*size, **options)
    leave_unwritten(table := torch.empty(*size, **options))
    return table


def _taken_later(config: Any) -> int:
    """A cache that grows is checked again after the warm-up, so the first check says too much."""
    cache = config.cache_config
    if not getattr(cache, "enable_extensible_kv_cache", False) or cache.num_gpu_blocks:
        return 0
    margin = _MARGIN_BYTES if (cache.gpu_memory_utilization or 1) > 0.95 else _MARGIN_BYTES // 4
    return margin + _USUAL_GRAPH_BYTES * (not config.model_config.enforce_eager)


class _Start:
    _server: Server

    def __init__(self, gpu: VirtualGpu, is_old: bool) -> None:
        self._gpu, self._is_old = gpu, is_old
        self._graphs_per_capture = 0.0  # while an engine starts
        self._charged = 0  # a second engine finds the context and the libraries in place

    def configure(self, original: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        options.before_config(self._gpu, arguments)
        config = original(arguments, *args, **kwargs)
        options.after_config(self._gpu, config)
        return config

    def start_engine(self, original: Any, core: Any, config: Any, *args: Any, **kw: Any) -> None:
        cards, model = config.parallel_config.tensor_parallel_size, config.model_config
        self._allowances = allowances_for(self._gpu.profile, cards)
        server = Server("vllm", model.max_model_len, config.scheduler_config.max_num_seqs)
        server.doubt_bytes = self._allowances.doubt
        self._server = meeting.server = server
        self._graphs_per_capture = options.capture_fewer_graphs(config)
        with meeting.unobserved():
            try:
                original(core, config, *args, **kw)
                self._read_cache(core)
            except (ValueError, RuntimeError) as error:
                self._note_refusal(str(error), _taken_later(config))
                raise
            finally:
                self._graphs_per_capture = 0
                offers = remedies.offers(config, server, is_a_command=meeting.is_the_program)
                meeting.offers = tuple(offers)
            if workload := meeting.workload():
                server.load = plan_load(self._gpu, core, workload, is_old=self._is_old)

    def init_device(self, original: Any, worker: Any) -> None:
        allocator = self._gpu.memory.allocators[0]
        self._charged = self._charged or allocator.total - allocator.native.driver.capacity
        self._charge(worker.local_rank, self._allowances.context)
        with mock.patch.object(torch, "zeros", functools.partial(_unwritten_zeros, torch.zeros)):
            original(worker)

    def run_trial_batch(self, original: Any, worker: Any) -> Any:
        self._server.weights_bytes = int(worker.model_runner.model_memory_usage)
        self._charge(worker.local_rank, self._allowances.context + self._allowances.growth)
        available = original(worker)
        self._server.activation_bytes = getattr(worker, "peak_activation_memory", None)
        if available < 0:
            self._server.spare_bytes = available
        return available

    def capture_model(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._server.graph_bytes = original(*args, **kwargs)
        return self._server.graph_bytes

    def end_capture(self, original: Any, graph: Any) -> None:
        original(graph)
        capture = graph._capture
        kernels = sum(isinstance(each, OperatorCall | Launch) for each in capture.events)
        if size := int(kernels * self._graphs_per_capture * GRAPH_BYTES_PER_KERNEL):
            self._take(capture.device, size)
            weakref.finalize(graph, outside.give_back, self._gpu.memory, capture.device, size)

    def _charge(self, device: int, total: int) -> None:
        self._take(device, max(total - self._charged, 0))
        self._server.allowance_bytes = self._charged = max(total, self._charged)

    def _take(self, device: int, size: int) -> None:
        if not outside.take(self._gpu.memory, device, size):
            self._server.spare_bytes = torch.cuda.mem_get_info(device)[0] - size
            raise torch.AcceleratorError("CUDA error: out of memory")

    def _note_refusal(self, message: str, taken_later: int) -> None:
        if not _LACK_OF_MEMORY.search(message):
            return
        server = self._server
        server.refusal = message.partition(" See http")[0].strip()
        if "No available memory" in message:
            server.kv_cache_bytes = 0
        if found := re.search(r"([\d.]+) GiB KV cache is needed.*?\(([\d.]+) GiB\)", message):
            needed, server.kv_cache_bytes = (int(float(each) * 2**30) for each in found.groups())
            server.request_bytes, server.spare_bytes = needed, server.kv_cache_bytes - needed
            share = 1 - taken_later / max(server.kv_cache_bytes, 1)
            if share > 0 and (found := re.search(r"maximum model length is (\d+)", message)):
                server.longest_length = int(int(found[1]) * share)

    def _read_cache(self, core: Any) -> None:
        server, config, cache = self._server, core.vllm_config, core.scheduler.kv_cache_config
        server.has_started, server.max_length = True, config.model_config.max_model_len
        if not (groups := cache.kv_cache_groups):  # as for an embedding model
            return
        if self._is_old:
            from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

            size = sum(tensor.size for tensor in cache.kv_cache_tensors)
            tokens = cache.num_blocks // len(groups) * config.cache_config.block_size
            tokens *= config.parallel_config.decode_context_parallel_size
            concurrency = get_max_concurrency_for_kv_cache_config(config, cache)
        else:
            size = cache.num_blocks * cache.pipeline_stages[0].bytes_per_block
            tokens = config.cache_config.kv_cache_size_tokens
            concurrency = config.cache_config.kv_cache_max_concurrency
        server.kv_cache_bytes, server.kv_cache_tokens = size, tokens
        server.max_concurrency, server.request_bytes = concurrency, int(size / concurrency)
        server.spare_bytes = size - server.request_bytes
        worker = core.model_executor.driver_worker.worker
        if growing := getattr(worker.model_runner, "extensible_kv_cache", None):
            reserves = growing.reserved_headroom_bytes, growing.torch_reserve_growth_bytes
            server.activation_bytes = max(reserves)
        else:  # its cache was fixed before the graphs and the sampler took their share
            room = self._gpu.memory.allocators[worker.local_rank].native.driver.capacity
            left = room - self._gpu.peak_allocated(worker.local_rank)
            server.spare_bytes = min(server.spare_bytes, max(left, 0))
