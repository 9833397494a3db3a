"""Tells, from the source alone, whether code that never ran might use the card.

It errs towards yes. A call is harmless only if it is Python's own, is named like logging or saving,
or leads to a function of the user's that is harmless in turn.
"""

import ast
import contextlib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from torchkeel.analysis.origins import Owner
from torchkeel.plan.inside.look_ahead.frames import owner_of, scope_of
from torchkeel.plan.inside.look_ahead.syntax import source_of, value_of

_MAX_DEPTH = 4  # of the user's functions
_HARMLESS = re.compile(
    r"(^|_)(save|dump|write|log|print|plot|show|close|finish|flush|upload|push|report|notify)(_|$)"
    r"|^(add_(scalars?|text|images?|histogram)|set_(description|postfix)|savefig|post|put)$"
    r"|^(debug|info|warn|warning|error|exception|append|extend|join|format|get|items|keys|values)$"
    r"|^(item|tolist|numpy|cpu|detach|state_dict|zero_grad|eval|unwrap_model|empty_cache)$"
    r"|^(barrier|wait_for_everyone|synchronize|destroy_process_group|end_training|is_\w+)$"
    r"|^(get_rank|get_world_size|(max_)?memory_\w+|raise_for_status|json|mkdir|exists|unlink)$"
)
_HOST_PACKAGES = {*sys.stdlib_module_names, "posix", "numpy", "pandas", "matplotlib"}
_STARTS_WORK = re.compile(r"deepcopy|system|run|call|check_\w+|Popen|exec\w*|spawn\w*|start|submit")
_RANDOM = re.compile(r"random|rand\w*|choice|uniform|bernoulli")
_UNFORESEEABLE = re.compile(r"(time|monotonic|perf_counter)(_ns)?|now|item")


def may_use_the_card(
    statements: Iterable[ast.AST], scope: Mapping[str, Any], depth: int = _MAX_DEPTH
) -> bool:
    for node in (node for each in statements for node in ast.walk(each)):
        match node:
            case ast.Attribute(_, "requires_grad", ast.Store()):
                return True
            case ast.Call(function) if _may_call_use_it(function, scope, depth):
                return True
    return False


def is_random(test: ast.AST) -> bool:
    calls = (node for node in ast.walk(test) if isinstance(node, ast.Call))
    return any(_RANDOM.fullmatch(_name_of(call.func)) for call in calls)


def is_unforeseeable(test: ast.expr, frame: FrameType) -> bool:
    """Whether it depends on chance, on the time, or on a result that the plan had to invent."""
    scope, source = scope_of(frame), source_of(frame.f_code.co_filename)
    loops = [e for e in source.enclosing(frame.f_lineno) if isinstance(e, ast.For | ast.While)]
    names = (node for node in ast.walk(loops[-1] if loops else test) if isinstance(node, ast.Name))
    results = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    for node in ast.walk(test):
        match node:
            case ast.Call(function) if _UNFORESEEABLE.fullmatch(_name_of(function)):
                return True
            case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
                for name in (n for side in (left, right) for n in ast.walk(side)):
                    if isinstance(name, ast.Name) and name.id in results:
                        value = scope.get(name.id)
                        if isinstance(value, float) or getattr(value, "shape", None) == ():
                            return True
    return is_random(test)


def still_to_run(frame: FrameType, spent: ast.AST | None) -> Iterator[ast.AST]:
    """What a frame has before it. Of the loops that it is in, the `spent` one has shown all."""
    source = source_of(frame.f_code.co_filename)
    nodes = list(source.enclosing(frame.f_lineno))
    for node in nodes[nodes.index(spent) if spent in nodes else 0 :]:
        if isinstance(node, ast.For | ast.While) and node is not spent:
            yield node
        for field in ("body", "orelse", "finalbody"):
            if node in (block := getattr(source.parents[node], field, ())):
                yield from block[block.index(node) + 1 :]


def _may_call_use_it(function: ast.expr, scope: Mapping[str, Any], depth: int) -> bool:
    name, callee = _name_of(function), None
    with contextlib.suppress(Exception):  # it may be a variable that isn't set yet
        callee = inspect.unwrap(value_of(function, scope))
    code = getattr(callee, "__code__", None)
    if code and owner_of(code.co_filename) is Owner.USER:
        definition = source_of(code.co_filename).functions.get(code.co_firstlineno)
        if not (depth and definition):
            return True
        inner = {**callee.__builtins__, **callee.__globals__}  # type: ignore[union-attr]
        inner = {key: value for key, value in inner.items() if key not in code.co_varnames}
        if inspect.ismethod(callee):
            inner[code.co_varnames[0]] = callee.__self__
        return may_use_the_card(definition.body, inner, depth - 1)
    if _HARMLESS.search(name):
        return False
    if callee is None:
        return True
    owner = getattr(callee, "__self__", callee)  # a method written in C has no module
    module = getattr(callee, "__module__", None) or type(owner).__module__
    return module.partition(".")[0] not in _HOST_PACKAGES or bool(_STARTS_WORK.fullmatch(name))


def _name_of(function: ast.expr) -> str:
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))
