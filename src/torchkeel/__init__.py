"""A device runtime for PyTorch. Importing it changes nothing: see `install`.

PYTEST_DONT_REWRITE: under `run` it is imported before pytest, which would warn of that.
"""

import importlib

TYPE_CHECKING = False  # the pytest plugin and `run` import this package, and typing is slow
if TYPE_CHECKING:
    from torchkeel._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        if name == "__all__" or not name.startswith("__"):
            api = importlib.import_module(f"{__name__}._api")
            if name == "__all__" or name in api.__all__:
                return globals().setdefault(name, getattr(api, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "ops", "testing"]
