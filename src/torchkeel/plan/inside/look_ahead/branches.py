"""Finds the user's branches that never ran in the plan, but may in the real run and use the card.

Those are the ones whose turn we can't forecast, and those that an error cut short every time.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

from torchkeel.plan.coverage import Gap
from torchkeel.plan.inside.look_ahead import effects, frames
from torchkeel.plan.inside.look_ahead.syntax import expression_of, source_of
from torchkeel.snapshots.model import Frame

_ORDINARY_ERRORS = ("StopIteration", "OutOfMemoryError", "Empty", "EOFError")


@dataclass
class _Decision:
    """A statement with a condition in it."""

    line: Frame
    risky: list[int]  # the first line of each of its branches that may use the card
    causes: set[ast.stmt]  # other statements, whose results it tests
    is_random: bool


class Branches:
    def __init__(self) -> None:
        self.visits: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by file and line
        self.unforeseeable: set[ast.stmt] = set()
        self._decisions: dict[ast.stmt, _Decision] = {}
        self._assignments: dict[tuple[str, str], ast.stmt] = {}  # by file and variable
        self._errors: dict[tuple[Frame, int], tuple[int, str]] = {}  # by place and `try`'s line

    def note_statement(self, statement: ast.stmt, frame: FrameType) -> None:
        """Call this before a statement of a loop runs."""
        test = expression_of(statement)
        if statement in self._decisions or test is None:
            return
        filename, scope = frame.f_code.co_filename, frames.scope_of(frame)
        bodies = [statement.body, statement.orelse] if isinstance(statement, ast.If) else []
        risky = [each[0].lineno for each in bodies if effects.may_use_the_card(each, scope)]
        names = (node.id for node in ast.walk(test) if isinstance(node, ast.Name))
        causes = {found for name in names if (found := self._assignments.get((filename, name)))}
        line = frames.place_of(frame, statement.lineno)
        self._decisions[statement] = _Decision(line, risky, causes, effects.is_random(test))
        is_a_flag = any(isinstance(node, ast.Compare) for node in ast.walk(test))
        if (bodies or is_a_flag) and effects.is_unforeseeable(test, frame):
            self.unforeseeable.add(statement)
        match statement:
            case ast.Assign([ast.Name(name)]) if is_a_flag:
                self._assignments[filename, name] = statement
            case ast.Return() if is_a_flag and (caller := frame.f_back):
                calling = source_of(caller.f_code.co_filename).statements.get(caller.f_lineno)
                if calling in self._decisions:
                    self._decisions[calling].causes.add(statement)

    def note_error(self, error: BaseException, frame: FrameType) -> None:
        if not isinstance(error, Exception) or type(error).__name__ in _ORDINARY_ERRORS:
            return
        is_imported = (
            frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__"
        )
        if is_imported and isinstance(error, ImportError):
            return  # a module that is being imported tries what is installed
        source = source_of(frame.f_code.co_filename)
        for node in source.enclosing(frame.f_lineno):
            block = source.parents[node]
            if isinstance(block, ast.Try) and block.handlers and node in block.body:
                rest: Sequence[ast.AST] = block.body
                if effects.may_use_the_card(rest[rest.index(node) :], frames.scope_of(frame)):
                    key = frames.place_of(frame), block.lineno
                    text = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
                    self._errors[key] = self._errors.get(key, (0, ""))[0] + 1, text
                return

    @property
    def await_chance(self) -> bool:
        """Whether a few more iterations may well take a branch that none has taken."""
        decisions = (self._decisions[each] for each in self.unforeseeable & self._decisions.keys())
        return any(each.is_random and self._unvisited(each) for each in decisions)

    def gaps(self) -> Iterator[Gap]:
        for statement, decision in list(self._decisions.items()):
            is_open = not self.unforeseeable.isdisjoint({statement, *decision.causes})
            if is_open and self._unvisited(decision):
                yield Gap("branch", decision.line)
        for (line, start), (count, text) in list(self._errors.items()):
            if count >= self.visits[line.filename][start]:
                yield Gap("swallowed", line, text)

    def _unvisited(self, decision: _Decision) -> bool:
        visits, line = self.visits[decision.line.filename], decision.line.line
        return any(first == line or not visits[first] for first in decision.risky)
