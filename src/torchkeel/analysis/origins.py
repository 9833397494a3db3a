"""What a stack tells: the user's line, the phase of training, and sometimes the kind of memory."""

import re
from collections.abc import Iterable
from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from torchkeel.analysis import libraries
from torchkeel.snapshots.model import Frame, Stack


class Kind(str, Enum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"
    KV_CACHE = "kv_cache"
    CUBLAS_WORKSPACE = "cublas_workspace"
    UNKNOWN = "unknown"


class Phase(str, Enum):
    SETUP = "setup"  # building, loading or moving a model
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


class Owner(Enum):
    USER = "user"
    LIBRARY = "library"
    TORCH = "torch"  # with Python's own modules, launchers, debuggers and us
    NATIVE = "native"


class Origin:
    """The meaning of one stack. Compared by identity."""

    __slots__ = ("calls_backward", "entry", "kind", "path", "phase", "site", "through")

    def __init__(self) -> None:
        self.path: Stack = ()  # outermost first: Python frames, then the operator if known
        self.site: Frame | None = None  # the user's innermost line
        self.through: Frame | None = None  # the most telling frame below the site
        self.entry: Frame | None = None  # the line that called the model, or else the site
        self.phase: Phase | None = None
        self.kind: Kind | None = None  # when the stack alone settles it
        self.calls_backward = False


_NATIVE = re.compile(r"^\?*$|\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inc|S|o|dll|dylib|so[.\d]*)$")
_TORCH = re.compile(
    r"(^|/)torch/(_|(amp|ao|autograd|cuda|distributed|export|fx|jit|nn|optim|utils|xpu)/"
    r"|(functional|overrides|serialization|storage)\.py)|-packages/torch/|/torchinductor_"
    r"|(^|/)torchkeel/(__main__\.py|(adapters|base|cli|cpu|device_api|fast|gpu_\w+)/)"
    r"|(^|/)torchkeel/(launch|ops|plan|symmetric_memory|testing|virtual_gpu)/"
    r"|(?i:/lib/python3[.\d]*t?/|/python3\d+/lib/)(?!(site|dist)-packages/)|^<(frozen|eval_with_key)"
    r"|pydevd|/debugpy/|/bin/[^/.]+$"
)
_LIBRARY = re.compile(rf"(site|dist)-packages/|{libraries.DOWNLOADED_CODE}")
_OPERATOR = re.compile(r"at::_ops::(\w+)::call|torch::autograd::(?:generated::)?(\w+)::apply\(")

# Both tables are matched against "file:function". The innermost frame that matches decides,
# except that everything inside backward belongs to it.
_CALLS_BACKWARD = re.compile(
    r"torch/autograd/(__init__\.py:(backward|grad)|graph\.py:_engine_\w+)$"
)
# For those that don't derive from PyTorch's. Origins takes the guess back where it is refuted.
_NAMED_LIKE_AN_OPTIMIZER = (
    r"(?<![a-z])optim(s|i[sz](ers?|ation))?(?![a-z])[^/:]*(/[^/:]+)?\.py:(__init__|step)$"
)
_PHASES: dict[str, Phase | None] = {
    r":zero_grad$": None,
    r":torch::autograd::(python::Python)?Engine::": Phase.BACKWARD,
    r"torch/(distributed/)?optim/": Phase.OPTIMIZER,
    _NAMED_LIKE_AN_OPTIMIZER: Phase.OPTIMIZER,
    r"torch/nn/modules/\w+\.py:(__init__|_apply|reset_parameters|load_state_dict)$": Phase.SETUP,
    r"torch/nn/parameter\.py:|:_init_sharded_param$": Phase.SETUP,
    libraries.LOADS_A_MODEL: Phase.SETUP,
    r":(forward|closure)$|/module\.py:_call_impl$": Phase.FORWARD,
    libraries.RUNS_A_MODEL: Phase.FORWARD,
    r"torch/nn/functional\.py:\w*(loss|entropy)\w*$": Phase.FORWARD,
}
_KINDS = {
    r":zero_grad$": Kind.GRADIENTS,  # met on frees
    r"torch/autograd/__init__\.py:_make_grads$": Kind.TEMPORARIES,
    r":at::cuda::(getNew\w*Workspace|getCurrentCUDABlas\w*Handle|getCUDABlasLt)": (
        Kind.CUBLAS_WORKSPACE
    ),
    libraries.MAKES_A_KV_CACHE: Kind.KV_CACHE,
    r"(^|/)kv_?cache\.py:|:\w*(alloc|init|setup)\w*_kv_?caches?$": Kind.KV_CACHE,
    r"torch/optim/\w+\.py:_init_group$": Kind.OPTIMIZER_STATE,
    r"torch/optim/(?!sgd)\w+\.py:_(single|multi)_tensor_\w+$": Kind.TEMPORARIES,
    r"/_fsdp_param\.py:(alloc_storage|\w+_all_gather_outputs)$": Kind.PARAMETERS,
    r"/_fsdp_collectives\.py:foreach_all_gather$": Kind.TEMPORARIES,
    r"torch/nn/parallel/distributed\.py:(_ddp_init_helper|_pre_forward)$": Kind.GRADIENTS,
}
_ANY_MARK = re.compile("|".join([_CALLS_BACKWARD.pattern, *_PHASES, *_KINDS]))


class _Marks(NamedTuple):
    owner: Owner
    calls_backward: bool = False
    phases: tuple[Phase | None, ...] = ()  # one or none
    kind: Kind | None = None
    is_guess: bool = False  # of the optimizer's phase, from a name alone


def owner_of(frame: Frame) -> Owner:
    path = frame.filename.replace("\\", "/")
    if _NATIVE.search(path) or "::" in frame.name:
        return Owner.NATIVE
    if _TORCH.search(path):
        return Owner.TORCH
    return Owner.LIBRARY if _LIBRARY.search(path) else Owner.USER


class _FrameMarks(dict[Frame, _Marks]):
    def __missing__(self, frame: Frame) -> _Marks:
        marks = _Marks(owner_of(frame))
        text = f"{frame.filename[-160:]}:{frame.name[:160]}".replace("\\", "/")
        if _ANY_MARK.search(text):
            keys = [key for key in _PHASES if re.search(key, text)][:1]
            marks = marks._replace(
                calls_backward=bool(_CALLS_BACKWARD.search(text)),
                phases=tuple(_PHASES[key] for key in keys),
                is_guess=keys == [_NAMED_LIKE_AN_OPTIMIZER],
                kind=next((kind for key, kind in _KINDS.items() if re.search(key, text)), None),
            )
        self[frame] = marks
        return marks


class Origins:
    """Reads each of a snapshot's stacks once."""

    def __init__(self, stacks: Iterable[Stack]) -> None:
        self._marks = _FrameMarks()
        self._stacks = {id(stack): stack for stack in (*stacks, ())}
        self._constructors = _module_constructors(self._stacks.values())
        self.by_id = self._read_all()
        if self._withdraw_refuted_guesses():
            self.by_id = self._read_all()
        self._joined: dict[tuple[int, int], Origin] = {}

    def __getitem__(self, stack: Stack) -> Origin:
        return self.by_id[id(stack)]

    def under_backward(self, stack: Stack, caller: Stack) -> Origin:
        """Join a stack from one of autograd's threads to that of the `backward()` call."""
        key = id(stack), id(caller)
        if key not in self._joined:
            call = next(n for n, frame in enumerate(caller) if self._marks[frame].calls_backward)
            self._joined[key] = self._read(stack + caller[call:])
        return self._joined[key]

    def _read_all(self) -> dict[int, Origin]:
        return {key: self._read(stack) for key, stack in self._stacks.items()}

    def _withdraw_refuted_guesses(self) -> bool:
        """A `step` that runs the model is a training loop's, and a module's `__init__` its own."""
        guesses = {frame for frame, marks in self._marks.items() if marks.is_guess}
        if not guesses:
            return False
        refuted = {(filename, "__init__") for filename, _ in self._constructors}
        for key, stack in self._stacks.items():
            if self.by_id[key].phase in (Phase.FORWARD, Phase.BACKWARD):
                refuted.update((f.filename, f.name) for f in stack if f in guesses)
        wrong = [frame for frame in guesses if (frame.filename, frame.name) in refuted]
        self._marks.update((frame, _Marks(owner_of(frame))) for frame in wrong)
        return bool(wrong)

    def _read(self, stack: Stack) -> Origin:
        origin = Origin()
        marks = [self._marks[frame] for frame in stack]
        phases = [phase for mark in marks for phase in mark.phases]
        origin.calls_backward = any(mark.calls_backward for mark in marks)
        origin.kind = next((mark.kind for mark in marks if mark.kind), None)
        if origin.calls_backward or Phase.BACKWARD in phases:
            origin.phase = Phase.BACKWARD
            if origin.kind is None and _recomputes(marks):
                origin.kind = Kind.ACTIVATIONS
        elif phases:
            origin.phase = phases[0]
        elif not self._constructors.isdisjoint(_constructor_calls(stack)):
            origin.phase = Phase.SETUP
        self._locate(origin, stack)
        return origin

    def _locate(self, origin: Origin, stack: Stack) -> None:
        python = [frame for frame in stack if self._marks[frame].owner is not Owner.NATIVE]
        owners = [self._marks[frame].owner for frame in python]
        operator = _operator(stack)
        origin.path = (*reversed(python), *([operator] if operator else []))
        if not python:
            origin.site = origin.entry = operator
            return
        depth = next((owners.index(o) for o in (Owner.USER, Owner.LIBRARY) if o in owners), 0)
        origin.site = python[depth]
        if Owner.LIBRARY in owners[:depth] and not (operator and origin.calls_backward):
            origin.through = python[owners.index(Owner.LIBRARY)]
        elif operator or (depth and not self._marks[python[0]].calls_backward):
            origin.through = operator or python[0]
        forwards = [n for n, f in enumerate(python) if self._marks[f].phases == (Phase.FORWARD,)]
        callers = python[forwards[-1] + 1 :] if forwards else []
        ours = (frame for frame in callers if self._marks[frame].owner is not Owner.TORCH)
        origin.entry = next(ours, origin.site)


def _recomputes(marks: list[_Marks]) -> bool:
    """Whether a forward runs inside the backward, as it does with checkpointing."""
    for mark in marks:
        if mark.calls_backward or mark.phases:
            return mark.phases == (Phase.FORWARD,)
    return False


def _operator(stack: Stack) -> Frame | None:
    """The outermost operator or autograd node among C++ frames, as a frame with no file."""
    for frame in reversed(stack):
        if "::" in frame.name and (match := _OPERATOR.match(frame.name)) and match[2] != "PyNode":
            return Frame("", 0, match[2] or f"aten::{match[1]}")
    return None


_Call = tuple[str, Frame | None]  # a constructor's file, and the line that called it


def _constructor_calls(stack: Stack) -> dict[_Call, int]:
    """The constructors that are running, each with its current line."""
    python = [frame for frame in stack if frame.filename.endswith((".py", ">"))]
    return {
        (frame.filename, caller): frame.line
        for frame, caller in zip(python, [*python[1:], None], strict=False)
        if frame.name == "__init__"
    }


def _module_constructors(stacks: Iterable[Stack]) -> set[_Call]:
    """A stack names no classes, but a module's `__init__` is the last one above its `forward`."""
    calls_at: dict[tuple[str, int], set[_Call]] = {}
    forwards: set[tuple[str, int]] = set()
    for stack in stacks:
        forwards.update(frame[:2] for frame in stack if frame.name == "forward")
        for call, line in _constructor_calls(stack).items():
            calls_at.setdefault((call[0], line), set()).add(call)
    places = sorted(forwards | calls_at.keys())
    return {
        call
        for place, following in pairwise(places)
        if following in forwards and following[0] == place[0]
        for call in calls_at.get(place, ())
    }
