"""What the launcher tells each Python process of a job, through the environment."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PYTHON = "TORCHKEEL_PYTHON"  # the interpreter that we serve; startup/sitecustomize.py checks it
RUNTIME = "TORCHKEEL_RUNTIME"  # the module whose start() it then calls
PID = "TORCHKEEL_PID"  # of the process that the launcher became
LEADER = "TORCHKEEL_LEADER"  # the process id of the outermost Python above this one
VIRTUAL_GPU = "TORCHKEEL_VIRTUAL_GPU"  # apart from the options, since it is needed at start-up
OPTIONS = "TORCHKEEL_OPTIONS"


class Job:
    """This process's part in the job, read at start-up: the program may edit the environment."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.is_launched = os.environ.get(PID) == str(self.pid)
        if not os.environ.get(LEADER):
            os.environ[LEADER] = str(self.pid)
        self.leader = int(os.environ[LEADER])
        # A leader reports for all of the job's processes. Under a shell script there are several.
        self.is_leader = self.leader == self.pid
        self.virtual_gpu = os.environ.get(VIRTUAL_GPU)
        self._options = os.environ.get(OPTIONS, "{}")

    @property
    def options(self) -> "dict[str, Any]":
        import json  # only once the program has imported torch, or has ended

        return dict(json.loads(self._options))

    @property
    def records(self) -> bool:
        return bool(self.options.keys() & {"record", "html"})
