"""Reads a program's conditions and `while` loops from its source."""

import ast
import contextlib
import functools
import linecache
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any

import torch

_SIGNS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.In: "in",
    ast.NotIn: "not in",
}
_ARITHMETIC = ("min", "max", "abs", "int", "round", "float")
_SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return
_MAX_TABLE_SIZE, _MAX_TABLE_VALUES = 1000, 16


class Unknown(Exception):
    """An expression can't be read without running some of the program."""


class Source:
    def __init__(self, filename: str) -> None:
        self.statements: dict[int, ast.stmt] = {}  # by each line, without those of its body
        self.functions: dict[int, ast.FunctionDef] = {}  # by the line of the first decorator
        self.parents: dict[ast.AST, ast.AST] = {}
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._index(ast.parse("".join(linecache.getlines(filename))))

    def enclosing(self, line: int) -> Iterator[ast.AST]:
        """The statement at a line, and those around it in the same function."""
        node: ast.AST | None = self.statements.get(line)
        while node and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Module):
            yield node
            node = self.parents[node]

    def _index(self, parent: ast.AST) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.stmt | ast.excepthandler | ast.match_case):
                self.parents[node] = parent
                if isinstance(node, ast.FunctionDef):
                    self.functions[min([node.lineno, *(e.lineno for e in node.decorator_list)])] = (
                        node
                    )
                if isinstance(node, ast.stmt):
                    body = getattr(node, "body", None)
                    last = body[0].lineno - 1 if body else node.end_lineno or 0
                    for line in range(node.lineno, max(last, node.lineno) + 1):
                        self.statements.setdefault(line, node)
                self._index(node)


source_of = functools.cache(Source)


class Condition:
    """The comparisons in one statement, as functions of its leaves: variables and constants.

    `if (step + 1) % args.every == 0` has the leaves `step`, 1, `args.every` and 0.
    """

    def __init__(self, statement: ast.stmt, is_users: bool) -> None:
        self.statement, self.is_users = statement, is_users
        self.leaves: list[ast.expr] = []
        self.is_periodic = False  # or else each comparison turns at most once
        blocks = (*getattr(statement, "body", ()), *getattr(statement, "orelse", ()))
        self.may_end_a_loop = any(isinstance(each, ast.Break) for each in blocks)
        self._tests: list[tuple[Callable[[Sequence[Any]], object], range]] = []
        if isinstance(statement, ast.If | ast.While):
            self._find(statement.test, is_tested=True)
        elif isinstance(statement, _SIMPLE) and statement.value:
            self._find(statement.value, is_tested=False)

    def read(self, scope: Mapping[str, Any]) -> list[Any]:
        """The value of each leaf. It is None for those of a comparison that isn't of numbers."""
        values: list[Any] = [None] * len(self.leaves)
        for test, leaves in self._tests:
            with contextlib.suppress(Exception):  # which the program's own checks would prevent
                found = [_frozen(value_of(self.leaves[number], scope)) for number in leaves]
                test([*values[: leaves.start], *found])
                values[leaves.start : leaves.stop] = found
        return values

    def outcome(self, values: Sequence[Any]) -> tuple[object, ...]:
        return tuple([None if values[at[0]] is None else test(values) for test, at in self._tests])

    def _find(self, node: ast.AST, *, is_tested: bool) -> None:
        first = len(self.leaves)
        match node:
            case ast.Compare(left, operators, rights):
                for operator, a, b in zip(operators, [left, *rights], rights, strict=False):
                    if sign := _SIGNS.get(type(operator)):
                        self._compare(a, sign, b)
            case ast.BinOp(left, ast.Mod() | ast.FloorDiv(), right):
                self._add(f"{self._formula(left)} % {self._formula(right)} == 0", first)
            case ast.Subscript(table, ast.Name() | ast.Attribute() as key) | ast.Call(
                ast.Attribute(table, "get"), [ast.Name() | ast.Attribute() as key, *_]
            ) if self.is_users:  # a table of sizes by epoch; a library's tables are its bookkeeping
                self._add(f"look_up({self._formula(table)}, {self._formula(key)})", first)
            case ast.Name() | ast.Attribute() if is_tested:
                self._compare(node, "==", ast.Constant(0))
            case _:
                for child in ast.iter_child_nodes(node):
                    is_test = isinstance(node, ast.IfExp) and child is node.test
                    passes_on = is_tested and isinstance(node, ast.BoolOp | ast.UnaryOp)
                    self._find(child, is_tested=is_test or passes_on)

    def _compare(self, left: ast.expr, sign: str, right: ast.expr) -> None:
        first = len(self.leaves)
        a, b = self._formula(left), self._formula(right)
        if sign in ("==", "!=") and "%" not in a + b:  # as an order, it can be found by bisection
            self._add(f"({a} > {b}) - ({a} < {b})", first)
        else:
            self._add(f"{a} {sign} {b}", first)

    def _add(self, formula: str, first: int) -> None:
        self.is_periodic |= any(word in formula for word in ("%", " in ", "look_up"))
        self._tests.append((_compiled(formula), range(first, len(self.leaves))))

    def _formula(self, node: ast.expr) -> str:
        match node:
            case ast.BinOp(left, operator, right) if type(operator) in _SIGNS:
                return f"({self._formula(left)} {_SIGNS[type(operator)]} {self._formula(right)})"
            case ast.Call(ast.Name(name), arguments, []) if name in _ARITHMETIC:
                return f"{name}({', '.join(map(self._formula, arguments))})"
        self.leaves.append(node)
        return f"leaf[{len(self.leaves) - 1}]"


