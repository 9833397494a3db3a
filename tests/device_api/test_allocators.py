from pathlib import Path

import pytest

import torchkeel
from processes import TORCHKEEL, execute, python

TESTS = Path(__file__).parents[1]


@pytest.fixture
def library(compile_c):
    return compile_c("tests/fixtures/allocators.c")


@pytest.mark.parametrize(
    ("source", "functions", "options"),
    [
        (None, None, []),
        ("tests/fixtures/allocators.c", "checked_alloc:checked_free", []),
        ("tests/fixtures/allocators.c", "checked_alloc:checked_free", ["--cache-allocator"]),
        ("examples/file_backed_allocator.c", "file_alloc:file_free", []),
    ],
    ids=["built-in", "plug-in", "cached plug-in", "file-backed example"],
)
def test_every_back_end_conforms(compile_c, tmp_path, source, functions, options):
    if source:
        options = ["--allocator", f"{compile_c(source)}:{functions}", *options]
    suite = TESTS / "fixtures" / "conformance.py"
    result = execute(TORCHKEEL, "run", *options, suite, env={"TENSOR_DIRECTORY": str(tmp_path)})
    assert result.returncode == 0, result.stderr
    assert "Ran 6 tests" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_process_is_whole_after_any_allocation_fails(library):
    allocator = f"{library}:checked_alloc:checked_free"
    program = TESTS / "fixtures" / "fail_each_allocation.py"
    result = execute(TORCHKEEL, "run", "--allocator", allocator, program, library)
    assert result.returncode == 0, result.stderr
    found = dict(line.rsplit(" ", 1) for line in result.stdout.splitlines())
    assert found["first compilation"] == "True"
    assert min(int(found["convolution"]), int(found["attention"])) > 50
    assert int(found["compiled"]) >= 3
    assert int(found["compiled bytes"]) >= 2 * 64 * 64 * 4, "Inductor's buffers are on the heap"


def test_changing_the_allocator(library):
    python(f"""
        import ctypes, pytest, torch, torchkeel
        from torchkeel import PluggableAllocator, change_current_allocator, get_current_allocator
        path = {str(library)!r}
        live_bytes = ctypes.c_long.in_dll(ctypes.CDLL(path), "live_bytes")
        from_before = torch.ones(10, 10).to_mkldnn()
        built_in = get_current_allocator()

        change_current_allocator(PluggableAllocator(path, "misaligned_alloc", "misaligned_free"))
        with pytest.raises(RuntimeError, match="not a multiple of 64") as raised:
            torch.ones(4)
        assert raised.type is RuntimeError and live_bytes.value == 0
        change_current_allocator(built_in)

        plugin = PluggableAllocator(path, "checked_alloc", "old_free", free_takes_device=False)
        torch.cpu.change_current_allocator(plugin)
        assert get_current_allocator() is plugin
        kept = torch.empty(1024)
        assert live_bytes.value == torchkeel.memory_reserved() == 4096
        with pytest.raises(RuntimeError, match="already served tensors"):
            change_current_allocator(built_in)
        del kept, from_before
        assert live_bytes.value == 0 and get_current_allocator() is plugin
    """)


def test_a_plugin_that_fails_in_an_openmp_region_does_not_end_the_process(library, compile_c):
    program = f"""
        import ctypes, pytest, torch, torchkeel
        torchkeel.install()
        region = ctypes.CDLL({str(compile_c("tests/fixtures/openmp_region.c", "-fopenmp"))!r})
        fail_from_call = ctypes.c_long.in_dll(ctypes.CDLL({str(library)!r}), "fail_from_call")
        made, fail_from_call.value = [], 0
        region.in_parallel_region(ctypes.CFUNCTYPE(None)(lambda: made.append(torch.ones(99))))
        fail_from_call.value = -1
        with pytest.raises(torch.OutOfMemoryError, match="inside an OpenMP region"):
            torch.ones(1)
        assert made.pop().sum() == 99 and torchkeel.memory_allocated() == 0
    """
    python(program, env={"TORCHKEEL_ALLOCATOR": f"{library}:checked_alloc:checked_free"})


def test_the_example_keeps_tensors_in_files(compile_c, tmp_path):
    allocator = f"{compile_c('examples/file_backed_allocator.c')}:file_alloc:file_free"
    program = f"""
        import os, pytest, torch, torchkeel
        torchkeel.install()
        kept = torch.ones(2**22)
        assert {str(tmp_path)!r} + "/tensor-" in open("/proc/self/maps").read()
        os.environ["TENSOR_DIRECTORY"] += "/missing"
        with pytest.raises(torch.OutOfMemoryError, match="pluggable allocator returned null"):
            kept + 1
    """
    result = python(program, env={"TORCHKEEL_ALLOCATOR": allocator, "TENSOR_DIRECTORY": tmp_path})
    assert "missing: No such file or directory" in result.stderr


def test_a_missing_library_or_function_is_named(library, heap):
    with pytest.raises(torchkeel.InputError, match=r"nowhere\.so.*No such file"):
        torchkeel.PluggableAllocator("/nowhere.so", "a", "b")
    with pytest.raises(torchkeel.InputError, match="no function 'checked_fre'"):
        torchkeel.PluggableAllocator(library, "checked_alloc", "checked_fre")
    with pytest.raises(TypeError, match="not str"):
        torchkeel.change_current_allocator("jemalloc")
