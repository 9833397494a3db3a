"""Whole programs behave on the heap as they do without it."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchkeel
from memory import MiB, status_bytes, tensor
from processes import TORCHKEEL, execute, python

FIXTURES = Path(__file__).parents[1] / "fixtures"
forks_with_threads = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")


def test_results_are_bit_identical():
    stock = execute(sys.executable, FIXTURES / "digest_results.py")
    ours = execute(TORCHKEEL, "run", FIXTURES / "digest_results.py")
    assert (stock.returncode, ours.returncode) == (0, 0), stock.stderr + ours.stderr
    assert ours.stdout == stock.stdout
    assert len(ours.stdout.splitlines()) == 6
    assert "peak allocated" in ours.stderr


@forks_with_threads
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_data_loader_workers(heap, method):
    data = torch.randn(64, 20_000)
    loader = DataLoader(TensorDataset(data), 8, num_workers=1, multiprocessing_context=method)
    assert torch.equal(torch.cat([batch for (batch,) in loader]), data)


def in_forked_child(check):
    child = os.fork()
    if child == 0:
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


@forks_with_threads
def test_forking_while_other_threads_allocate(heap):
    done = threading.Event()

    def churn(size):
        while not done.is_set():
            torch.empty(size)
            torchkeel.empty_cache()

    torchkeel.record_memory_history(max_entries=100)
    threads = [threading.Thread(target=churn, args=(size,)) for size in (16, MiB)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(40):
            assert in_forked_child(lambda: torch.empty(16).numel() < torch.empty(MiB).numel())
    finally:
        done.set()
        for thread in threads:
            thread.join()


@forks_with_threads
def test_a_child_gets_live_tensors_and_the_parent_keeps_its_cache(heap):
    import resource

    live = tensor(3 * MiB)
    tensor(256 * MiB)
    reserved = torchkeel.memory_reserved()
    assert in_forked_child(
        lambda: live.numpy().all() and torchkeel.memory_reserved() < reserved - 250 * MiB
    )
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    reused = tensor(256 * MiB)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 5000  # of 65,536 pages
    assert in_forked_child(lambda: reused.numpy().all())


def test_exit_while_daemon_threads_hold_tensors_and_record():
    result = python("""
        import atexit, threading, torch, torchkeel
        torchkeel.record_memory_history()
        kept = [torch.ones(n) for n in (4, 40_000, 4_000_000)] + [torch.ones(9, 9).to_mkldnn()]
        kept.append(kept)
        local = threading.local()

        def hold():
            local.tensor = torch.ones(1000)
            holding.set()
            threading.Event().wait()

        holding = threading.Event()
        threading.Thread(target=hold, daemon=True).start()
        holding.wait()
        atexit.register(lambda: print(int(torch.ones(5).sum())))
    """)
    assert (result.stdout, result.stderr) == ("5\n", "")


def test_address_space_and_data_limits_refuse_only_what_does_not_fit():
    python("""
        import resource, pytest, torch, torchkeel
        from torchkeel.hardware.host_memory import Path, read_counter

        torch.set_num_threads(1)
        torchkeel.install()
        empty = lambda mebibytes: torch.empty(mebibytes << 20, dtype=torch.uint8)
        for limit, counter in [(resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")]:
            torchkeel.empty_cache()
            used = read_counter(Path("/proc/self/status"), counter) << 10
            resource.setrlimit(limit, (used + (512 << 20), -1))
            empty(400)
            survivor = empty(3)
            empty(420).fill_(1)  # needs the first one's room
            with pytest.raises(torch.OutOfMemoryError, match="operating system refused.*ulimit"):
                empty(600)
            bytearray(400 << 20)  # the rest of the program gets it back, too
            del survivor
            resource.setrlimit(limit, (-1, -1))
        assert torchkeel.memory_allocated() == 0
    """)


def test_a_tensor_larger_than_the_machine_is_refused(heap):
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "1":
        pytest.skip("this kernel grants everything, to stock PyTorch too")
    size_before = status_bytes("VmSize")
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 16\.00 TiB"):
        torch.empty(2**44, dtype=torch.uint8)
    assert status_bytes("VmSize") < size_before + 1024 * MiB


def test_the_documented_bound_on_onednn_caches_holds_memory_outside_the_heap_down():
    program = """
        import torch, torchkeel
        from torchkeel.launch.usage import measure_usage
        torchkeel.install()
        weight = torch.ones(8, 8, 3, 3)
        def outside_after(sizes):
            for size in sizes:
                torch.conv2d(torch.ones(2, 8, 8 + size // 20, 8 + size % 20), weight)
            torchkeel.empty_cache()
            return measure_usage(None)["outside_heap_bytes"]
        print(-outside_after(range(70)) + outside_after(range(70, 500)))
    """
    bound = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
    assert int(python(program, env=bound).stdout) < int(python(program).stdout) / 2


def test_a_daemon_thread_may_be_inside_the_heap_at_exit():
    python("""
        import threading, time, torch, torchkeel
        torchkeel.install()

        def empty_for_ever():
            while True:
                torch.cpu.empty_cache()

        threading.Thread(target=empty_for_ever, daemon=True).start()
        time.sleep(0.05)
    """)