condition_of = functools.cache(Condition)


def value_of(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """Follows names, attributes and keys. It loads no data, and asks nothing of the card."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope[name]
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
            return [value_of(part, scope) for part in parts]
        case ast.Attribute(owner, name):
            return _attribute(value_of(owner, scope), name)
        case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *_]):
            return _attribute(value_of(owner, scope), name)
        case ast.Call(ast.Name("len"), [sized]):
            return len(value_of(sized, scope))
        case ast.Call(ast.Attribute(tensor, "size"), [dimension]):
            return value_of(tensor, scope).shape[value_of(dimension, scope)]
        case ast.Subscript(owner, key) | ast.Call(ast.Attribute(owner, "get"), [key, *_]):
            table, index = value_of(owner, scope), value_of(key, scope)
            if isinstance(table, list | tuple) or (isinstance(table, Mapping) and index in table):
                return table[index]
    raise Unknown


def expression_of(statement: ast.stmt) -> ast.expr | None:
    """What it tests, assigns or returns."""
    return getattr(statement, "test", None) or getattr(statement, "value", None)


def has_an_exit(loop: ast.While) -> bool:
    leaves = (isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
    return not isinstance(loop.test, ast.Constant) or any(leaves)


def _attribute(owner: Any, name: str) -> Any:
    is_lazy = isinstance(getattr(type(owner), name, None), functools.cached_property)
    if (is_lazy and name not in vars(owner)) or (torch.is_tensor(owner) and name != "shape"):
        raise Unknown
    return getattr(owner, name)


def _frozen(value: Any) -> Any:
    """A number, or a small table of them, such as a schedule's milestones."""
    if type(value).__module__ == "numpy" and getattr(value, "size", 0) <= _MAX_TABLE_SIZE:
        value = value.tolist()
    if type(value) in (int, float, range):
        return value
    if isinstance(value, Mapping | MutableSequence | tuple | set) and len(value) <= _MAX_TABLE_SIZE:
        if isinstance(value, Mapping) and all(type(key) is int for key in value):
            return {key: each if type(each) is int else key for key, each in value.items()}
        if not isinstance(value, Mapping) and all(type(each) is int for each in value):
            return tuple(value)
    raise Unknown


def _look_up(table: Any, key: int) -> object:
    """A table with many values is data, and no schedule."""
    if isinstance(table, dict):
        return table.get(key) if len(table) <= _MAX_TABLE_VALUES else None
    return table[key] if len(set(table)) <= _MAX_TABLE_VALUES else None


@functools.cache
def _compiled(formula: str) -> Any:
    """A formula is made of operators and `leaf[n]` alone: none of the program's text is in it."""
    return eval(f"lambda leaf: {formula}", {"look_up": _look_up})
