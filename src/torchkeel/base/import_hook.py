"""Runs our code at the moment a program imports a module, so that we never import it first."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow the start of every program
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once module `name` has been imported, or now if it already is."""
    if sys.modules.get(name) is not None:
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, after=callback))


def before_import(name: str, callback: Callable[[], object]) -> None:
    """Call `callback` just before module `name` is loaded: for an extension, before its dlopen."""
    sys.meta_path.insert(0, _Finder(name, before=callback))


class _Finder:
    """Waits for a real import: libraries often call `find_spec` only to see what is installed."""

    def __init__(
        self,
        name: str,
        before: Callable[[], object] = lambda: None,
        after: Callable[[], object] = lambda: None,
    ) -> None:
        self.name, self.before, self.after = name, before, after
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        from importlib.util import find_spec

        self._searching = True  # the other finders do the work, and may ask us again
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(self, spec.loader)  # type: ignore[assignment]
        return spec

    def retire(self) -> bool:
        waiting = self in sys.meta_path
        # A new list, since another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        return waiting


class _Loader:
    def __init__(self, finder: _Finder, loader: Any) -> None:
        self._finder, self._loader = finder, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        self._finder.before()
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder.retire():
            self._finder.after()
