"""Cached files that one plan has prepared, and that later plans of the same planner start with."""

import contextlib
import os
import threading
from collections.abc import Iterable

from torchkeel.plan.guard.changes import ancestors
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.store import Store


class Prepared:
    def __init__(self) -> None:
        self._store: Store | None = None
        self._files: dict[str, str] = {}  # where the bytes of each path are
        self._lock = threading.Lock()

    def add(self, overlay: Overlay, paths: Iterable[str]) -> None:
        """The files join together, since some are of no use alone."""
        with self._lock:
            self._store, files = self._store or Store(), {}
            for place in map(overlay.view.find, paths):
                if place.real in overlay.store and os.path.isfile(place.real):
                    os.link(place.real, kept := self._store.new_path())
                    files[overlay.view.path_of(place.entry)] = kept
            self._files = files | self._files

    def show_in(self, overlay: Overlay) -> None:
        """They are like old files there, so a change makes a private copy."""
        with self._lock:
            files = dict(self._files)
        for path, real in files.items():
            with contextlib.suppress(OSError):
                for folder in reversed(list(ancestors(path))):
                    if not (place := overlay.view.find(folder)).mode:
                        os.mkdir(overlay.reserve(place))
                if not (place := overlay.view.find(path)).mode:
                    overlay.view.put(place, real)

    def close(self) -> None:
        if self._store:
            self._store.remove()
