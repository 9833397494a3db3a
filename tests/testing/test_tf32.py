import asyncio
import unittest

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from processes import python
from torchkeel import testing
from torchkeel.testing import _torch

pytestmark = pytest.mark.filterwarnings("ignore:Please use the new API settings")

backends = torch.backends
OPERATIONS = [("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")]
SETTINGS = [("generic", "all"), ("cuda", "all"), *OPERATIONS, ("mkldnn", "matmul")]
OLD_READERS = [
    lambda: backends.cuda.matmul.allow_tf32,
    lambda: backends.cudnn.allow_tf32,
    torch.get_float32_matmul_precision,
]
CHANGES = st.one_of(
    st.tuples(
        st.just(_torch.set_fp32_precision),
        st.sampled_from(SETTINGS),
        st.sampled_from(["none", "ieee", "tf32"]),
    ),
    st.tuples(
        st.just(setattr),
        st.sampled_from([backends.cuda.matmul, backends.cudnn]),
        st.just("allow_tf32"),
        st.booleans(),
    ),
    st.tuples(
        st.just(torch.set_float32_matmul_precision), st.sampled_from(["highest", "high", "medium"])
    ),
)


def read(reader):
    try:
        return reader()
    except RuntimeError:
        return "raises"


def observe():
    return [*map(read, OLD_READERS), *map(_torch.fp32_precision, SETTINGS)]


def state_and_its_inheritance():
    """What shows now, and what would show if the program changed the top setting."""
    top, seen = backends.fp32_precision, [observe()]
    for precision in ("ieee", "tf32", "none", top):
        backends.fp32_precision = precision
        seen.append(observe())
    return seen


def tf32_is_on():
    return backends.cuda.matmul.allow_tf32


@given(st.lists(CHANGES, max_size=6), st.booleans())
def test_both_apis_work_inside_and_any_state_is_restored_after_an_exception(changes, on):
    with testing.tf32_off():  # so that the changes stay in this test
        for change, *arguments in changes:
            change(*arguments)
        before = state_and_its_inheritance()
        with pytest.raises(KeyError), (testing.tf32_enabled if on else testing.tf32_off)():  # noqa: PT012
            assert [reader() for reader in OLD_READERS] == [on, on, "high" if on else "highest"]
            assert backends.cuda.matmul.fp32_precision == ("tf32" if on else "ieee")
            assert backends.cudnn.conv.fp32_precision == ("tf32" if on else "ieee")
            assert backends.cudnn.rnn.fp32_precision == ("tf32" if on else "ieee")
            assert backends.mkldnn.matmul.fp32_precision == "ieee"
            raise KeyError
        assert state_and_its_inheritance() == before


def test_a_fresh_process_with_frozen_flags_is_left_as_it_was_and_not_warned():
    python("""
        import warnings, torch
        from torchkeel.testing import tf32_enabled
        warnings.simplefilter("error")
        torch.backends.fp32_precision = "ieee"
        torch.backends.disable_global_flags()  # as importing torch.testing._internal does
        def observe():
            cudnn = torch.backends.cudnn
            parts = (torch.backends, torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
            return [part.fp32_precision for part in parts]
        before = observe()
        with tf32_enabled():
            assert observe() == ["ieee", "tf32", "tf32", "tf32"]
        assert observe() == before
    """)


def test_the_private_xpu_switch_exists():
    assert callable(torch._C._set_onednn_allow_tf32)


def test_with_tf32_off_covers_plain_and_async_tests():
    async def asynchronous():
        return tf32_is_on()

    with testing.tf32_enabled():
        assert testing.with_tf32_off(tf32_is_on)() is False
        assert asyncio.run(testing.with_tf32_off(asynchronous)()) is False
        assert tf32_is_on()


@pytest.mark.parametrize(
    ("profile", "arguments", "runs"),
    [
        ("a100-40gb", {}, [(False, 0), (True, 0.005)]),
        ("a100-40gb", {"device": "cuda", "dtype": torch.complex64}, [(False, 0), (True, 0.005)]),
        ("a100-40gb", {"dtype": torch.float64}, [(False, 0)]),
        ("a100-40gb", {"device": "cpu"}, [(False, 0)]),
        ("t4", {}, [(False, 0)]),
    ],
)
def test_the_decorator_runs_both_ways_only_where_they_differ(machine, profile, arguments, runs):
    machine(profile)
    seen = []

    class Case(unittest.TestCase):
        precision = 0

        @testing.tf32_on_and_off(0.005)
        def check(self, device=None, dtype=None):
            seen.append((tf32_is_on(), self.precision))

    case = Case()
    case.check(**arguments)
    assert seen == runs
    assert case.precision == 0


def test_unittest_names_the_mode_that_failed(machine):
    machine("h100")

    class Case(unittest.TestCase):
        @testing.tf32_on_and_off()
        def test_it(self):
            assert not tf32_is_on()

    result = unittest.TestResult()
    Case("test_it").run(result)
    [(failed, _)] = result.failures
    assert failed.id().endswith("(tf32='on')")


def test_the_fixture_gives_each_mode_its_id_and_tolerance(run, machine):
    machine("h100")
    result = run("""
        import pytest, torch
        from torchkeel.testing import tf32_on_and_off

        def test_rough(tf32):
            assert torch.backends.cudnn.allow_tf32 == tf32.enabled
            tf32.assert_close(torch.tensor(1.001), torch.tensor(1.0))

        @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
        def test_where(tf32, device, dtype):
            assert not tf32.enabled or (device.type, dtype) == ("cuda", torch.float32)

        @tf32_on_and_off()
        def test_decorated(): pass
    """)
    result.assert_outcomes(failed=1, passed=8, skipped=3)
    for line in ("FAILED *rough[[]tf32_off]*", "PASSED *decorated[[]tf32_on]"):
        result.stdout.fnmatch_lines([line])
    assert not tf32_is_on()
