"""Reads the user's code, so that an edit can name its lines, calls and variables."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchkeel.adapters.remedies.edits import Chained, Edit, Import, Site, Statement
from torchkeel.adapters.remedies.hooks import user_line
from torchkeel.snapshots.model import Frame

_RETURN_THEIR_OBJECT = ("to", "cuda", "eval", "train", "half", "bfloat16", "requires_grad_")


class Call(NamedTuple):
    """A call that the user has written."""

    site: Site
    callee: str  # such as "AutoModel.from_pretrained"
    method: str  # its text from the last dot, such as ".to(device)"
    text: str  # the same, or all of a statement that does nothing else
    keywords: tuple[str, ...]
    variable: str | None  # that holds its result or its object afterwards
    first_line: int  # of its statement
    last_line: int

    def then(self, source: str | None) -> tuple[Statement, ...]:
        """The edit that adds a line after it, if that line can name the object."""
        if not (self.variable and source):
            return ()
        return (Statement(self.site, self.variable, source, self.last_line),)

    def after_calling(self, method: str) -> Edit:
        """The edit that calls another method of its object first."""
        if self.variable and self.text != self.method:
            return Statement(self.site, self.variable, f"$it{method}", self.first_line, "self")
        return Chained(self.site, method, self.method)


def written_call(target: str, name: str) -> Call | None:
    """The running call of `target`, if the user's line calls something whose name matches."""
    line = user_line()
    node, statement = call_at(line, name), statement_at(line)
    if not (node and statement):
        return None
    variable, receiver = _variable(statement, node), getattr(node.func, "value", None)
    method = _written(line, node).removeprefix(_written(line, receiver)).lstrip(" )")
    is_all = getattr(statement, "value", None) is node and _written(line, receiver) == variable
    return Call(
        Site(target, line),
        ast.unparse(node.func),
        method,
        _written(line, statement) if is_all else method,
        tuple(each.arg for each in node.keywords if each.arg),
        variable,
        statement.lineno,
        statement.end_lineno or line.line,
    )


def call_at(line: Frame, name: str) -> ast.Call | None:
    """The only call on that line whose function or method matches the pattern `name`."""
    statement = statement_at(line)
    calls = [
        node
        for node in (ast.walk(statement) if statement else ())
        if isinstance(node, ast.Call)
        and _spans(node, line.line)
        and re.fullmatch(name, ast.unparse(node.func).rpartition(".")[2])
    ]
    return calls[0] if len(calls) == 1 else None


def statement_at(line: Frame) -> ast.stmt | None:
    """None if the line opens a block, or shares it with another statement."""
    found = [each for block in _blocks(line.filename) for each in block if _spans(each, line.line)]
    own = [each for each in found if not hasattr(each, "body") or each.lineno == line.line]
    return own[0] if len(own) == 1 and not hasattr(own[0], "body") else None


def lines_before(first: Frame, end: Frame) -> tuple[int, int] | None:
    """The statements of one block, from that of `first` to the one before that of `end`."""
    for block in _blocks(first.filename):
        starts = [n for n, each in enumerate(block) if _spans(each, first.line)]
        ends = [n for n, each in enumerate(block) if _spans(each, end.line)]
        if starts and ends and starts[0] < ends[0]:
            return block[starts[0]].lineno, block[ends[0] - 1].end_lineno or 0
    return None


def imports(line: Frame, *modules: str) -> Iterator[Import]:
    for module in modules:
        found = re.search(rf"(?m)^import (.*, *)?{module} *($|[,#])", _text(line.filename))
        yield Import(line._replace(line=0, name=""), module, is_missing=not found)


def _written(line: Frame, node: ast.AST | None) -> str:
    return " ".join(((node and ast.get_source_segment(_text(line.filename), node)) or "").split())


def _variable(statement: ast.stmt, call: ast.Call) -> str | None:
    chain = [getattr(statement, "value", None)]
    while isinstance(last := chain[-1], ast.Call) and isinstance(last.func, ast.Attribute):
        if last.func.attr not in _RETURN_THEIR_OBJECT and last is not call:
            break
        chain.append(last.func.value)
    if call not in chain:
        return None
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        holder: ast.expr | None = statement.targets[0]
    else:
        holder = chain[-1] if isinstance(statement, ast.Expr) else None
    return ast.unparse(holder) if isinstance(holder, ast.Name | ast.Attribute) else None


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _text(filename: str) -> str:
    return "".join(linecache.getlines(filename))


@functools.cache
def _blocks(filename: str) -> list[list[ast.stmt]]:
    try:
        nodes = list(ast.walk(ast.parse(_text(filename))))
    except (SyntaxError, ValueError):  # the file has changed since it was compiled
        return []
    blocks = (getattr(node, name, ()) for node in nodes for name in ("body", "orelse", "finalbody"))
    return [block for block in blocks if isinstance(block, list)]
