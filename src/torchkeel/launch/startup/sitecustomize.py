# `torchkeel run` puts this folder first on PYTHONPATH, so every Python that the program starts runs
# this file. That may be any version, even 2.7: hence no annotations, and no f-strings.
import os
import sys


def _start_runtime():
    if os.environ.get("TORCHKEEL_PYTHON") == os.path.realpath(sys.prefix) + " " + sys.version:
        __import__(os.environ["TORCHKEEL_RUNTIME"], fromlist=["start"]).start()
    elif os.environ.get("TORCHKEEL_PID") == str(os.getpid()):
        _tell_the_guard()
        sys.stderr.write(
            "torchkeel: " + sys.executable + " is not the Python that torchkeel was started with, "
            "so it runs without torchkeel; install torchkeel there, and use that one\n"
        )


def _tell_the_guard():
    """In a plan this doesn't return, and the command is refused. See torchkeel.base.guard."""
    import json

    try:  # noqa: SIM105, as Python 2 can't suppress
        os.write(0x7FFF7E11, json.dumps(["foreign_python", sys.executable]).encode())
    except OSError:
        pass


def _run_shadowed_sitecustomize():
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        # Python 2 gives the error no name.
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # the import that runs us expects one


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
try:
    _run_shadowed_sitecustomize()
finally:
    _start_runtime()
