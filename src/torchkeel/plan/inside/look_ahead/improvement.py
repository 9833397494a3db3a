"""Takes a model to keep improving, since a plan's invented metrics never do.

That is the safe side: the job saves each best model, and doesn't stop early. We recognise the two
idioms by their names, `if score > best` and `if waited >= patience`, and move the bar out of reach.
"""

import ast
import contextlib
import functools
import math
import re
from collections.abc import Iterator
from types import FrameType

from torchkeel.plan.inside.look_ahead import frames
from torchkeel.plan.inside.look_ahead.syntax import expression_of, value_of

_BEST = re.compile(r"(?i)best|(min|max|lowest|highest)\w*(loss|acc|score|metric|err)|loss_min")
_PATIENCE = re.compile(r"(?i)patience$")
_FOR_EVER = 10**9


def assume_improvement(statement: ast.stmt, frame: FrameType, *, is_users: bool) -> bool:
    """Call this before the statement runs. Returns whether it has changed a variable."""
    has_changed = False
    for bar, value in _bars_in(statement, is_users):
        with contextlib.suppress(Exception):  # it may be unset, or read-only
            scope = frames.scope_of(frame)
            now = value_of(bar, scope)
            if isinstance(now, int | float) or now.shape == ():
                if isinstance(bar, ast.Attribute):
                    setattr(value_of(bar.value, scope), bar.attr, value)
                else:
                    frames.assign(frame, bar.id, value)
                has_changed = True
    return has_changed


@functools.cache
def _bars_in(statement: ast.stmt, is_users: bool) -> list[tuple[ast.Name | ast.Attribute, float]]:
    """The variables to set, each with its value."""
    test = expression_of(statement)
    found: list[tuple[ast.Name | ast.Attribute, float]] = []
    for variable, name, must_be_high in _compared_in(test) if test else ():
        if _PATIENCE.search(name) and not must_be_high:  # a patience that counts down isn't one
            found.append((variable, _FOR_EVER))
        elif is_users and _BEST.search(name):
            text = ast.unparse(variable)
            in_body, in_else = (
                _assigns(getattr(statement, b, ()), text) for b in ("body", "orelse")
            )
            # Without a new value of its own, the variable would keep ours.
            if in_body or in_else or _is_a_flag(statement):
                found.append((variable, math.inf if must_be_high != in_else else -math.inf))
    return found


def _compared_in(test: ast.expr) -> Iterator[tuple[ast.Name | ast.Attribute, str, bool]]:
    """Each variable in a comparison, and whether a high value of it makes that true."""
    for node in ast.walk(test):
        match node:
            case ast.Compare(left, [ast.Gt() | ast.GtE() | ast.Lt() | ast.LtE() as order], [right]):
                is_greater = isinstance(order, ast.Gt | ast.GtE)
                for side, must_be_high in ((left, is_greater), (right, not is_greater)):
                    term = side.left if isinstance(side, ast.BinOp) else side  # as `best + delta`
                    if isinstance(term, ast.Name):
                        yield term, term.id, must_be_high
                    elif isinstance(term, ast.Attribute):
                        yield term, term.attr, must_be_high


def _assigns(block: list[ast.stmt] | tuple[()], variable: str) -> bool:
    stores = (node for each in block for node in ast.walk(each))
    return any(
        isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node) == variable
        for node in stores
    )


def _is_a_flag(statement: ast.stmt) -> bool:
    """As `is_best = accuracy > best`, which `best = max(accuracy, best)` follows."""
    return isinstance(statement, ast.Assign) and "best" in ast.unparse(statement.targets[0])
