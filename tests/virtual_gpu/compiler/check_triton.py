"""Users' own Triton kernels, in a plan and with computed values."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.tools.tensor_descriptor import TensorDescriptor
from virtual_session import GPU

from torchkeel.base.errors import UnsupportedError
from torchkeel.virtual_gpu.compiler.pointers import accesses

planning = pytest.mark.skipif(GPU.compute_values, reason="needs a plan")
computing = pytest.mark.skipif(not GPU.compute_values, reason="needs values")


@triton.jit
def doubled(pointer, mask):
    return 2 * tl.load(pointer, mask=mask)


@triton.jit
def add_double(source, target, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    tl.atomic_add(target + offsets, doubled(source + offsets, inside), mask=inside)


tuned = triton.autotune(
    [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})],
    key=["size"],
    restore_value=["target"],
    cache_results=True,
)(add_double)
guessed = triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["size"])})(
    add_double
)


def double(source, kernel=add_double, **options):
    target, size = torch.zeros_like(source), source.numel()
    kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](source, target, size, **options)
    return target


@triton.jit
def put(pointer, value):
    tl.store(pointer, value)


@triton.jit
def scatter(table, labels, rows, unused):
    row = table + tl.load(labels)
    for _ in range(rows):
        put(value=1.0, pointer=row)
        row += 8


@triton.jit
def copy_block(source, target):
    target.store([0, 0], source.load([0, 0]))


def test_a_kernel_writes_only_what_its_stores_point_into():
    found = accesses(scatter.fn)
    assert (found.loaded, found.stored) == ({"labels"}, {"table"})
    found = accesses(copy_block.fn)
    assert (found.loaded, found.stored) == ({"source"}, {"target"})


@planning
def test_a_launch_is_an_event_and_its_outputs_become_unknown(gpu, launches):
    source = torch.ones(100, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        target = double(source, BLOCK=32, num_warps=2)
    [launch] = launches
    assert (launch.name, launch.grid, launch.stream) == ("add_double", (4,), side.stream_id)
    assert (launch.writes, len(launch.reads)) == ([(100,)], 2)
    assert gpu.holds_invented_values(target)
    assert not gpu.holds_invented_values(source)


@planning
def test_tensor_descriptors_are_followed(gpu):
    source, target = torch.ones(16, 16, device="cuda"), torch.ones(16, 16, device="cuda")
    copy_block[(1,)](*(TensorDescriptor.from_tensor(each, [16, 16]) for each in (source, target)))
    assert [gpu.holds_invented_values(each) for each in (source, target)] == [False, True]


@planning
def test_autotuning_takes_its_memory_once(peak):
    source = torch.ones(1 << 20, device="cuda")
    # The result, the copy that restores it, and the buffer that flushes the L2 cache.
    assert peak(double, source, tuned) == 2 * source.nbytes + (256 << 20)
    assert peak(double, source, tuned) == source.nbytes


def test_the_driver_answers_from_the_profile():
    driver = triton.runtime.driver.active
    assert driver.get_current_target().arch == 80
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 108


def test_mistakes_fail_as_on_a_gpu():
    with pytest.raises(ValueError, match="cpu tensor"):
        double(torch.ones(4), BLOCK=4)
    with pytest.raises(TypeError, match="BLOCK"):
        add_double[(1,)](None, None, 4)


def test_machine_code_is_refused(gpu):
    x = torch.ones(4, device="cuda")
    with pytest.raises(UnsupportedError, match="machine code"):
        add_double.warmup(x, x, 4, BLOCK=4, grid=(1,)).asm["ptx"]


@planning
@pytest.mark.parametrize("kernel", [tuned, guessed])
def test_a_kernel_inside_compiled_code(gpu, launches, kernel):
    compiled = torch.compile(lambda x: double(x.sin(), kernel).cos(), fullgraph=True)
    assert gpu.holds_invented_values(compiled(torch.ones(128, device="cuda")))
    [launch] = [each for each in launches if each.name.startswith("add_double")]
    assert launch.writes == [(128,)]


@planning
def test_a_kernel_in_compiled_code_keeps_the_inputs_that_it_only_reads(gpu, peak):
    source = torch.ones(1 << 16, device="cuda")
    compiled = torch.compile(lambda x: double(x, BLOCK=32), fullgraph=True)
    compiled(source)
    assert peak(compiled, source) == source.nbytes  # a changed input would have been copied
    assert not gpu.holds_invented_values(source)


@computing
@settings(max_examples=5, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 100))
def test_the_interpreter_computes_values(size):
    source = torch.arange(float(size), device="cuda")
    for result in (double(source, BLOCK=16), double(source, tuned), double(source, guessed)):
        assert result.tolist() == [2.0 * each for each in range(size)]


@computing
def test_compiled_code_computes_values_eagerly():
    compiled = torch.compile(lambda x: double(x, BLOCK=16) + 1)
    assert compiled(torch.ones(2, device="cuda")).tolist() == [3, 3]


@computing
def test_what_the_interpreter_would_get_wrong_is_refused(gpu):
    with pytest.raises(UnsupportedError, match=r"add_double.*no bf16 arithmetic"):
        double(torch.ones(4, device="cuda", dtype=torch.bfloat16), BLOCK=4)


@planning
def test_only_the_first_axis_of_a_grid_may_exceed_65535():
    x = torch.ones(32, device="cuda")
    add_double[65_536, 65_535, 65_535](x, x, 32, BLOCK=32)
    with pytest.raises(RuntimeError, match=r"Triton Error \[CUDA\]: invalid argument"):
        add_double[1, 1, 65_536](x, x, 32, BLOCK=32)
