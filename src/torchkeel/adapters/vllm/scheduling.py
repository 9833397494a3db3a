"""Runs vLLM's own scheduler, with its cache, chunked prompts and preemption, without the model."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from torchkeel.adapters.vllm.step_times import StepTimes
from torchkeel.base.sizes import MAX_SIZE
from torchkeel.serving.load import Step, run_load
from torchkeel.serving.result import Load
from torchkeel.serving.workload import Arrival, Workload
from torchkeel.virtual_gpu import VirtualGpu

# Assumed, for want of public measurements: vLLM's Python for a step, and for each request in it.
_STEP_SECONDS, _REQUEST_SECONDS = 1e-3, 10e-6
_SMALLEST_CHUNK = 16  # the default of vLLM's benchmark


def plan_load(gpu: VirtualGpu, core: Any, workload: Workload, *, is_old: bool) -> Load | None:
    config, model = core.vllm_config, core.vllm_config.model_config
    if not gpu.clock:
        why = "the card's profile has no rates"
    elif config.speculative_config:
        why = "the speed of speculative decoding depends on how many guesses are right"
    elif model.runner_type != "generate" or model.is_encoder_decoder:
        why = "only models that continue a prompt are timed"
    else:
        try:
            with _without_memory_limit(gpu):
                if load := run_load(workload, _Engine(gpu, core, is_old)):
                    return load
            why = f"each is longer than the server's limit of {model.max_model_len:,} tokens"
        except Exception as error:  # the server has started all the same
            why = f"torchkeel can't time this model ({error!r:.200})"
        finally:
            _clear(core.scheduler)
    gpu.findings.note("no_load", f"The requests were not run, because {why}.")
    return None


@contextlib.contextmanager
def _without_memory_limit(gpu: VirtualGpu) -> Iterator[None]:
    """The trial batches that are timed take scratch memory that no real step does."""
    allocator = gpu.memory.allocators[torch.cuda.current_device()]
    capacity, limit = allocator.native.driver.capacity, allocator.native.limit
    allocator.set_capacity(MAX_SIZE)
    allocator.native.limit = None
    try:
        yield
    finally:
        torch.cuda.empty_cache()
        allocator.set_capacity(capacity)
        allocator.native.limit = limit


def _clear(scheduler: Any) -> None:
    """A script may go on to use the engine."""
    from vllm.v1.request import RequestStatus

    scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    scheduler.reset_prefix_cache()


class _Engine:
    def __init__(self, gpu: VirtualGpu, core: Any, is_old: bool) -> None:
        from vllm import SamplingParams
        from vllm.v1.outputs import ModelRunnerOutput
        from vllm.v1.request import Request

        self.max_length: int = core.vllm_config.model_config.max_model_len
        self.steps_in_flight: int = core.batch_queue_size
        self.preemptions = 0
        self._scheduler, self._is_old, self._output = core.scheduler, is_old, ModelRunnerOutput
        self._request = functools.partial(Request, block_hasher=core.request_block_hasher)
        self._sampling = functools.partial(SamplingParams, ignore_eos=True)
        runner = core.model_executor.driver_worker.worker.model_runner
        self._times = StepTimes(gpu, runner, core.vllm_config, is_old=is_old)
        self._new_tokens = itertools.count(1)
        self._chunk_tokens: dict[int, int] = defaultdict(self._new_tokens.__next__)

    def submit(self, number: int, request: Arrival) -> None:
        """The scheduler only compares tokens, so a prompt repeats one for each of its chunks."""
        length, size, tokens = request.prompt_tokens, _SMALLEST_CHUNK, []
        while request.chunks and size * len(request.chunks) < length:
            size *= 2
        for chunk in request.chunks:
            tokens += [self._chunk_tokens[chunk]] * size
        tokens = (tokens or [next(self._new_tokens)] * length)[:length]
        sampling = self._sampling(max_tokens=request.output_tokens)
        self._scheduler.add_request(self._request(str(number), tokens, sampling, None))

    def schedule(self) -> Step | None:
        if not self._scheduler.has_requests():
            return None
        scheduled = self._scheduler.schedule()
        self.preemptions += len(scheduled.preempted_req_ids or ())
        spans, answers = [], []
        for name, new in scheduled.num_scheduled_tokens.items():
            request = self._scheduler.requests[name]
            spans.append((new, request.num_computed_tokens))
            answers.append([] if request.is_prefill_chunk else [0])
        finish = functools.partial(self._finish, scheduled, answers)
        if not spans:
            return Step(0, 0, finish)
        card_seconds = self._times.seconds(spans, sum(map(len, answers)))
        return Step(_STEP_SECONDS + _REQUEST_SECONDS * len(spans), card_seconds, finish)

    def _finish(self, scheduled: Any, answers: list[list[int]]) -> list[tuple[int, bool]]:
        names = list(scheduled.num_scheduled_tokens)
        fields: dict[str, Any] = {"req_ids": names, "sampled_token_ids": answers}
        if self._is_old:
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        by_client = self._scheduler.update_from_output(scheduled, self._output(**fields))
        outputs = (each for client in by_client.values() for each in client.outputs)
        return [(int(each.request_id), each.finished) for each in outputs if each.new_token_ids]
