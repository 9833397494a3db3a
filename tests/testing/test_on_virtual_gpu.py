"""The plugin's CUDA paths, run for real on the virtual GPU."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the virtual GPU needs Linux")


def test_gates_fixtures_and_memory_markers(pytester):
    pytester.makeconftest("""
        from torchkeel import virtual
        virtual.activate("l4", compute_values=True, device_count=2)
    """)
    pytester.makepyfile(
        test_it="""
        import pytest, torch
        kept = []

        @pytest.mark.no_tensor_leaks
        @pytest.mark.requires("cuda", "sm==89", "fp8", "cudnn_attention", "multi_gpu")
        def test_a_workspace_is_no_leak(device, tf32):
            a = torch.randn(64, 64, device=device) / 8
            assert a.device == device
            tf32.assert_close(a @ a, (a.double() @ a.double()).float())

        @pytest.mark.max_tensor_memory("10MiB")
        def test_over_budget():
            torch.empty(3 << 20, device="cuda:1")

        @pytest.mark.no_tensor_leaks(device="cuda")
        def test_leak():
            kept.extend([torch.ones(1 << 20), torch.ones(1024, device="cuda")])
        """
    )
    result = pytester.runpytest_subprocess("--require=cuda")
    result.assert_outcomes(passed=2, skipped=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*needed 12.0 MiB on cuda:1*",
            "*12.0 MiB*test_it.py:13 in test_over_budget*",
            "*4.00 KiB that the test allocated on cuda:0*",
            "*4.00 KiB*test_it.py:17 in test_leak*",
        ]
    )
