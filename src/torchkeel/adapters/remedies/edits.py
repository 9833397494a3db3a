"""The things that a user may be told to write. Each says what, and has the same effect in a trial.

Python that is shown is the very text that is run. In it, `$it` stands for the object concerned.
"""

import contextlib
import inspect
import os
import pkgutil
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchkeel.adapters.remedies import hooks
from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.snapshots.model import Frame

Values = tuple[tuple[str, str], ...]  # names, each with its value's source

_CARDS_PER_NODE = 8
_imports: list[str] = ["torch"]


class Site(NamedTuple):
    """The calls of `target`, written as for `patching`, that one of the user's lines leads to."""

    target: str
    line: Frame


class Edit:
    def how(self) -> Iterator[str]:
        raise NotImplementedError

    def apply(self) -> None:
        """In the trial's process. Edits of the command or the environment need nothing here."""


def apply(edits: Iterable[Edit]) -> None:
    # An edit that leaves a call out goes innermost, so that the others still see that call.
    for edit in sorted(edits, key=lambda edit: not isinstance(edit, Removal)):
        edit.apply()


@dataclass(frozen=True)
class Flags(Edit):
    words: tuple[str, ...]

    def how(self) -> Iterator[str]:
        yield f"Add to the command: {shlex.join(self.words)}"


@dataclass(frozen=True)
class AllocatorSettings(Edit):
    variable: str
    value: str

    def how(self) -> Iterator[str]:
        yield f"Set in the environment: {self.variable}={shlex.quote(self.value)}"


@dataclass(frozen=True)
class Ranks(Edit):
    count: int

    def how(self) -> Iterator[str]:
        nodes, each = divmod(self.count, _CARDS_PER_NODE)
        size = f"{self.count}" if each or nodes < 2 else f"{_CARDS_PER_NODE} --nnodes {nodes}"
        yield f"Start it on {self.count} cards with: torchrun --nproc-per-node {size}"


@dataclass(frozen=True)
class Import(Edit):
    line: Frame
    module: str
    is_missing: bool

    def how(self) -> Iterator[str]:
        if self.is_missing:
            yield f"In {_file(self.line)}, add at the top: import {self.module}"

    def apply(self) -> None:
        _imports.append(self.module)


