"""What the code that is importing a module wants: to use it, or to see whether it is installed."""

from types import FrameType

from torchkeel.virtual_gpu.state.stacks import program_frames


def importing_frames() -> list[FrameType]:
    """The program's frames from the one that asked for a module, innermost first."""
    return [frame for frame in program_frames() if not _is_importlib(frame)]


def is_probe() -> bool:
    """Whether the program called `importlib.util.find_spec`, only to see what is installed."""
    entry = None
    for frame in program_frames():
        if not _is_importlib(frame):
            break
        entry = frame.f_code.co_name
    return entry == "find_spec"


def is_importing() -> bool:
    """Whether the running code is a module's body, or was called by one that is being imported."""
    return any(map(_is_importlib, program_frames()))


def is_optional() -> bool:
    """Whether the running import is inside a `try` that expects it to fail."""
    import ast
    import linecache

    for depth, frame in enumerate(importing_frames()):
        try:
            tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        except SyntaxError:  # a notebook's cell, or a file that has changed since
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Try) and node.handlers:
                caught = " ".join(ast.dump(each.type) for each in node.handlers if each.type)
                expects = depth == 0 or "ImportError" in caught or "ModuleNotFound" in caught
                if expects and node.lineno <= frame.f_lineno < node.handlers[0].lineno:
                    return True
    return False


def _is_importlib(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")))
