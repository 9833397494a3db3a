"""Runs tests with TF32 off, on, or both ways, for matrix products, convolutions and RNNs."""

import contextlib
import functools
import inspect
import unittest
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from torchkeel.testing.decorators import under_plugin, with_mark
from torchkeel.testing.devices import capabilities
from torchkeel.testing.precision import tf32_allowed

Test = TypeVar("Test", bound=Callable[..., Any])


@dataclass(frozen=True)
class Tf32Mode:
    """One of the two runs of a test that uses the `tf32` fixture."""

    enabled: bool

    def assert_close(
        self, actual: Any, expected: Any, *, tf32_precision: float = 5e-3, **options: Any
    ) -> None:
        """`torch.testing.assert_close`, whose tolerances are at least `tf32_precision` under TF32.

        TF32 keeps 10 bits of each factor, so every product may be off by one part in a thousand.
        """
        if self.enabled:
            for name in ("rtol", "atol"):
                options[name] = max(options.get(name) or 0, tf32_precision)
        torch.testing.assert_close(actual, expected, **options)


def tf32_off() -> contextlib.AbstractContextManager[None]:
    """Compute float32 in full precision."""
    return tf32_allowed(False)


def tf32_enabled() -> contextlib.AbstractContextManager[None]:
    """Let GPUs compute float32 as TF32."""
    return tf32_allowed(True)


@contextlib.contextmanager
def tf32_on(self: Any = None, tf32_precision: float = 1e-5) -> Iterator[None]:
    """`tf32_enabled`, with the `precision` of the test case `self` set to `tf32_precision`."""
    with contextlib.ExitStack() as stack:
        if self is not None:
            if hasattr(self, "precision"):
                stack.callback(setattr, self, "precision", self.precision)
            else:
                stack.callback(delattr, self, "precision")
            self.precision = tf32_precision
        with tf32_enabled():
            yield


def with_tf32_off(f: Test) -> Test:
    """Run a test under `tf32_off`."""
    if inspect.iscoroutinefunction(f):

        @functools.wraps(f)
        async def run_async(*arguments: Any, **options: Any) -> Any:
            with tf32_off():
                return await f(*arguments, **options)

        return cast(Test, run_async)

    @functools.wraps(f)
    def run(*arguments: Any, **options: Any) -> Any:
        with tf32_off():
            return f(*arguments, **options)

    return cast(Test, run)


def tf32_on_and_off(
    tf32_precision: float = 1e-5, *, only_if: bool = True
) -> Callable[[Test], Test]:
    """Run a test under `tf32_off` and under `tf32_on`, or just once where TF32 changes nothing.

    The runs are subtests of a `unittest.TestCase`, and separate tests for a pytest function.
    """
    if callable(tf32_precision):
        raise TypeError("write @tf32_on_and_off(), with parentheses")

    def decorate(test: Test) -> Test:
        signature = inspect.signature(test)
        if not only_if:
            return test
        if under_plugin() and "self" not in signature.parameters:
            return with_mark(test, "usefixtures", "tf32")
        if inspect.iscoroutinefunction(test):
            raise TypeError("tf32_on_and_off can't repeat an async method; use the tf32 fixture")

        @functools.wraps(test)
        def run(*arguments: Any, **options: Any) -> None:
            named = signature.bind_partial(*arguments, **options).arguments
            if why_tf32_changes_nothing(named):
                test(*arguments, **options)
                return
            case = named.get("self")
            with _subtest(case, tf32="off"), tf32_off():
                test(*arguments, **options)
            with _subtest(case, tf32="on"), tf32_on(case, tf32_precision):
                test(*arguments, **options)

        return cast(Test, run)

    return decorate


def why_tf32_changes_nothing(arguments: Mapping[str, Any]) -> str | None:
    """Judge by a test's `device` and `dtype`, where it has them."""
    dtype, device = arguments.get("dtype"), arguments.get("device")
    if isinstance(dtype, torch.dtype) and dtype not in (torch.float32, torch.complex64):
        return f"TF32 doesn't apply to {dtype}"
    found = capabilities(device if isinstance(device, str | torch.device) else None).check("tf32")
    return None if found else found.reason


def _subtest(case: object, **label: str) -> contextlib.AbstractContextManager[None]:
    if isinstance(case, unittest.TestCase):
        return case.subTest(**label)
    return contextlib.nullcontext()
