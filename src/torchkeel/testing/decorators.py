"""Gates for unittest. They are read when a module is imported, and answered when its tests run."""

import sys
import unittest
from collections.abc import Callable
from typing import Any, TypeVar

from torchkeel.hardware.gates import Gate
from torchkeel.testing.devices import explain, parse_gates, unmet

Test = TypeVar("Test", bound=Callable[..., Any])


class _Deferred:
    """A flag that is decided when unittest looks at it, just before the test's setUp."""

    def __init__(self, decide: Callable[[], object]) -> None:
        self._decide = decide

    def __bool__(self) -> bool:
        return bool(self._decide())


def requires(*gates: str, emulated: bool = False) -> Callable[[Test], Test]:
    """Skip a test, or a class of tests, unless all the gates hold."""
    parsed = parse_gates(gates)

    def decorate(test: Test) -> Test:
        if isinstance(test, type):
            _skip_class(test, parsed, emulated)
        else:
            _skip_method(test, parsed, emulated)
        return with_mark(test, "requires", *gates, emulated=emulated)

    return decorate


def xfail_on(*gates: str) -> Callable[[Test], Test]:
    """Expect a test of a `unittest.TestCase`, or all of them, to fail where all the gates hold."""
    parsed = parse_gates(gates)

    def decorate(test: Any) -> Any:
        earlier = getattr(test, "__unittest_expecting_failure__", False)
        test.__unittest_expecting_failure__ = _Deferred(lambda: earlier or not unmet(parsed))
        return test

    return decorate


def under_plugin() -> bool:
    return "torchkeel.testing.plugin" in sys.modules


def with_mark(test: Test, name: str, *arguments: object, **options: object) -> Test:
    """Add a pytest marker, if pytest is running with our plugin."""
    if under_plugin():
        import pytest

        getattr(pytest.mark, name).with_args(*arguments, **options)(test)
    return test


def _skip_method(test: Any, gates: list[Gate], emulated: bool) -> None:
    earlier = getattr(test, "__unittest_skip__", False)

    def decide() -> bool:
        if earlier:
            return True
        if missing := unmet(gates, emulated=emulated):
            test.__unittest_skip_why__ = explain(missing)
        return bool(missing)

    test.__unittest_skip__ = _Deferred(decide)
    # An outer decorator copies these attributes now, and so never sees the fuller reason.
    vars(test).setdefault("__unittest_skip_why__", f"requires {', '.join(g.text for g in gates)}")


def _skip_class(case: Any, gates: list[Gate], emulated: bool) -> None:
    # Not a deferred flag: pytest would look at that of a class while it collects.
    if not issubclass(case, unittest.TestCase):
        return
    own = vars(case).get("setUpClass")

    def set_up_class(cls: Any) -> None:
        if missing := unmet(gates, emulated=emulated):
            raise unittest.SkipTest(explain(missing))
        (own.__get__(None, cls) if own else super(case, cls).setUpClass)()

    case.setUpClass = classmethod(set_up_class)
