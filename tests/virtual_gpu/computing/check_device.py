"""`torch.cuda` and `torch.accelerator` answer as two A100s would."""

import multiprocessing
import threading

import pytest
import torch

from torchkeel.base.errors import UnsupportedError

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_cache():
    torch.cuda.init()
    torch.cuda.empty_cache()


def take(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def test_properties_come_from_the_profile(gpu):
    card = torch.cuda.get_device_properties(1)
    assert (card.name, card.total_memory) == (gpu.profile.product, gpu.profile.total_memory)
    assert torch.cuda.get_device_capability() == (8, 0)
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.accelerator.current_accelerator(check_available=True).type == "cuda"
    assert torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.backends.cudnn.version() > 90000
    assert torch.version.cuda
    assert "virtual GPU" in torch.__config__.show()


def test_each_device_has_its_own_memory():
    before = [torch.cuda.memory_allocated(index) for index in range(2)]
    with torch.cuda.device(1):
        assert torch.accelerator.current_device_index() == 1
        held = take(MIB)
    doubled = held * 2
    assert torch.cuda.current_device() == 0
    assert doubled.device.index == 1
    assert [torch.cuda.memory_allocated(i) - before[i] for i in range(2)] == [0, 2 * MIB]
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        take(1, "cuda:2")


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "operation", [torch.add, torch.mm, torch.equal, torch.nn.functional.linear]
)
def test_mixing_devices_fails(operation, other):
    with pytest.raises(RuntimeError, match="same device"):
        operation(torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device=other))


def test_what_may_cross_devices_does():
    x = torch.arange(3.0, device="cuda")
    assert (x * torch.tensor(2.0))[torch.tensor([2])].to("cuda:1").item() == 4
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        x.numpy()


def test_a_freed_block_is_cached_and_reused():
    reserved = torch.cuda.memory_reserved()
    held = take(30 * MIB)
    address = held.data_ptr()
    assert address in [segment["address"] for segment in torch.cuda.memory_snapshot()]
    del held
    assert torch.accelerator.memory_reserved() == reserved + 30 * MIB
    assert take(30 * MIB).data_ptr() == address
    free, total = torch.cuda.mem_get_info()
    assert total - free == reserved + 30 * MIB
    torch.accelerator.empty_cache()
    assert torch.cuda.memory_reserved() == reserved


def test_the_whole_runs_peak_survives_a_reset(gpu):
    take(900 * MIB)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() < 900 * MIB <= gpu.peak_allocated()


def test_running_out_raises_at_the_line_and_leaks_nothing(gpu):
    x = torch.empty(1 << 16, 8, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction(0.1)
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 16\.00 GiB") as caught:
            x @ x.T
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    (overflow,) = gpu.overflows
    assert (overflow.line.filename, overflow.line.line) == (__file__, caught.tb.tb_lineno)
    assert not overflow.rests_on_guess
    assert torch.cuda.memory_allocated() == before


def test_a_block_used_by_another_stream_is_freed_later():
    side, held = torch.cuda.Stream(priority=-1), take(30 * MIB)
    held.record_stream(side)
    del held
    stats = torch.cuda.memory_stats()
    assert stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"] == 30 * MIB
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        take(30 * MIB)
    assert (side.priority, torch.cuda.current_stream()) == (-1, torch.cuda.default_stream())
    streams = [s["stream"] for s in torch.cuda.memory_snapshot() if s["total_size"] == 30 * MIB]
    assert sorted(streams) == [0, side.cuda_stream]


def test_events_order_and_time():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side = torch.cuda.Stream()
    start.record()
    side.wait_event(start)
    torch.cuda.current_stream().wait_stream(side)
    side.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert end.query()
    assert side.query()
    assert start.elapsed_time(end) > 0


def test_history_holds_the_programs_frames_even_in_backward():
    x = torch.ones(1000, device="cuda", requires_grad=True)
    loss = x.exp().sum()
    torch.cuda.memory._record_memory_history(max_entries=100)
    loss.backward()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    (event,) = [e for e in trace if e["action"] == "alloc" and e["addr"] == x.grad.data_ptr()]
    assert __file__ in [frame["filename"] for frame in event["frames"]]
    assert torch.cuda.memory._snapshot()["device_traces"] == [[], []]


def test_a_private_pool_keeps_its_own_segments():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        held = take(30 * MIB)
    assert [segment["address"] for segment in pool.snapshot()] == [held.data_ptr()]


def test_storages_are_made_and_resized_on_the_gpu():
    before = torch.cuda.memory_allocated()
    storage = torch.UntypedStorage(1024, device="cuda").fill_(7)
    assert storage.resize_(2048)[1023] == 7
    assert torch.cuda.memory_allocated() == before + 2048
    storage.resize_(0)
    assert torch.cuda.memory_allocated() == before


def test_legacy_tensor_types():
    made = torch.cuda.LongTensor([1, 2]).type(torch.cuda.FloatTensor)
    assert isinstance(made, torch.cuda.FloatTensor)
    assert made.tolist() == [1, 2]


def test_data_parallel_spreads_a_batch_over_both_devices():
    layer = torch.nn.Linear(2, 1).cuda()
    seen = set()
    layer.register_forward_hook(lambda module, inputs, output: seen.add(output.device.index))
    torch.nn.DataParallel(layer)(torch.ones(6, 2)).sum().backward()
    assert (seen, layer.weight.grad.tolist()) == ({0, 1}, [[6, 6]])


def test_threads_share_the_allocator():
    before, totals = torch.cuda.memory_allocated(), []

    def work():
        totals.append(sum(torch.ones(size, device="cuda").sum().item() for size in range(100)))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [4950] * 4
    assert torch.cuda.memory_allocated() == before


def test_a_forked_child_cannot_use_the_gpu():
    def child():
        with pytest.raises(RuntimeError, match="forked subprocess"):
            torch.cuda.current_device()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.cuda.CUDAGraph().raw_cuda_graph(),
        torch.cuda.temperature,
        lambda: torch.eye(2, device="cuda").to_sparse(),
        lambda: torch.eye(2).to_sparse().cuda() * 2,
        lambda: torch.nested.nested_tensor([take(1), take(2)]).unbind(),
        lambda: multiprocessing.reduction.ForkingPickler.dumps(take(1)),
    ],
    ids=["graph", "nvml", "to sparse", "sparse arithmetic", "nested", "to another process"],
)
def test_what_is_not_modelled_is_refused_with_the_line(call, gpu):
    with pytest.raises(UnsupportedError, match=rf"the virtual GPU can't run .*\(at {__file__}:"):
        call()
    assert [each.raised for each in gpu.unsupported] == [True]


def test_a_cuda_only_custom_operator_written_in_python_runs():
    @torch.library.custom_op("checks::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert twice(torch.ones(1, device="cuda")).item() == 2