@dataclass(frozen=True)
class _AtCall(Edit):
    site: Site

    def apply(self) -> None:
        @patching.wrap(self.site.target)
        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            if hooks.user_line() == self.site.line:
                return self._call(original, list(args), kwargs)
            return original(*args, **kwargs)

    def _call(self, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Arguments(_AtCall):
    """A target that is a dataclass's `__post_init__` stands for its constructor."""

    callee: str
    values: Values

    def how(self) -> Iterator[str]:
        values = ", ".join(f"{name}={source}" for name, source in self.values)
        yield f"At {_at(self.site.line)}, pass to {self.callee}: {values}"

    def _call(self, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        positional = list(inspect.signature(original).parameters)[: len(args)]
        for name, source in self.values:
            if self.site.target.endswith("__post_init__"):
                setattr(args[0], name, _run(source))
            elif name in positional:
                args[positional.index(name)] = _run(source)
            else:
                kwargs[name] = _run(source)
        return original(*args, **kwargs)


@dataclass(frozen=True)
class Statement(_AtCall):
    """It follows the call, and concerns its result, or else its object.

    With `argument`, it precedes the call, and concerns the argument of that name.
    """

    name: str  # of that object in the user's code
    source: str
    beside: int  # the number of the line that it follows or precedes
    argument: str | None = None

    def how(self) -> Iterator[str]:
        where = "Before" if self.argument else "After"
        line = self.site.line._replace(line=self.beside)
        yield f"{where} {_at(line)}, add: {self.source.replace('$it', self.name)}"

    def _call(self, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if self.argument:
            bound = inspect.signature(original).bind(*args, **kwargs)
            _run(self.source, bound.arguments[self.argument], exec)
            return original(*args, **kwargs)
        result = original(*args, **kwargs)
        _run(self.source, args[0] if result is None else result, exec)
        return result


@dataclass(frozen=True)
class Chained(_AtCall):
    """A method that changes an object in place, just before another is called."""

    source: str
    before: str

    def how(self) -> Iterator[str]:
        yield f"At {_at(self.site.line)}, put before {self.before}: {self.source}"

    def _call(self, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        _run(f"$it{self.source}", args[0])
        return original(*args, **kwargs)


@dataclass(frozen=True)
class Removal(_AtCall):
    """Of the call of a method that returns its object, or nothing."""

    text: str

    def how(self) -> Iterator[str]:
        yield f"At {_at(self.site.line)}, remove: {self.text}"

    def _call(self, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return args[0]


@dataclass(frozen=True)
class Substitute(_AtCall):
    """Another class in place of the one whose `__init__` is the target."""

    old: str
    new: str
    without: tuple[str, ...]  # arguments that it doesn't take

    def how(self) -> Iterator[str]:
        dropped = f" and its {' and '.join(self.without)}" if self.without else ""
        yield f"At {_at(self.site.line)}, replace {self.old}{dropped} with: {self.new}"

    def _call(self, original: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        args[0].__class__ = new = pkgutil.resolve_name(self.new)
        new.__init__(*args, **{k: v for k, v in kwargs.items() if k not in self.without})


@dataclass(frozen=True)
class Context(Edit):
    """A `with` block around the lines that call a model, up to its result or to `backward`."""

    first: Frame
    last: int
    source: str
    until_backward: bool = False

    def how(self) -> Iterator[str]:
        more = f"-{self.last}" * (self.last > self.first.line)
        yield f"Indent {_at(self.first)}{more} under: with {self.source}:"

    def apply(self) -> None:
        opened: list[int] = []  # the id of the model that entered it
        stack = contextlib.ExitStack()

        def enter(model: object, _: object) -> None:
            lines = [f.line for f in hooks.user_lines() if f.filename == self.first.filename]
            if not opened and any(self.first.line <= line <= self.last for line in lines):
                opened.append(id(model))
                stack.enter_context(_run(self.source))

        def leave(model: object = None, _: object = None) -> None:
            if opened and (self.until_backward or opened[0] == id(model)):
                opened.clear()
                stack.close()

        hooks.before_model(enter)
        (hooks.before_backward if self.until_backward else hooks.after_module)(leave)


@dataclass(frozen=True)
class Accumulation(Edit):
    """In a loop of the user's own, with one optimizer."""

    step: Frame
    batches: int

    def how(self) -> Iterator[str]:
        yield (
            f"At {_at(self.step)}, step and zero the gradients only once in {self.batches} "
            f"batches, and divide the loss by {self.batches}"
        )

    def apply(self) -> None:
        calls, classes = 0, set[type]()

        def step(original: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            return zero_grad(original, *args, **kwargs)

        def zero_grad(original: Any, *args: Any, **kwargs: Any) -> Any:
            return None if calls % self.batches else original(*args, **kwargs)

        def construct(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if (kind := type(optimizer)) not in classes:  # PyTorch's hooks must be skipped too
                classes.add(kind)
                patching.wrap(f"{kind.__module__}:{kind.__qualname__}.step")(step)

        def install() -> None:
            patching.wrap(f"{hooks.OPTIMIZER}.__init__")(construct)
            for owner in (hooks.OPTIMIZER, hooks.MODULE):
                patching.wrap(f"{owner}.zero_grad")(zero_grad)

        when_imported("torch", install)


def _run(source: str, it: object = None, how: Callable[..., Any] = eval) -> Any:
    """The text is our own, but for the names of the model's parts."""
    names = {module.partition(".")[0]: __import__(module) for module in _imports}
    return how(source.replace("$it", "it"), names | {"it": it})


def _file(line: Frame) -> str:
    relative = os.path.relpath(line.filename)
    return line.filename if relative.startswith("..") else relative


def _at(line: Frame) -> str:
    return f"{_file(line)}:{line.line}"
